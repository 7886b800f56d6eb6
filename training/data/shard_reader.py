"""Reads one group of a stream's shards, and saves its position by torchdata's protocol."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.data.sampling import derive_seed
from regrow.core.data.streams import Bookmark
from regrow.training.state.encoding import decode, encode
from regrow.training.util.seeds import seed_all

_END = object()


class ShardReader:
    """Reads shards forward from a bookmark. One with no `state_dict` is reread from its start."""

    def __init__(
        self,
        open_shard: Callable[[int, int], Iterable[Any]],
        shards: list[int],
        epoch: int,
        seed: int,
        start: Bookmark,
        while_waiting: Callable[[], None],
    ) -> None:
        self._open_shard = open_shard
        self._shards, self._epoch, self._seed = shards, epoch, seed
        self._while_waiting = while_waiting
        self._seek(start)
        # The state is incomplete if, say, a shard shuffles as it opens and saves only its offset.
        if start.next_sample and start.next_sample != self._digest():
            self._seek(start.model_copy(update={"state": None}))

    def _seek(self, start: Bookmark) -> None:
        self._shard = start.shard
        self._offset = 0 if start.state is None else start.offset
        self._taken = start.taken - start.offset + self._offset
        self._ahead: list[Any] = []
        self._open(decode(json.loads(start.state), {}) if start.state else {})

    def read(self, start: int, size: int) -> list[Any]:
        """Return up to `size` samples from position `start`, skipping any before it."""
        samples = []
        while self._taken < start + size and self.has_more():
            sample = self._ahead.pop()
            samples += [sample] if self._taken >= start else []
            self._taken += 1
        return samples

    def has_more(self) -> bool:
        """Read one sample ahead, so that an epoch ends with its last sample's step."""
        while not self._ahead and self._shard < len(self._shards):
            self._while_waiting()
            self._seed_for(self._offset)
            if (sample := next(self._samples, _END)) is not _END:
                self._ahead, self._offset = [sample], self._offset + 1
                break
            self._shard, self._offset = self._shard + 1, 0
            if self._shard < len(self._shards):
                self._open({})
        return bool(self._ahead)

    def bookmark(self) -> Bookmark:
        """Return the current position. Call it straight after `read`, with nothing read ahead."""
        assert not self._ahead
        states = {name: one.state_dict() for name, one in self._stateful.items()}
        # Tensors and plain containers only, as in `run.state`: a checkpoint holds no pickle.
        state = json.dumps(encode(states, "the stream's state_dict", None)) if states else None
        here = Bookmark(taken=self._taken, shard=self._shard, offset=self._offset, state=state)
        return here.model_copy(update={"next_sample": self._digest()}) if state else here

    def _digest(self) -> str | None:
        self.has_more()
        try:
            text = json.dumps(encode(_plain(self._ahead), "", None))
        except (BadInput, RuntimeError):  # a sample may be of any type
            return None
        return hashlib.sha256(text.encode()).hexdigest()

    def _open(self, states: dict[str, Any]) -> None:
        """Follow torchdata's order: the dataset's state, then `iter`, then the iterator's state."""
        self._stateful: dict[str, Any] = {}
        self._seed_for("open")
        dataset = self._open_shard(self._shards[self._shard], self._epoch)
        if not hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__"):
            found = type(dataset).__name__
            raise BadInput(f"run.data: a shard came as a {found}. Return or yield its samples.")
        self._restore("dataset", dataset, states)
        self._samples: Iterator[Any] = iter(dataset)
        if self._samples is not dataset:
            self._restore("iterator", self._samples, states)

    def _restore(self, name: str, one: Any, states: dict[str, Any]) -> None:
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
            self._stateful[name] = one
            if name in states:
                one.load_state_dict(states[name])

    def _seed_for(self, part: int | str) -> None:
        seed_all(derive_seed(self._seed, "stream", self._epoch, self._shards[self._shard], part))


def _plain(sample: Any) -> Any:
    if dataclasses.is_dataclass(sample):
        return [_plain(getattr(sample, one.name)) for one in dataclasses.fields(sample)]
    if isinstance(sample, Mapping):
        return [_plain(value) for value in sample.values()]
    if isinstance(sample, list | tuple):
        return [_plain(value) for value in sample]
    return sample.tobytes() if hasattr(sample, "tobytes") else sample
