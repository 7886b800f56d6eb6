"""Cursors over the loaders of Accelerate, Fabric, torchdata and Hugging Face, and across sizes."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from cursors import Noisy, assert_resumes, draw, resume_dispatchers, script_of
from harness import on_ranks
from regrow.core.common.errors import BadInput
from regrow.training.cursors.cursor import Cursor

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def prepared(loader, rank=1, size=2, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=size, process_index=rank, **options)


@pytest.mark.parametrize(("ahead", "fetches_first"), [(2, True), (1, False)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 1, "rank": 0},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
    ],
    ids=str,
)
def test_accelerate_s_loader_resumes_at_every_item(options, ahead, fetches_first):
    script = script_of(lambda: prepared(DataLoader(Noisy(14), 2, shuffle=True), **options))
    assert_resumes(script, ahead=ahead, fetches_first=fetches_first)


def test_accelerate_s_loader_resumes_with_persistent_workers_from_before_its_first_item():
    def make():
        return prepared(DataLoader(Noisy(), 2, True, num_workers=2, persistent_workers=True))

    assert_resumes(script_of(make), fetches_first=False, at=slice(3, 6))


@pytest.mark.extended
def test_accelerate_s_loaders_that_exchange_batches_and_generators_resume(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    on_ranks(2, resume_dispatchers)


@pytest.mark.extended
def test_fabric_s_loader_resumes_in_a_later_epoch():
    from lightning.fabric.wrappers import _FabricDataLoader

    def script():
        loader = DataLoader(Noisy(), 2, sampler=DistributedSampler(range(10), 2, 0))
        wrapper = _FabricDataLoader(loader, torch.device("cpu"))
        return lambda epoch: enumerate(wrapper)

    assert_resumes(script)


@pytest.mark.parametrize(
    ("options", "at"),
    [
        ({"shuffle": True}, slice(None)),
        ({"sampler": RandomSampler(range(10))}, slice(None)),
        ({"shuffle": True, "num_workers": 2}, slice(6, 7)),
    ],
)
def test_a_stateful_loader_resumes(options, at):
    from torchdata.stateful_dataloader import StatefulDataLoader

    assert_resumes(script_of(lambda: StatefulDataLoader(Noisy(), 3, **options)), at=at)


def test_a_stateful_loader_loads_nothing_that_it_skips_and_has_no_persistent_workers():
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, loader = Cursor(StatefulDataLoader(Noisy(), 3)), StatefulDataLoader(Noisy(), 3)
    next(first), next(first)
    list(Cursor(loader, first.state(2)))
    assert loader.dataset.loaded == [6, 7, 8, 9]
    with pytest.raises(BadInput, match="persistent_workers=False"):
        Cursor(StatefulDataLoader(Noisy(), num_workers=1, persistent_workers=True))


@pytest.mark.extended
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_hugging_face_stream_resumes(is_shuffled, workers):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"x": range(14)}).to_iterable_dataset(4)
        stream = stream.shuffle(seed=1, buffer_size=4) if is_shuffled else stream
        stream = stream.map(lambda _: {"noise": draw()[2]})
        return DataLoader(stream, 3, num_workers=workers, persistent_workers=workers > 0)

    assert_resumes(script_of(make), epochs=2, at=slice(3, 9, 2) if workers else slice(None))


def distributed(length, batch, rank, size):
    sampler = DistributedSampler(range(length), size, rank)
    return DataLoader(range(length), batch, sampler=sampler)


def sharded(length, batch, rank, size):
    torch.manual_seed(0)
    return prepared(DataLoader(range(length), batch, shuffle=True), rank, size)


@pytest.mark.parametrize("make", [distributed, sharded])
@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 3), (2, 6), (2, 6), (3, 4)],
        [(2, 2), (1, 2), (4, 2), (4, 2)],
        [(1, 5), (3, 2), (2, 4), (1, 3)],
    ],
    ids=["same batch", "same batch on a rank", "neither"],
)
def test_each_sample_comes_once_in_an_epoch_that_is_resized(make, shapes):
    length, seen, states = 120, [], []
    for number, (size, batch) in enumerate(shapes, start=1):
        saved, states, counts, loaders = states, [], set(), []
        for rank in range(size):
            loaders.append(make(length, batch, rank, size))
            torch.manual_seed(number * 10 + rank)
            own = saved[rank if rank < len(saved) else 0] if saved else None
            cursor = Cursor(loaders[-1], own, len(saved), size)
            assert (cursor.is_resizable, cursor.batch_size) == (True, batch)
            assert cursor.taken == len(seen) // (size * batch) or rank
            batches = list(cursor) if number == len(shapes) else [next(cursor), next(cursor)]
            seen += torch.cat(batches).tolist()
            counts.add(len(batches))
            next(cursor, None)
            states.append(json.loads(json.dumps(cursor.state(cursor.taken - 1))))
        assert len(counts) == 1
    assert set(seen) == set(range(length))
    assert len(seen) - length < size * batch
    assert sorted(i for one in loaders for i in torch.cat(list(one)).tolist()) == [*range(length)]


def test_a_loader_that_cannot_be_divided_anew_says_so_and_refuses():
    cursor = Cursor(DataLoader(range(8), 2, shuffle=True), world_size=2)
    next(cursor)
    assert not cursor.is_resizable
    with pytest.raises(BadInput, match="same number of ranks"):
        Cursor(DataLoader(range(8), 2, shuffle=True), cursor.state(1), 2, 1)
