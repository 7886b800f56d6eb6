import interleaved
from harness import on_ranks


def test_values_pass_between_ranks_beside_a_collective_of_the_script_s():
    on_ranks(2, interleaved.check)
