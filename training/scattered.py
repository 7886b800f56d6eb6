"""A set of snapshots that is on its way from the vaults into a checkpoint."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from regrow.core import memory
from regrow.core import vault_messages as vm
from regrow.core.memory import Copy, SetKey
from regrow.core.messages import GenerationPlan, Save, Vault
from regrow.training import frozen, pulling, scribe
from regrow.training.snapshot import Head, Targets
from regrow.training.threads import map_in_threads
from regrow.training.vaults import Lines

_POLL_SECONDS = 0.02
# A rank may be busy in the script's own code between its update and the end of the step.
_PATIENCE_SECONDS = 600.0
# Parts that pass through this process: each thread holds one tensor.
_OWN_THREADS = 2


class Spoiled(FloatingPointError):
    def __init__(self, path: str) -> None:
        super().__init__(f"`{path}` holds NaN or Inf")
        self.path = path


class Incomplete(OSError):
    """Part of the set is in no vault."""


class Scattered:
    """Each node writes its own part if it sees the folder. The rest is fetched and written here."""

    def __init__(
        self,
        key: SetKey,
        vault_key: str,
        vaults: Sequence[Vault],
        *,
        is_abandoned: Callable[[], bool] = lambda: True,
    ) -> None:
        self.step = key.step
        self.weights: Collection[str] = ()  # the paths of those that must be finite
        self.delegates = True
        self.blind: set[str] = set()  # nodes that have a disk of their own
        self.vaults = vaults
        self.lines = Lines(vault_key)
        self.key = key
        self._is_abandoned = is_abandoned
        self._parts: list[scribe.Part] = []

    def hold(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Until `close`, no newer snapshot takes this one's place."""

        def hold_at(vault: Vault) -> None:
            with contextlib.suppress(OSError):  # its buddy may do instead
                self.lines.to(vault).ask(vm.Hold(key=self.key))

        try:
            map_in_threads(hold_at, self.vaults, while_waiting)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.lines.close()

    @property
    def head(self) -> Head:
        manifests = [part.manifest for part in self._gathered()]
        tensors = {path: form for one in manifests for path, form in one.head.tensors.items()}
        return manifests[0].head.model_copy(update={"tensors": tensors})

    def fill(self, targets: Targets) -> None:
        pulling.pull(self.lines, [part.copies for part in self._gathered()], targets, lambda: None)

    def write(self, draft: Path) -> dict[str, str]:
        """Returns the checksum of each file but the metadata."""
        parts = scribe.split(self._gathered(), frozen.paths_in(self.head, self.weights))
        draft.mkdir()
        found = map_in_threads(lambda part: self._delegate(part, draft), parts)
        files = map_in_threads(
            lambda pair: pair[1] or self._write_here(pair[0], draft),
            zip(parts, found, strict=True),
            threads=_OWN_THREADS,
        )
        for path in filter(None, (one.spoiled for one in files)):
            raise Spoiled(path)
        scribe.write_metadata(draft, parts, files)
        return {part.name: one.sha256 for part, one in zip(parts, files, strict=True)}

    def _gathered(self) -> list[scribe.Part]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._parts:
            last_look = self._is_abandoned() or time.monotonic() > deadline
            copies = [c for c in self.lines.copies_at([], self.vaults) if c.label.key == self.key]
            if memory.is_complete(copies):
                self._parts = scribe.divide(self.lines, copies)
            elif last_look:
                raise Incomplete("not every rank's snapshot of it was taken")
            else:
                time.sleep(_POLL_SECONDS)
        return self._parts

    def _order(self, part: scribe.Part, source: Copy, draft: Path) -> vm.WritePart:
        weights = [path for path in part.paths if path in self.weights]
        return vm.WritePart(
            source=source, paths=part.paths, folder=str(draft), name=part.name, weights=weights
        )

    def _delegate(self, part: scribe.Part, draft: Path) -> scribe.Written | None:
        """A rank's own node is preferred, or a buddy might have two parts to write."""
        if not self.delegates:
            return None
        place = {vault.node: at for at, vault in enumerate(self.vaults)}
        home = part.copies[0].label.part * len(self.vaults) // len(self._parts)
        source = min(part.copies, key=lambda one: (place[one.vault.node] - home) % len(place))
        try:
            answer = self.lines.ask(source.vault, self._order(part, source, draft))
        except vm.Refused:
            raise
        except OSError:
            return None
        if answer.written is None:
            self.blind.add(source.vault.node)
            return None
        return scribe.Written.model_validate(answer.written)

    def _write_here(self, part: scribe.Part, draft: Path) -> scribe.Written:
        for source in part.copies[:-1]:
            with contextlib.suppress(ConnectionError):
                return scribe.write_part(self.lines, self._order(part, source, draft))
        return scribe.write_part(self.lines, self._order(part, part.copies[-1], draft))


def newest_in_vaults(plan: GenerationPlan, order: Save) -> Scattered | None:
    """Between generations, when no process group can be counted on."""
    vaults = order.vaults or plan.restore.vaults
    with Lines(plan.restore.vault_key) as lines:
        chosen = memory.newest_set(lines.copies_at([], vaults), plan.restore.trusted_from)
    if not chosen or chosen[0].label.key.step <= order.saved_step:
        return None
    scattered = Scattered(chosen[0].label.key, plan.restore.vault_key, vaults)
    scattered.hold()
    return scattered
