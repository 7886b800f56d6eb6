"""Tracks and restores the state of a DataLoader's worker processes.

A worker sends what has changed with each batch, so the state is known for any batch that training
has reached, however far the workers have run ahead. Requests travel in place of a batch's indices.
"""

import random
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from regrow.training import torch_compat
from regrow.training.cursors.draws import checksum, say_that_data_differs
from regrow.training.cursors.fetches import (
    encoded_state_of,
    forget_loaded_state,
    has_exact_state,
    load_encoded_state,
)
from regrow.training.cursors.generators import Generators, decode_states, encode_states
from regrow.training.cursors.objects import Attributes, reachable
from regrow.training.util import entropy


@dataclass(frozen=True)
class Request:
    """Asks a worker for its state, or to take on a saved one. It fetches no batch."""

    saved: Mapping[str, Any] | None = None
    index: Any = None
    is_report: bool = False


@dataclass(frozen=True)
class Reply:
    """A batch, with the parts of its worker's state that have changed."""

    worker: int
    changes: dict[str, Any]
    batch: Any = None

    def pin_memory(self) -> "Reply":
        return Reply(self.worker, self.changes, torch_compat.pin_batch(self.batch))


@dataclass(frozen=True)
class WorkerInit:
    """A loader's `worker_init_fn`, extended so that the worker answers with `Reply`s."""

    original: Callable[[int], None] | None
    # What persistent workers were seeded with, if that was in a pass before the resume.
    base_seed: int | None = None
    entropy_seed: int = field(default_factory=lambda: entropy.source().bits(128))

    def __call__(self, worker: int) -> None:
        entropy.source().reseed(f"{self.entropy_seed} {worker}")
        if self.base_seed is not None:
            object.__setattr__(get_worker_info(), "seed", self.base_seed + worker)
            random.seed(self.base_seed + worker)
            torch.manual_seed(self.base_seed + worker)
        track_this_worker()
        if self.original is not None:
            self.original(worker)


def track_this_worker(message: object = None) -> object:
    """Make this worker process answer with `Reply`s from its next pass on. Returns `message`."""
    torch_compat.wrap_fetchers(_Fetcher)
    return message


class WorkerGenerators(Generators):
    """A worker process's generators, of which only those that have moved are sent."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__(objects, is_worker=True)
        self._known, self._is_first = self.all(), True

    def changes(self) -> dict[str, Any]:
        """Return the states of those that have moved since the last call."""
        if self._is_first:
            self._is_first = False
            self.find_new()
        known, self._known = self._known, self.all()
        moved = {name: one for name, one in self._known.items() if one != known.get(name)}
        return {f"now.{name}": node for name, node in encode_states(moved).items()}

    def restore_changes(self, saved: Mapping[str, Any]) -> None:
        """Set the states that calls of `changes` have returned."""
        self.set(decode_states({k[4:]: one for k, one in saved.items() if k.startswith("now.")}))
        self._known = self.all()


class _Fetcher:
    """Stands in for torch's fetcher for one pass of one worker."""

    def __init__(self, create: Callable[[], Any], dataset: Any, collate: object) -> None:
        info = get_worker_info()
        self._worker = info.id if info else 0
        self._create, self._dataset = create, dataset
        objects = reachable([dataset, collate])
        self._generators = WorkerGenerators(objects)
        self._attributes = Attributes(objects)
        self._start = self._generators.all()
        is_stream = isinstance(dataset, IterableDataset)
        self._is_stateful = is_stream and has_exact_state(dataset)
        self._is_repeated = is_stream and not self._is_stateful
        self._count, self._had_ended, self._has_loaded = 0, False, False
        self._fetcher = create()

    def fetch(self, index: Any) -> Reply:
        if isinstance(index, Request):
            if index.saved and not self._restore(index.saved, index.index):
                return Reply(self._worker, {"differs": True})
            return Reply(self._worker, self._report() if index.is_report else {})
        try:
            if self._had_ended:
                raise StopIteration
            batch = self._fetcher.fetch(index)
        finally:
            if self._has_loaded:
                self._has_loaded = False
                forget_loaded_state(self._dataset)
        self._count += 1
        changes: dict[str, Any] = {"count": self._count}
        if not self._is_repeated:
            changes |= self._generators.changes()
        elif self._count == 1:
            changes["checksum"] = checksum(batch)
        if self._is_stateful:
            changes["source"] = encoded_state_of(self._dataset)
            changes["ended"] = torch_compat.has_ended(self._fetcher)
        return Reply(self._worker, changes, batch)

    def _report(self) -> dict[str, Any]:
        return {"start": encode_states(self._start), "attributes": self._attributes.encoded}

    def _restore(self, saved: Mapping[str, Any], index: Any) -> bool:
        """False if a stream that is read again has begun differently."""
        if "start" in saved or "source" in saved:
            self._attributes.restore(saved.get("attributes", {}))
            self._generators.set(decode_states(saved["start"]) if "start" in saved else self._start)
            if "source" in saved:
                load_encoded_state(self._dataset, saved["source"])
                self._has_loaded = True
            self._fetcher = self._create()
        self._count, self._had_ended = saved.get("count", 0), saved.get("ended", False)
        is_same = True
        for number in range(self._count if self._is_repeated else 0):
            batch = self._fetcher.fetch(index)
            is_same &= number > 0 or checksum(batch) == saved["checksum"]
        self._generators.restore_changes(saved)
        return is_same


class WorkerStates:
    """The state of each worker process after the batches that have been trained on."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._state = {key: value for key, value in saved.items() if key.startswith("worker.")}
        self._done: int = saved.get("fetched", 0)
        self._ahead: deque[tuple[int, dict[str, Any]]] = deque()

    def requests(self, workers: int, index: Any, *, report: bool) -> list[Request]:
        """Return the requests with which a pass begins. Workers take them in turn."""
        if not self._state and not report:
            return []
        requests = []
        for worker in range(workers):
            saved = self.of(worker)
            requests.append(Request(saved, index, is_report=report and not saved))
        # The empty ones make the next batch go to the worker whose turn it was.
        return requests + [Request()] * (self._state.get("worker.next", 0) % workers)

    def of(self, worker: int) -> dict[str, Any]:
        """Return one worker's state."""
        prefix = f"worker.{worker}."
        return {k[len(prefix) :]: one for k, one in self._state.items() if k.startswith(prefix)}

    def parts(self, *names: str) -> dict[str, Any]:
        """Return some parts of each worker's state, after all batches that have been fetched."""
        state = dict(self._state)
        for worker, changes in self._ahead:
            state.update((f"worker.{worker}.{key}", value) for key, value in changes.items())
        return {k: one for k, one in state.items() if k.split(".", 2)[-1].startswith(names)}

    def answered(self, reply: Reply) -> None:
        """Take in the answer to a request."""
        if "differs" in reply.changes:
            say_that_data_differs()
        else:
            self._apply(reply.worker, reply.changes)

    def fetched(self, reply: Reply) -> None:
        """Take in the state that came with the next batch."""
        self._ahead.append((reply.worker, reply.changes))

    def state(self, done: int | None) -> dict[str, Any]:
        """Return the workers' state after `done` batches, or after all that have been fetched."""
        while self._ahead and (done is None or self._done < done):
            worker, changes = self._ahead.popleft()
            self._apply(worker, changes)
            self._state["worker.next"] = worker + 1
            self._done += 1
        return self._state

    def _apply(self, worker: int, changes: Mapping[str, Any]) -> None:
        self._state.update((f"worker.{worker}.{key}", value) for key, value in changes.items())
