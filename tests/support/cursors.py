"""Compares passes through cursors, and resumes from their states, with plain iteration."""

import itertools
import json
import random
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from regrow.training.cursors.cursor import Cursor
from regrow.training.cursors.loader_pass import watching_loaders
from regrow.training.util.seeds import RngState, seed_all

CPU = torch.device("cpu")


def draw():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def plain(item):
    if isinstance(item, list | tuple):
        return [plain(one) for one in item]
    if isinstance(item, dict):
        return {key: plain(one) for key, one in item.items()}
    return item.tolist() if isinstance(item, torch.Tensor) else item


def undisturbed(script, epochs, ahead, limit):
    """Return each item with training's draws on it. `script()` gives `epoch -> iterable`."""
    seed_all(1)
    iterable_of, seen = script(), []
    for epoch in range(epochs):
        items = itertools.islice(iterable_of(epoch), limit)
        while group := list(itertools.islice(items, ahead)):
            seen += [(plain(item), draw()) for item in group]
    return seen


def protected(script, epochs, ahead, limit, place=None, *, fetches_first=True):
    """Do the same through cursors, from `place` on, and return the places passed too."""
    seed_all(1)
    iterable_of, seen, places = script(), [], []
    first, saved, rng, _ = place or (0, None, None, 0)
    if place:
        seed_all(99)
    for epoch in range(first, epochs):
        cursor = Cursor(iterable_of(epoch), saved)
        saved, items = None, itertools.islice(cursor, limit and limit - cursor.taken)
        while True:
            done = cursor.taken
            group = list(itertools.islice(items, ahead)) if fetches_first else None
            if rng is not None:
                rng, _ = None, rng.restore()
            state = json.loads(json.dumps(cursor.state(done)))
            places.append((epoch, state, RngState(CPU), len(seen)))
            group = group if fetches_first else list(itertools.islice(items, ahead))
            if not group:
                break
            seen += [(plain(item), draw()) for item in group]
        cursor.close()
    return seen, places


def assert_resumes(script, *, epochs=3, ahead=1, limit=None, at=slice(None), fetches_first=True):
    run = partial(protected, script, epochs, ahead, limit, fetches_first=fetches_first)
    expected = undisturbed(script, epochs, ahead, limit)
    with watching_loaders():
        seen, places = run()
        assert seen == expected
        assert places[at]
        for place in places[at]:
            rest, _ = run(place)
            assert rest == expected[place[3] :], f"epoch {place[0]}, item {place[1]['done']}"
        # A resumed cursor's own states are as good, including the one before its first item.
        place = places[at][len(places[at]) // 2]
        for again in run(place)[1][:2]:
            assert run(again)[0] == expected[place[3] + again[3] :]


class Noisy(Dataset):
    def __init__(self, size=10):
        self.size, self.loaded = size, []
        self.rng = np.random.default_rng(5)
        self.later_rng = None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        self.later_rng = self.later_rng or random.Random(7)
        own = [self.rng.random(), self.later_rng.random()]
        return torch.tensor([index, *draw(), *own], dtype=torch.float64)


def script_of(make, wrap=lambda loader: loader, **options):
    def script():
        loader = make(**options)

        def iterable_of(epoch):
            if isinstance(getattr(loader, "sampler", None), DistributedSampler):
                loader.sampler.set_epoch(epoch)
            return wrap(loader)

        return iterable_of

    return script


def resume_dispatchers():
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(dispatch_batches=True)
    accelerator = Accelerator(cpu=True, dataloader_config=config, rng_types=["torch"])
    script = script_of(lambda: accelerator.prepare(DataLoader(Noisy(13), 2, shuffle=True)))
    assert_resumes(script, epochs=2)
    accelerator.dataloader_config.dispatch_batches = False
    assert_resumes(script, epochs=2, fetches_first=False)
    accelerator.end_training()
