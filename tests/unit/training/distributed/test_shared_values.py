import frozen_at_barrier
import interleaved
from harness import on_ranks


def test_values_pass_between_ranks_beside_a_collective_of_the_script_s():
    on_ranks(2, interleaved.check)


def test_a_rank_that_has_reached_the_end_of_a_step_holds_up_nobody():
    on_ranks(3, frozen_at_barrier.check)
