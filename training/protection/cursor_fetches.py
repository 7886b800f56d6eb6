"""Resumes the loading that is done in the training process itself."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from regrow.training.protection.cursor_draws import DrawLog
from regrow.training.protection.cursor_generators import Generators
from regrow.training.protection.cursor_objects import reachable
from regrow.training.state.encoding import decode, encode

T = TypeVar("T")


def has_exact_state(source: object) -> bool:
    """Whether a source has a `state_dict` from which it goes on with the very same items."""
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    datasets = sys.modules.get("datasets")
    if datasets is not None and isinstance(source, datasets.IterableDataset):
        # Its state leaves out the shuffle buffer, whose samples would be lost.
        return not any(name.startswith("BufferShuffled") for name in reachable([source]))
    return True


def encoded_state_of(source: Any) -> Any:
    """Return a source's `state_dict` as JSON data."""
    return encode(source.state_dict(), f"{type(source).__name__}.state_dict()", None)


def load_encoded_state(source: Any, node: Any) -> None:
    """Give a source what `encoded_state_of` returned."""
    source.load_state_dict(decode(copy.deepcopy(node), {}))


class Fetches:
    """The fetches of one pass. A stream without a state is resumed by repeating all of them."""

    def __init__(
        self, source: object, generators: Generators, saved: Mapping[str, Any], *, is_stream: bool
    ) -> None:
        self._stateful = source if is_stream and has_exact_state(source) else None
        self._is_repeated = is_stream and self._stateful is None
        self._done: int = saved.get("fetched", 0)
        self._log = DrawLog("fetches", generators, saved, from_start=self._is_repeated)
        if not self._is_repeated:
            self._log.count = self._done
        # The source's state after each number of fetches.
        self._states = {self._done: saved["source"]} if "source" in saved else {}
        # A short last batch has run the source to its end, so its state may be a new epoch's.
        self._length: int | None = saved.get("length")

    def load_source(self) -> None:
        """Give the source its saved state, if it has one. Call this before iterating over it."""
        if self._stateful is not None and self._done in self._states:
            load_encoded_state(self._stateful, self._states[self._done])

    def fetch(self, function: Callable[[], T], has_ended: Callable[[], bool] = bool) -> T:
        """Return the next item that was not trained on, where `function` gives any next item."""
        if self._log.count == self._length:
            raise StopIteration
        self._log.skip(self._done, function)
        item = self._log.call(function)
        if self._stateful is not None:
            self._states[self._log.count] = encoded_state_of(self._stateful)
            self._length = self._log.count if has_ended() else None
        return item

    def state(self, done: int) -> dict[str, Any]:
        """Return what is needed to go on after `done` fetches."""
        state = self._log.state(done)
        if done in self._states:
            self._states = {count: one for count, one in self._states.items() if count >= done}
            state |= {"source": self._states[done], "length": self._length}
        return state
