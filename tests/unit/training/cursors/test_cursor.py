"""A cursor changes nothing about a pass, and resumes it bit for bit in a fresh script."""

import itertools
import json
import os
import random
import re
import time

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from tqdm import tqdm

from cursors import Noisy, assert_resumes, draw, protected, script_of
from regrow.core.common.errors import BadInput
from regrow.training.cursors import draws
from regrow.training.cursors.cursor import Cursor
from regrow.training.cursors.idle_loaders import IdleLoaders
from regrow.training.cursors.loader_pass import watching_loaders

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory'")


class CountsEpochs:
    """Shuffles its list in place, with a seed from its own count."""

    def __init__(self):
        self.order, self.passes = list(range(10)), 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter([self.order[start : start + 3] for start in range(0, 10, 3)])


class DrawsEachBatch:
    def __init__(self, size=10):
        self.size = size

    def __iter__(self):
        left = list(range(self.size))
        while left:
            yield [left.pop(torch.randint(len(left), ()).item()) for _ in range(2)]


class Stream(IterableDataset):
    """Shuffles through a buffer. Its workers have shares of unequal length."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        info, buffer = get_worker_info(), []
        for index in range(4 + 5 * info.id if info else 9):
            buffer.append([index, self.passes, info.seed % 1000 if info else 0, *draw()])
            if len(buffer) == 3:
                yield torch.tensor(buffer.pop(random.randrange(3)))
        yield from map(torch.tensor, buffer)
        draw()


class StatefulStream(IterableDataset):
    def __init__(self):
        self.place, self.loaded = [0], []

    def __iter__(self):
        while self.place[0] < 7:
            self.place[0] += 1
            self.loaded.append(self.place[0])
            yield torch.tensor([self.place[0], *draw()])
        self.place[0] = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def seeded():
    return torch.Generator().manual_seed(3)


def reseed_numpy(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())


LOADERS = {
    "in order": lambda **more: DataLoader(Noisy(), 3, **more),
    "shuffled": lambda **more: DataLoader(Noisy(), 3, shuffle=True, **more),
    "own generator": lambda **more: DataLoader(Noisy(), 3, True, generator=seeded(), **more),
    "unbatched": lambda **more: DataLoader(Noisy(4), None, shuffle=True, **more),
    "with replacement": lambda **more: DataLoader(
        Noisy(), 24, sampler=RandomSampler(range(10), True, 90, seeded()), **more
    ),
    "weighted": lambda **more: DataLoader(
        Noisy(), 3, sampler=WeightedRandomSampler(range(1, 11), 10), **more
    ),
    "distributed": lambda **more: DataLoader(
        Noisy(), 2, sampler=DistributedSampler(range(10), 2, 1), **more
    ),
    "counts epochs": lambda **more: DataLoader(Noisy(), batch_sampler=CountsEpochs(), **more),
    "draws each batch": lambda **more: DataLoader(Noisy(), batch_sampler=DrawsEachBatch(), **more),
    "stream": lambda **more: DataLoader(Stream(), 2, **more),
    "stateful stream": lambda **more: DataLoader(StatefulStream(), 2, **more),
}


@pytest.mark.parametrize(("ahead", "fetches_first"), [(1, True), (3, True), (1, False)])
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_resumes_at_every_item(name, ahead, fetches_first):
    assert_resumes(script_of(LOADERS[name]), ahead=ahead, fetches_first=fetches_first)


@pytest.mark.parametrize(
    ("name", "is_persistent"),
    [
        *itertools.product(["shuffled", "stream"], [False, True]),
        *[("counts epochs", True), ("draws each batch", True), ("stateful stream", True)],
    ],
)
def test_a_loader_with_workers_resumes(name, is_persistent):
    options = {"num_workers": 2, "persistent_workers": is_persistent, "pin_memory": True}
    script = script_of(LOADERS[name], worker_init_fn=reseed_numpy, **options)
    assert_resumes(script, epochs=2 + is_persistent, at=slice(3, 10, 4))


def test_persistent_workers_resume_after_epochs_that_were_cut_short():
    script = script_of(LOADERS["own generator"], num_workers=2, persistent_workers=True)
    assert_resumes(script, limit=1, at=slice(2, 5))


def test_persistent_workers_resume_though_the_script_looked_at_a_batch_first():
    def make():
        loader = LOADERS["shuffled"](num_workers=2, persistent_workers=True)
        # As before `regrow.protect`, when nothing watches the loaders yet.
        loader._iterator = loader._get_iterator()
        next(loader._iterator)
        return loader

    assert_resumes(script_of(make), at=slice(1, 9, 5))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("name", ["shuffled", "counts epochs"])
def test_enumerate_and_tqdm_go_on_counting(name, options):
    def wrap(loader):
        return enumerate(loader if name == "shuffled" else tqdm(loader, disable=True), 5)

    assert_resumes(script_of(LOADERS[name], wrap, **options), at=slice(1, 9, 5))


def test_a_progress_bar_starts_at_the_resumed_item(tmp_path):
    with (tmp_path / "bar").open("w") as file:
        bar = tqdm(range(9), file=file)
        cursor = Cursor(bar, {"done": 4})
        assert (next(cursor), bar.n) == (4, 4)
        assert (list(cursor), bar.n) == ([5, 6, 7, 8], 9)


def test_a_generator_that_evaluation_shares_with_the_loader_is_resumed():
    def script():
        generator = seeded()
        loader = DataLoader(Noisy(), 3, shuffle=True, generator=generator)
        loader.collate_fn = lambda batch: (torch.stack(batch), torch.rand(1, generator=generator))
        return lambda epoch: loader

    assert_resumes(script)


def batches_forever():
    loader = LOADERS["own generator"]()
    while True:
        yield from loader


@pytest.mark.parametrize(
    "make",
    [
        lambda: range(3, 8),
        lambda: list("abcde"),
        lambda: itertools.count(4),
        lambda: (draw() for _ in range(5)),
        batches_forever,
        Stream,
        StatefulStream,
    ],
)
def test_other_iterables_resume(make):
    assert_resumes(script_of(make), epochs=1, limit=6, ahead=2)


def test_a_long_stream_of_independent_draws_resumes_with_a_small_state():
    script = script_of(lambda: (torch.rand(2) for _ in range(80)))
    assert_resumes(script, epochs=1, at=slice(70, 72))
    assert len(protected(script, 1, 1, None)[1][-1][1]) < 45


class DrawsFromAll:
    """Each batch is drawn from what is left, with the generators that training draws from too."""

    def __iter__(self):
        left = list(range(180))
        while left:
            np.random.standard_normal(random.choice([1, 700]))
            torch.rand(random.choice([1, 5000]))
            picks = [torch.randint(999, ()).item(), np.random.randint(999), random.randrange(999)]
            yield [left.pop(pick % len(left)) for pick in picks]


def test_a_sampler_that_draws_each_batch_resumes_late_in_an_epoch_with_a_small_state():
    script = script_of(lambda: DataLoader(range(180), batch_sampler=DrawsFromAll()))
    assert_resumes(script, epochs=1, at=slice(15, 60, 14))
    early, late = (len(json.dumps(protected(script, 1, 1, None)[1][at][1])) for at in (20, 60))
    assert late - early < 40 * 250


def test_an_order_past_the_limit_of_the_records_gives_a_notice(monkeypatch):
    monkeypatch.setattr(draws, "notify", (notices := []).append)
    monkeypatch.setattr(draws, "_MAX_DELTA_BYTES", 100)
    script = script_of(lambda: DataLoader(range(200), batch_sampler=DrawsEachBatch(200)))
    protected(script, 1, 1, None, protected(script, 1, 1, None)[1][80])
    assert len(notices) == 1


UNSEEDED = {
    "default_rng": lambda: np.random.default_rng().permutation(24).tolist(),
    "RandomState": lambda: np.random.RandomState().permutation(24).tolist(),
    "Random": lambda: random.Random().sample(range(24), 24),
    "random.seed": lambda: random.seed() or random.sample(range(24), 24),
    "torch.seed": lambda: torch.seed() and torch.randperm(24).tolist(),
}


class Unseeded(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order())


@pytest.mark.parametrize("order", UNSEEDED)
@pytest.mark.parametrize(("is_stream", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_an_unseeded_order_is_random_and_comes_again_after_a_restart(order, is_stream, workers):
    def make():
        source = Unseeded(UNSEEDED[order])
        data = {"dataset": source} if is_stream else {"dataset": range(24), "sampler": source}
        return DataLoader(**data, batch_size=4, num_workers=workers)

    def batches(place=None):
        seen, places = protected(script_of(make), 1, 1, None, place)
        return [batch for batch, _ in seen], places

    first, places = batches()
    assert batches(places[3])[0] == first[3:]
    assert batches()[0] != first
    assert len(set(map(tuple, first))) == len(first)


def seed_by_the_clock(worker):
    np.random.seed((time.time_ns() + worker) % 2**32)


def test_a_stream_whose_workers_are_seeded_from_the_clock_resumes():
    stream = Unseeded(lambda: np.random.permutation(24).tolist())
    script = script_of(
        lambda: DataLoader(stream, 4, num_workers=2, worker_init_fn=seed_by_the_clock)
    )
    seen, places = protected(script, 1, 1, None)
    assert protected(script, 1, 1, None, places[3])[0] == seen[3:]


def test_a_stream_that_has_changed_gives_a_notice_also_from_a_worker(monkeypatch):
    monkeypatch.setattr(draws, "notify", (notices := []).append)
    rows = list(range(24))
    script = script_of(lambda: DataLoader(Unseeded(rows.copy), 4, num_workers=1))
    place = protected(script, 1, 1, None)[1][3]
    rows.reverse()
    protected(script, 1, 1, None, place)
    assert len(notices) == 1


class ByTheClock:
    def __init__(self, seed=None):
        self.seed = seed

    def __iter__(self):
        now = time.time()
        seed: int = self.seed if self.seed is not None else int(now)
        return iter(random.Random(seed).sample(range(8), 8))


def clock_generator():
    return np.random.default_rng(time.time_ns())


class ByAHelper:
    def __init__(self, is_fixed=False):
        self.is_fixed = is_fixed

    def __iter__(self):
        return iter(self.order())

    def order(self):
        if self.is_fixed:
            return range(8)
        return clock_generator().permutation(8)


@pytest.mark.parametrize("sampler", [ByTheClock(seed=0), ByAHelper(is_fixed=True)])
def test_a_seed_from_the_clock_in_a_branch_that_is_not_taken_is_not_refused(sampler):
    assert len(list(Cursor(DataLoader(range(8), sampler=sampler)))) == 8


class BySeedMethod(IterableDataset):
    def __iter__(self):
        generator = torch.Generator()
        generator.seed()
        return iter(torch.randperm(8, generator=generator))


def by_pid():
    np.random.seed(os.getpid())
    yield from np.random.permutation(8)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: DataLoader(range(8), sampler=ByTheClock()), "random.Random(seed)"),
        (lambda: DataLoader(BySeedMethod()), "generator.seed()"),
        (ByAHelper, "np.random.default_rng(time.time_ns())"),
        (by_pid, "np.random.seed(os.getpid())"),
    ],
)
def test_a_seed_that_cannot_be_repeated_is_refused_before_the_first_item(make, call):
    with pytest.raises(BadInput, match=re.escape(f"`{call}` gives the data an order")):
        Cursor(make())


def test_a_generator_goes_on_from_one_loop_to_the_next():
    assert_resumes(script_of(batches_forever, lambda batches: itertools.islice(batches, 3)))


def test_the_head_of_a_loader_resumes():
    assert_resumes(script_of(LOADERS["shuffled"], lambda loader: itertools.islice(loader, 2)))


def test_persistent_workers_inside_a_generator_resume():
    options = {"num_workers": 2, "persistent_workers": True}

    def doubled(loader):
        for batch in loader:
            yield 2 * batch

    assert_resumes(script_of(LOADERS["shuffled"], doubled, **options), at=slice(5, 8, 2))


def test_a_loader_that_no_loop_is_reading_is_found_and_restored():
    def script():
        torch.manual_seed(0)
        options = {"num_workers": 2, "persistent_workers": True}
        loaders = {name: LOADERS[name](**options) for name in ("own generator", "counts epochs")}
        return loaders, IdleLoaders(lambda: {"loaders": loaders})

    def epoch(loaders):
        return [batch.tolist() for loader in loaders.values() for batch in loader]

    with watching_loaders():
        (loaders, idle), (fresh, restored) = script(), script()
        first, _ = epoch(loaders), epoch(loaders)
        restored.restore(json.loads(json.dumps(idle.state([]))), [], is_resized=False)
        assert epoch(fresh) == epoch(loaders) != first


@pytest.mark.parametrize("name", ["shuffled", "stateful stream"])
def test_skipped_samples_are_not_loaded(name):
    first = Cursor(LOADERS[name]())
    next(first), next(first)
    loader = LOADERS[name]()
    rest = list(Cursor(loader, first.state(2)))
    assert len(loader.dataset.loaded) == sum(map(len, rest)) > 0


def test_a_long_range_is_skipped_at_once():
    assert next(Cursor(range(10**15), {"done": 10**14})) == 10**14


class HoldsIterator(BatchSampler):
    def __init__(self):
        super().__init__(range(9), 3, False)
        self.endless = itertools.cycle(range(9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(range(9), num_workers=1, in_order=False), "in_order=True"),
        (lambda: DataLoader(range(9), batch_sampler=HoldsIterator()), "holds an iterator"),
        (lambda: zip(DataLoader(range(9)), range(9), strict=True), "already begun"),
    ],
)
def test_what_cannot_be_resumed_is_refused_at_once(make, message):
    with pytest.raises(BadInput, match=message):
        Cursor(make())


class Unpicklable(torch.Tensor):
    def __reduce_ex__(self, protocol):
        pytest.fail("a sample was copied")


def test_the_samples_that_a_sampler_holds_are_not_copied():
    rows = [{"x": one} for one in torch.zeros(512, 512).as_subclass(Unpicklable)]
    loader = DataLoader(rows, batch_size=2, shuffle=True, collate_fn=len)
    loader.sampler.rows = rows
    assert next(Cursor(loader)) == 2
