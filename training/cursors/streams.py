"""Resumes an iterable that cannot skip: from its `state_dict`, or by loading and dropping."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.cursors import loader_pass
from regrow.training.cursors.fetches import Fetches, has_exact_state
from regrow.training.cursors.generators import Generators, decode_states, encode_states
from regrow.training.cursors.loader_pass import LoaderIterator
from regrow.training.cursors.objects import Attributes, is_instance_of, reachable
from regrow.training.cursors.sources import Source, refuse_unordered
from regrow.training.cursors.unrepeatable import require_repeatable
from regrow.training.state.flat_values import prefixed, under


@dataclass
class _Record:
    """How a stream began, and its fetches since then."""

    generators: Generators
    fetches: Fetches
    start: dict[str, Any]
    loaders: list[object]


# A generator goes on where an earlier loop left it, so its record goes on too.
_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()


class StreamSource(Source):
    """A generator, an IterableDataset, or a wrapper around loaders whose inside is unknown."""

    def __init__(self, stream: Iterable[Any], saved: Mapping[str, Any]) -> None:
        self.skipped = saved.get("done", 0)
        is_generator = isinstance(stream, GeneratorType)
        if is_generator and stream in _records and not saved:
            self._record, pull = _records[stream], iter(stream).__next__
        else:
            self._record, pull = self._begin(stream, saved)
        if is_generator:
            _records[stream] = self._record
        self.loaders = self._record.loaders
        self._origin = self._record.fetches.count - self.skipped
        self.next = functools.partial(self._record.fetches.fetch, pull)

    def state(self, done: int) -> dict[str, Any]:
        record, fetched = self._record, self._origin + done
        state = record.start | record.generators.saved() | record.fetches.state(fetched)
        return state | {"fetched": fetched}

    def _is_stateful(self, stream: Any) -> bool:
        return has_exact_state(stream)

    def _iterate(self, stream: Any) -> Callable[[], Any]:
        with loader_pass.watching_loaders():
            pull: Callable[[], Any] = iter(stream).__next__
        return pull

    def _begin(self, stream: Any, saved: Mapping[str, Any]) -> tuple[_Record, Callable[[], Any]]:
        found = reachable([stream])
        _refuse_begun(stream, found)
        # A record must not keep its generator alive.
        objects = {name: one for name, one in found.items() if not isinstance(one, GeneratorType)}
        start = _restore_loaders(objects, saved)
        start["attributes"] = Attributes(objects, saved.get("attributes")).encoded
        generators = Generators(objects)
        generators.restore(saved)
        stateful = stream if self._is_stateful(stream) else None
        require_repeatable(found.values() if stateful is None else ())
        fetches = Fetches(stateful, generators, saved, is_stream=True)
        start["start"] = saved.get("start") or encode_states(generators.all())
        loaders = [one for one in objects.values() if issubclass(type(one), DataLoader)]
        record = _Record(generators, fetches, start, loaders)
        if not saved:
            return record, self._iterate(stream)
        with generators.kept():
            generators.set(decode_states(saved["start"]))
            fetches.load_source()
            return record, self._iterate(stream)


def _restore_loaders(objects: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Set the loaders inside a stream as they were when it began, and return that state."""
    state: dict[str, Any] = {}
    for name, loader in objects.items():
        if not issubclass(type(loader), DataLoader):
            continue
        refuse_unordered(loader)
        own = under(name, saved)
        if is_instance_of(loader, "StatefulDataLoader", "torchdata"):
            own = _restore_stateful(loader, own)
        elif loader.persistent_workers:
            loader_pass.watch_loaders()  # as there is no telling when the stream iterates over it
            loader_pass.restore_workers(loader, own)
            own = loader_pass.workers_at_rest(loader)
        state |= prefixed(name, own)
    return state


def _restore_stateful(loader: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    if loader.persistent_workers:
        raise BadInput(
            "The StatefulDataLoader has persistent_workers=True, and its state leaves out those "
            "workers' random generators. Set persistent_workers=False, or use torch's DataLoader, "
            "whose place Regrow saves."
        )
    if saved and not saved["has_begun"]:
        loader.load_state_dict({})  # drops an iterator that the script's set-up has made again
    return {"has_begun": has_begun_early(loader)}


def has_begun_early(loader: Any) -> bool:
    """Whether a call of a StatefulDataLoader's `state_dict` has made its next pass's iterator."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def _refuse_begun(stream: object, objects: Mapping[str, Any]) -> None:
    name = type(stream).__name__
    for value in objects.values():
        if isinstance(value, LoaderIterator) or torch_compat.is_loader_iterator(value):
            raise BadInput(
                f"The loop's {name} has already begun a pass over a DataLoader, so its order "
                "cannot be made again. Pass the DataLoader itself, or a generator that iterates "
                "over it: `def pairs(): yield from zip(first, second)`."
            )
        if value is not stream and isinstance(value, GeneratorType) and value in _records:
            raise BadInput(
                f"The loop's {name} draws from a generator that an earlier loop has begun, so its "
                "place is unknown. Pass that generator itself, and leave the loop with `break`."
            )
