from hypothesis import given
from hypothesis import strategies as st

from regrow.core.data import sum_tree
from regrow.core.data.sampling import Permutation, SampleSchedule, step_seed


def indices(schedule, step):
    batches = [schedule.micro_batch_at(step, index) for index in range(schedule.count(step))]
    return [index for batch in batches for index, _ in schedule.samples(step, batch)]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 50), st.integers(), st.booleans())
def test_each_epoch_has_every_sample_once(length, global_batch, micro_batch, seed, shuffle):
    schedule = SampleSchedule(length, global_batch, micro_batch, seed, shuffle, drop_last=False)
    steps = schedule.steps_per_epoch
    for first in (1, steps + 1):
        seen = [index for step in range(first, first + steps) for index in indices(schedule, step)]
        assert sorted(seen) == list(range(length))


@given(st.integers(1, 300) | st.integers(1, 2**63 - 1), st.integers(0, 2**64), st.integers(0, 99))
def test_many_positions_at_once_are_shuffled_as_one_by_one(length, seed, size):
    order, positions = Permutation(length, seed), range(length)[-size - 1 :]
    assert order.many(positions) == [order[position] for position in positions]


def test_drop_last_leaves_out_the_short_batch_and_each_epoch_has_its_own_order():
    schedule = SampleSchedule(50, 20, 8, 0, shuffle=True, drop_last=True)
    assert [len(indices(schedule, step)) for step in (1, 2, 3)] == [20, 20, 20]
    assert schedule.epoch(3) == 1
    assert indices(schedule, 1) != indices(schedule, 3)


def test_the_order_is_part_of_the_checkpoint_format():
    schedule = SampleSchedule(10**9, 4, 2, 0, shuffle=True, drop_last=False)
    assert indices(schedule, 7) == [664559793, 823830713, 965243245, 246578512]
    assert step_seed(0, 7, 1) == 2812457328368774494


@given(st.integers(1, 70), st.integers(1, 12))
def test_any_number_of_ranks_brackets_the_sum_in_the_same_way(count, world_size):
    span, sums = range(count), {}
    for rank in range(world_size):
        for subtree in sum_tree.subtrees(span, sum_tree.share(count, rank, world_size)):
            stack = []
            for leaf in subtree:
                stack.append(leaf)
                for _ in range(sum_tree.additions_after(leaf, subtree)):
                    stack[-2:] = [tuple(stack[-2:])]
            [sums[subtree]] = stack
    leaves = {range(leaf, leaf + 1): leaf for leaf in span}
    assert sum_tree.finish(span, sums, lambda *pair: pair) == sum_tree.finish(
        span, leaves, lambda *p: p
    )
