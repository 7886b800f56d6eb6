"""Resumes the loading that is done in the training process itself."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from regrow.training.cursors.draws import DrawLog
from regrow.training.cursors.generators import Generators
from regrow.training.cursors.objects import is_instance_of
from regrow.training.state.encoding import decode, encode

T = TypeVar("T")


def has_exact_state(source: object) -> bool:
    """Whether a source has a `state_dict` from which it goes on with the very same items."""
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    if is_instance_of(source, "DataLoaderAdapter", "accelerate"):
        return False  # It has these methods whatever it wraps, and its state is a batch ahead.
    return not (_is_hugging_face(source) and _shuffles(vars(source)["_ex_iterable"]))


def _is_hugging_face(source: object) -> bool:
    return is_instance_of(source, "IterableDataset", "datasets")


def _shuffles(stage: object) -> bool:
    """Whether a Hugging Face stream has a shuffle buffer, whose samples its state leaves out."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    is_buffer = type(stage).__name__.startswith("BufferShuffled")
    return is_buffer or any(_shuffles(one) for one in inner if one is not None)


def encoded_state_of(source: Any) -> Any:
    """Return a source's `state_dict` as JSON data."""
    return encode(source.state_dict(), f"{type(source).__name__}.state_dict()", None)


def load_encoded_state(source: Any, node: Any) -> None:
    """Give a source what `encoded_state_of` returned."""
    source.load_state_dict(decode(copy.deepcopy(node), {}))


def forget_loaded_state(source: Any) -> None:
    """Once a resumed pass has begun, keep a Hugging Face stream from starting there every time."""
    if _is_hugging_face(source):
        source.load_state_dict({})


class Fetches:
    """The fetches of one pass. A stream without a state is resumed by repeating all of them."""

    def __init__(
        self, stateful: object, generators: Generators, saved: Mapping[str, Any], *, is_stream: bool
    ) -> None:
        """`stateful` is the stream, if it can be resumed from its `state_dict`, and else None."""
        self._stateful = stateful
        self._is_repeated = is_stream and stateful is None
        self._done: int = saved.get("fetched", 0)
        self._log = DrawLog("fetches", generators, saved, from_start=self._is_repeated)
        if not self._is_repeated:
            self._log.count = self._done
        # The source's state after each number of fetches.
        self._states = {self._done: saved["source"]} if "source" in saved else {}
        # A short last batch has run the source to its end, so its state may be a new epoch's.
        self._length: int | None = saved.get("length")
        self._has_loaded = False
        if isinstance(stateful, Iterator) and not saved:  # an earlier loop may have moved it
            self._states[0] = encoded_state_of(stateful)

    @property
    def count(self) -> int:
        """The number of fetches so far, with those before the resume."""
        return max(self._log.count, self._done)

    def load_source(self) -> None:
        """Give the source its saved state, if it has one. Call this before iterating over it."""
        if self._stateful is not None and self._done in self._states:
            load_encoded_state(self._stateful, self._states[self._done])
            self._has_loaded = True

    def fetch(self, function: Callable[[], T], has_ended: Callable[[], bool] = bool) -> T:
        """Return the next item that was not trained on, where `function` gives any next item."""
        try:
            if self._log.count == self._length:
                raise StopIteration
            self._log.skip(self._done, function)
            item = self._log.call(function)
        finally:
            if self._has_loaded:
                self._has_loaded = False
                forget_loaded_state(self._stateful)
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
