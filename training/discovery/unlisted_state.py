"""Saves and restores what the loop changes outside the `state_dict`s that it has listed.

Only what differs from the script's set-up is saved, so a frozen teacher costs no copy.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from regrow.training.discovery.change_codec import (
    MAX_INLINE_BYTES,
    ChangeCodec,
    Saved,
    digest_of,
    generator_state,
    is_private,
    set_generator_state,
    storage_key,
)
from regrow.training.discovery.hooks import Hooks
from regrow.training.discovery.search import StateSearch
from regrow.training.discovery.trackers import (
    Carried,
    Cells,
    Entries,
    LibraryData,
    Variable,
)
from regrow.training.distributed import control_group, transfer
from regrow.training.state import numerics, shards
from regrow.training.state.encoding import Tensors, decode
from regrow.training.state.snapshot import FOUND

_EXCHANGE_TAG = 0x52640000


class UnlistedState:
    """The state that a `StateSearch` has found, as one part of the snapshot.

    Generators and the loop's variables may differ by rank, so the ranks exchange them after each
    step.
    """

    def __init__(self, search: StateSearch) -> None:
        self.search = search
        self._codec = ChangeCodec(search)
        self.exchanges: bool | None = None  # on any rank. None until the ranks have agreed
        self.compares = False
        self._by_rank: list[Saved] = []  # one for all, if they are the same
        self._digest: int | None = None  # of this rank's, at the last exchange
        self._pending: tuple[Saved, Tensors, bool] | None = None
        self.hooks = Hooks({})

    def sync_initial_weights(self) -> None:
        """Mark weights that differ by rank in a new job, so that rank 0's are used.

        A collective.
        """
        contents, own = self.search.contents, {}
        for group, paths in contents.groups.items():
            if group not in paths and group not in contents.sharded:
                own[group] = numerics.checksum(contents.fingerprint(group)[1:])
        gathered = transfer.from_all(own)
        contents.kept |= {
            group
            for group in own
            if all(group in one for one in gathered)
            and any(one[group] != own[group] for one in gathered)
        }

    def agree(self) -> None:
        """Agree on whether steps must exchange or compare any state. A collective."""
        search = self.search
        private = bool(search.generators or search.contents.sharded)
        private |= any(map(is_private, search.trackers))
        weights = bool(search.weights) or any(
            isinstance(one, Variable | Carried | LibraryData) for one in search.trackers
        )
        gathered = transfer.from_all([private, weights])
        self.exchanges, self.compares = (any(column) for column in zip(*gathered, strict=True))

    def exchange(self) -> None:
        """Share each rank's own values at the end of a step, if they are new. A collective."""
        own = self._codec.encode_private()
        digest = int(digest_of(own), 16)
        contents = self.search.contents
        groups = sorted(contents.sharded - contents.kept)
        is_new, self._digest = digest != self._digest, digest
        cells = [0 if control_group.rank() else digest, digest, is_new]
        row = torch.tensor([*cells, *map(contents.has_changed, groups)], device="cpu")
        of_rank_zero, total, any_new, *votes = transfer.tree_sum(row, _EXCHANGE_TAG).tolist()
        contents.kept |= {group for group, vote in zip(groups, votes, strict=True) if vote}
        same = total == of_rank_zero * control_group.size()
        if any_new:
            self._by_rank = [own] if same else transfer.from_all(own)

    def allow_inline(self, size: int) -> None:
        """Keep values of up to so many bytes for each rank, such as a batch that is drawn ahead."""
        self._codec.max_inline_bytes = size

    def own_values(self) -> Saved:
        """Return this rank's own values, for a session that shares them in its own way."""
        self.search.contents.kept |= self.search.contents.sharded  # with no vote on their changes
        return self._codec.encode_private()

    def leave(self) -> None:
        """Update the shared values at a `break`, where no collective is possible.

        Values that were equal on all ranks are assumed to be equal still.
        """
        if not self.exchanges:
            return
        own, ranks = self._codec.encode_private(), self._by_rank or [{}]
        differing = {p for one in ranks for p in one if any(o.get(p) != one[p] for o in ranks)}
        replicated = {path: one for path, one in own.items() if path not in differing}
        self._by_rank = [replicated | {p: one[p] for p in differing & one.keys()} for one in ranks]

    def rewind(self) -> None:
        """Undo what a lost step did to module-level objects, which outlive the function's call."""
        for tracker in self.search.trackers:
            if isinstance(tracker, Entries | Cells):
                tracker.rewind()

    def find_rank_mismatch(
        self, may_differ: Callable[[torch.Tensor], bool] = lambda _: False
    ) -> tuple[str | None, bool]:
        """Name saved weights that differ by rank, and so would be lost with one. A collective.

        It also says whether the script intends that: a rank has none, or they are a pool's.
        """
        own = {
            name: "" if shards.is_sharded(one) or may_differ(one) else numerics.checksum([one])
            for name, one in self._codec.replicated.items()
        }
        gathered = transfer.from_all(own)
        names = {name for one in gathered for name in one}
        if lacking := [name for name in names if any(name not in one for one in gathered)]:
            return min(lacking), True
        name = min((n for n in names if len({one[n] for one in gathered}) > 1), default=None)
        pools = [h.name(k) for h in self.search.trackers if isinstance(h, Carried) for k in h.first]
        return name, any(f"{name}.".startswith(f"{pool}.") for pool in pools)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo the changes made by an audit's batch. Lists keep theirs, for a later pass."""
        search = self.search
        before = [(tracker, dict(tracker.read())) for tracker in search.trackers]
        small = [t for t in search.contents.tensors.values() if t.nbytes <= MAX_INLINE_BYTES]
        copies = [(one, one.detach().clone()) for one in small]
        states = [(one, generator_state(one)) for one in search.generators.values()]
        yield
        for tracker, values in before:
            tracker.restore_values(values)
        for tensor, was in copies:
            if not torch.equal(tensor, was):
                tensor.data.copy_(was)
        for generator, state in states:
            set_generator_state(generator, state)

    def capture(self, tensors: Tensors) -> dict[str, Any]:
        """Return what has changed since set-up, and add its tensors to `tensors`."""
        saved = self._codec.encode_shared(tensors)
        if self._pending:  # the loop has not begun, and some of its objects may be yet to come
            waiting, held, _ = self._pending
            for path in waiting.keys() - saved.keys():
                saved[path] = waiting[path]
                tensors |= {
                    p: held[p] for one in waiting[path].values() for p in one.get("uses", ())
                }
        return {"changes": saved, "ranks": self._by_rank, "needs": [self.exchanges, self.compares]}

    def numbers(self) -> dict[str, float]:
        """Return this rank's saved numbers, by name."""
        return {
            tracker.name(key): value
            for tracker in self.search.trackers
            for key, value in tracker.changes().items()
            if type(value) in (bool, int, float)
        }

    def expect(self, saved: Mapping[str, Any]) -> None:
        """Mark the saved entries as changed, so that a capture shows how they are sharded here."""
        contents, changes = self.search.contents, saved["changes"]
        stored = changes.get("contents", {})
        contents.kept |= {g for g, paths in contents.groups.items() if paths[0] in stored}
        for tracker in self.search.trackers:
            for entry in changes.get(storage_key(tracker), {}).values():
                tracker.kept.add(decode(entry["key"], {}))

    def load(self, saved: Mapping[str, Any], tensors: Tensors, *, new_run: bool) -> list[str]:
        """Restore the saved state, and return a notice for each setting that the script changed."""
        self.expect(saved)
        self._by_rank = saved["ranks"]
        if not new_run:
            self.exchanges, self.compares = saved["needs"]
        own = _state_for_rank(self._by_rank, control_group.rank() if control_group.exists() else 0)
        changes = {
            p: saved["changes"].get(p, {}) | own.get(p, {}) for p in {*saved["changes"], *own}
        }
        held = {path: one for path, one in tensors.items() if path.startswith(FOUND)}
        known = {
            "contents",
            *map(storage_key, self.search.trackers),
            *map(storage_key, self.search.generators),
        }
        late = {path: entries for path, entries in changes.items() if path not in known}
        if rest := {
            path: entry
            for path, entry in changes.get("contents", {}).items()
            if path not in self.search.contents.tensors
        }:
            late["contents"] = rest
        self._pending = late, held, new_run
        notices = self._codec.restore(changes, held, new_run=new_run)
        if notices and len(self._by_rank) == 1:
            self._by_rank = [self._codec.encode_private()]
        return notices

    def begin(self, *, search: bool = True) -> list[str]:
        """Search again at the first step, and restore what was made after `run.steps`."""
        self.search.takes_parts = False
        if search:
            self.search.scan_loop()
        (late, held, new_run), self._pending = self._pending or ({}, {}, False), None
        self.expect({"changes": late})
        notices = self._codec.restore(late, held, new_run=new_run)
        self.hooks = Hooks(self.search.objects)
        for path, one in self.search.objects.items():
            # As it was made, it set the restored optimizer's rate back.
            if isinstance(one, LRScheduler) and f"Entries {path}" in late:
                for group, rate in zip(one.optimizer.param_groups, one.get_last_lr(), strict=False):
                    group["lr"] = rate
        return notices


def _state_for_rank(by_rank: list[Saved], rank: int) -> Saved:
    """A rank that a resize has added takes what all agree on, and the rest from its set-up."""
    if rank < len(by_rank):
        return by_rank[rank]
    first = by_rank[0] if by_rank else {}
    return {p: one for p, one in first.items() if all(other.get(p) == one for other in by_rank)}
