"""Any sequence of sizes and faults, with the production data classes standing for the ranks."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainer
from harness import assert_each_sample_once
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.data import sum_tree
from regrow.training.data.base import DataOptions, LoadPlan
from regrow.training.data.indexed import IndexedData
from regrow.training.data.streaming import StreamData
from regrow.training.distributed import transfer
from regrow.training.state.snapshot import SnapshotMetadata

# Each entry is a generation: its size, its steps, and what ends it.
ENDINGS = st.sampled_from(["a resize", "a fault in the next step", "the loss of every node"])
STORIES = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 14), ENDINGS), max_size=6)
BATCHES = st.builds(
    lambda whole, micro, seed, shuffle: DataOptions(
        global_batch=whole,
        micro_batch=micro,
        own_micro_batch=micro,
        seed=seed,
        shuffle=shuffle,
        collate=lambda samples: [sample[0] for sample in samples],
        device=torch.device("cpu"),
    ),
    *(st.integers(1, 12), st.integers(1, 5), st.integers(0, 9), st.booleans()),
)


class Generation:
    def __init__(self, make_data, size, saved):
        self.ranks, self.metadata = [make_data() for _ in range(size)], saved
        self.turns = [
            lambda n, rank=rank: list(sum_tree.share(n, rank, size)) for rank in range(size)
        ]
        for data, turns in zip(self.ranks, self.turns, strict=True):
            data.start(LoadPlan(10**6, turns, lambda: None))
            if saved:
                data.resume(SnapshotMetadata.model_validate_json(saved))

    def draw(self, step):
        pairs = zip(self.ranks, self.turns, strict=True)
        return [
            data.draw(step, index) for data, turns in pairs for index in turns(data.count(step))
        ]

    def make(self, step):
        first = self.ranks[0]
        epoch, drawn = first.epoch(step), self.draw(step)
        self.end_step(step, [one.outcome for one in drawn])
        facts = {"schedule": first.layout, "positions": first.positions}
        self.metadata = SnapshotMetadata(
            step=step, parts={}, values=SavedValues(), **facts
        ).model_dump_json()
        return {"epoch": epoch, "seen": [index for one in drawn for index in one.batch or []]}

    def end_step(self, step, outcomes):
        told, everyone = [], threading.Barrier(len(self.ranks))

        def from_all(value):
            told.append(value)
            everyone.wait()
            return told

        with mock.patch.object(transfer, "from_all", from_all), ThreadPoolExecutor(6) as threads:
            list(threads.map(lambda data: data.end_step(step, outcomes), self.ranks))


def live_through(history, make_data):
    """The steps that were kept, up to the end of the second epoch at least."""
    steps, saved_metadata = [], [None]
    for size, count, ending in [*history, (1, None, None)]:
        generation = Generation(make_data, size, saved_metadata[-1])
        last = None if count is None else len(steps) + count
        while len(steps) < last if ending else not (steps and steps[-1]["epoch"] >= 2):
            steps.append(generation.make(len(steps) + 1))
            saved_metadata.append(generation.metadata)
        if ending == "a fault in the next step":
            generation.draw(len(steps) + 1)
        elif ending == "the loss of every node":
            checkpoint = len(steps) // 7 * 7
            del steps[checkpoint:], saved_metadata[checkpoint + 1 :]
    return steps


def assert_as_undisturbed(history, make_data, length):
    steps = live_through(history, make_data)
    assert_each_sample_once(steps, length)
    assert all(step["seen"] for step in steps)
    assert steps == live_through([(1, len(steps), "a resize")], make_data)


@given(STORIES, BATCHES, st.integers(1, 60))
def test_a_map_style_dataset(history, options, length):
    samples = [(index,) for index in range(length)]
    assert_as_undisturbed(history, lambda: IndexedData(samples, options), length)


@pytest.mark.extended
@given(STORIES, BATCHES, st.lists(st.integers(0, 20), max_size=6).filter(any), st.booleans())
def test_a_stream(history, options, lengths, stateful):
    def shard(number, epoch):
        samples = trainer.Shard(lengths, number)
        return samples if stateful else iter(samples)

    assert_as_undisturbed(history, lambda: StreamData(shard, len(lengths), options), sum(lengths))


def test_a_billion_samples_are_shuffled_with_no_memory_for_each():
    sizes = {"global_batch": 1000, "micro_batch": 1000, "own_micro_batch": 1000}
    options = DataOptions(**sizes, shuffle=True, collate=list, device=torch.device("cpu"))
    tracemalloc.start()
    try:
        data = IndexedData(range(10**9), options)
        seen = [index for step in (1, 500_000, len(data)) for index in data.draw(step, 0).batch]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20
    assert len(set(seen)) == 3000
    assert {index // 10**8 for index in seen[:1000]} == set(range(10))
