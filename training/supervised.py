"""The loop's host for one generation under `regrow run`."""

import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from regrow.core import events as ev
from regrow.core.errors import BadInput
from regrow.core.fault_signs import mentions_lost_peer
from regrow.core.memory import SetKey
from regrow.core.messages import EncodedValues, Join, Progress, StoreReply, StoreRequest
from regrow.training import pulse, torch_compat
from regrow.training.audits import Audits
from regrow.training.group import Group, Place
from regrow.training.host import Doubt, Host
from regrow.training.keeper import Keeper, Share, share_of
from regrow.training.ladder import Ladder
from regrow.training.ledger import Flags, Totals
from regrow.training.link import Link
from regrow.training.mesh import Mesh
from regrow.training.safekeeping import Safekeeping
from regrow.training.snapshot import Mark, Snapshot
from regrow.training.starts import Held, InMemory
from regrow.training.stopwatch import Lap, Stopwatch
from regrow.training.tiers import Tiers
from regrow.training.transfer import Board
from regrow.training.undo import UndoCopy, undo_share
from regrow.training.values import Values
from regrow.training.writer import Writer


class Interrupted(BaseException):
    """Leaves the user's function. Not an `Exception`, so that `except Exception` lets it pass."""


def _is_lost_peer(error: BaseException) -> bool:
    return mentions_lost_peer(f"{type(error).__name__}: {error}")


class SupervisedHost(Host):
    keeps_state = True

    def __init__(
        self, join: Join, link: Link, writer: Writer, stop: threading.Event, audits: Audits
    ) -> None:
        super().__init__()
        self.plan, self.rank = join.plan, join.rank
        self.retraining = join.plan.retraining
        self.overrides = join.plan.overrides
        self.group = Group(join.plan.rendezvous.store)
        self.interrupted = False
        self.paused = False  # at a step that all ranks have agreed on
        self.mark: Mark | None = None
        self.step_in_vaults: int | None = None  # of a sharded model, as far as this rank knows
        self.step: int | None = None
        self._link = link
        self._writer = writer
        self._tiers = Tiers(writer.store, join.plan.checkpoint.upload_to, self._ask)
        self._stop = stop
        self.audits = (
            self.plan.checks.audit_budget > 0
            and self.plan.rendezvous.nodes * self.plan.rendezvous.procs_per_node > 1
        )
        self._audits = audits
        self._audit_in, self._audit_began = 0, 0.0
        self._stopwatch: Stopwatch | None = None
        self._letting_go = threading.Lock()
        self._kept: Safekeeping | None = None
        self._progress: Progress | None = None
        self._undo: UndoCopy | None = None
        self._stall_seconds = 0.0

    def join(self, place: Place, held: Snapshot | None) -> None:
        """Form the group, and get the state that this generation starts from."""
        self._device = place.device
        pulse.begin_generation()
        with self.collective():
            meeting = self.group.form(place, held.step if held else None)
            ladder = Ladder(
                self.plan,
                Board(meeting.store, place.rank, place.world_size),
                self._writer,
                self._tiers,
                self._link.send,
                self.leave_if_interrupted,
            )
            found = ladder.find_state(held, meeting.held_steps)
        if (
            self.group.communicators
            and self.group.communicators.warning
            and not self.plan.rendezvous.attempt
        ):
            self.notice(self.group.communicators.warning)
        self.start, self._rung, self._source, self._why = found
        self._earlier = found.start.head.logged if found.start else {}
        self.mark = Mark(found.start.snapshot) if isinstance(found.start, Held) else None
        if isinstance(found.start, InMemory) and found.start.copies[0].label.sharded:
            self.step_in_vaults = found.start.step

    def dismissed(self) -> None:
        if (kept := self._kept) and kept.broke_at is not None and self.rank == 0:
            with suppress(Interrupted):  # a forced stop
                kept.dismissed()
            self._report(step=kept.broke_at)
            self._writer.wait()

    @contextmanager
    def interrupting_collectives(self) -> Iterator[None]:
        """The script's own collective, when a fault ends it, must also pass `except Exception`.

        torch logs a collective's error before raising it, and a filter on that log may raise.
        """
        thread = threading.current_thread()

        def interrupt(_: logging.LogRecord) -> bool:
            error = sys.exception()
            if error and threading.current_thread() is thread and _is_lost_peer(error):
                raise Interrupted from error
            return True

        logger = torch_compat.collective_error_logger()
        logger.addFilter(interrupt)
        try:
            yield
        finally:
            logger.removeFilter(interrupt)

    def log(self, metrics: Mapping[str, Any]) -> None:
        super().log(metrics)
        if self.step is None or (self._kept and self._kept.broke_at is not None):
            self._report()

    @contextmanager
    def collective(self) -> Iterator[None]:
        with self._leaving_if_a_peer_is_lost():
            yield
        if self.group.aborted:
            raise Interrupted

    @contextmanager
    def _leaving_if_a_peer_is_lost(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if _is_lost_peer(error):
                raise Interrupted from error
            raise

    def confirm(self) -> None:
        if not (communicators := self.group.communicators):
            return
        if communicators.is_confirmed:
            communicators.join_barrier()  # no wait, so that a fault now costs this rank nothing
            return
        with self.collective():
            communicators.confirm()

    def leave_if_interrupted(self) -> None:
        if self.interrupted:
            raise Interrupted

    def is_asked_to_pause(self) -> bool:
        return self._stop.is_set()

    def check_fit(self, schedule: Mapping[str, Any]) -> None:
        saved = self.start.head.schedule if self.start else schedule
        changed = [name for name, value in schedule.items() if saved.get(name) != value]
        if not changed:
            return
        changes = ", ".join(
            f"{'the dataset length' if name == 'length' else name} was {saved.get(name)} "
            f"and is now {schedule[name]}"
            for name in changed
        )
        if changed == ["micro_batch"] and "shards" in schedule:
            effect = "each sample is still used once, but in another order"
        elif changed == ["micro_batch"]:
            effect = "each step has the same samples, but other rounding and random numbers"
        elif self.plan.restore.start_from:
            effect = "the order of samples starts anew from this step"
        else:
            raise BadInput(
                f"{self._source} does not fit the script: {changes}, so samples would be skipped "
                "or repeated. Change it back, accept that with --from CHECKPOINT, or use --fresh."
            )
        self.notice(f"{changes}: {effect}")

    def explain_misfit(self, difference: str) -> str:
        if self.plan.restore.start_from:
            advice = "Name a checkpoint of this script, or leave --from out."
        elif self._rung == "storage":
            advice = "Change the script back, or start over with --fresh."
        else:
            advice = "Build the same objects on every rank, each time the function is entered."
        source = "rank 0's state" if self._rung == "new" else self._source
        return f"{source} does not fit the script: {difference}. {advice}"

    def restored(
        self, mark: Mark, progress: Progress, micro_batch: int, weights: frozenset[str], mesh: Mesh
    ) -> None:
        snapshot, plan = mark.taken, self.plan
        came_from = self.start.copies[0].label.key if isinstance(self.start, InMemory) else None
        self.logged = dict(snapshot.head.logged[snapshot.step])
        self.mark, self.start = mark, None
        self._writer.weights = weights
        # Under FSDP every layer waits for the other ranks, so a slow one looks like the rest.
        if not mesh.sharded:
            self._stopwatch = Stopwatch(self._device, shared_machine=plan.checks.shared_machine)
        self.audits &= not mesh.sharded  # no two ranks need have the same numbers to compare
        self._audits.enter(snapshot if self.audits and self.rank == 0 else None)
        with self.collective():
            share = share_of(snapshot, self.rank, plan.rendezvous.procs_per_node)
        if part := undo_share(
            share, self.rank, plan.rendezvous.nodes * plan.rendezvous.procs_per_node
        ):
            self._undo = UndoCopy(part, self._device)
        self._kept = Safekeeping(
            plan,
            self.rank,
            self._make_keeper(share, self._device, came_from),
            self._writer,
            self._tiers,
            self._link.send,
            lambda: self.interrupted,
            self.leave_if_interrupted,
        )
        self._kept.restored(snapshot, self._rung)
        if self.rank != 0:
            self.logged = {}
            return
        self._link.send(
            ev.StateRestored(
                generation=plan.generation,
                step=snapshot.step,
                rung=self._rung,
                reason=self._explain_start(),
                batch=(progress.samples_per_step, micro_batch),
                sharded=mesh.sharded,
                ranks_per_batch=plan.rendezvous.nodes
                * plan.rendezvous.procs_per_node
                // mesh.data_size,
            )
        )
        for step in sorted(snapshot.head.logged)[:-1]:  # of no generation, so only for the curve
            self._link.send(Progress(generation=0, step=step, logged=snapshot.head.logged[step]))
        self._progress = progress.model_copy(update={"generation": plan.generation})
        self._report()

    def stepping(self, number: int | None) -> None:
        self.step = number
        pulse.board.looping = pulse.board.looping and number is not None

    def flags(self, step: int) -> Flags:
        assert self._kept
        return self._kept.flags(step, Flags(self._stop.is_set(), self._wants_audit(step)))

    def reduced(self, step: int, flags: Flags) -> None:
        assert self._kept
        with self._stalling():
            self._kept.keeper.reduced(step, flags, self.mark)

    def updating(self, optimizers: Sequence[Optimizer]) -> None:
        if self._undo and self.mark:
            self._undo.take(self.mark, optimizers)

    def end_step(self, values: Values) -> EncodedValues:
        self.lap("other")
        communicators = self.group.communicators
        # An abort is no reason to leave by itself: the ranks' meeting is what confirms the results.
        with self._leaving_if_a_peer_is_lost():
            if communicators and not communicators.is_confirmed:
                communicators.finish()
            shared = values.share()
        self.lap("waiting")
        return shared

    def stepped(self, mark: Mark, totals: Totals) -> None:
        assert self._kept
        if self._undo:
            self._undo.release()
        self.mark, snapshot = mark, mark.taken
        self._earlier = snapshot.head.logged
        with self._stalling():
            self._kept.stepped(snapshot, totals.flags)
        self._report(self._stall_seconds, step=snapshot.step, loss=totals.loss)
        board = pulse.board
        board.done, board.looping = mark.taken.step, True
        board.pace = (self._stopwatch.step() or board.pace) if self._stopwatch else None
        self._audit_in = mark.taken.step + 1 if totals.flags.audit else 0
        if totals.flags.stop:
            self.paused = True
            raise Interrupted

    def lap(self, kind: Lap, batches: int = 0) -> None:
        if self._stopwatch:
            self._stopwatch.lap(kind, batches)

    def notice(self, text: str) -> None:
        if self.rank == 0:
            self._link.send(ev.Notice(reason=text))

    def may_skip(self, step: int) -> bool:
        return step in self.plan.checks.skipped_steps

    def is_disputed(self, step: int) -> bool:
        return self._disputes("nonfinite", step)

    def _disputes(self, cause: str, step: int) -> bool:
        dispute = self.plan.checks.dispute
        return dispute is not None and (dispute.cause, dispute.step) == (cause, step)

    def doubt(self, doubt: Doubt) -> NoReturn:
        self.paused, error = True, doubt.error
        if doubt.how == "corruption":
            self.mark = None  # one rank's wrong gradients are in every replica by now
            if self._kept and (verified := self._audits.verified):
                why = "may hold corrupted data"
                self._kept.start_history_at(verified, why, verified.step + 1)
                error += f", so the job goes back to step {verified.step}"
        if self.rank == 0:
            self._link.send(
                ev.WorkerFailed(
                    generation=self.plan.generation,
                    how=doubt.how,
                    error=error,
                    traceback=doubt.evidence,
                    step=doubt.step,
                    ranks=doubt.ranks,
                    steady=doubt.steady,
                )
            )
        raise Interrupted

    def _wants_audit(self, step: int) -> bool:
        """In the step after this one. Only rank 0 ever does."""
        if not (self.audits and self._progress):
            return False
        last = self._progress.total == step + 1
        return self._audits.is_due(self.plan.checks.audit_budget, before_last_step=last)

    def begin_audit(self, step: int, *, wanted: bool) -> bool:
        self._audit_began = time.monotonic()
        wanted |= step == self._audit_in or self._disputes("corruption", step)
        return self.audits and wanted

    def verified(self, mark: Mark) -> None:
        if self.rank == 0:
            self._audits.passed(mark.snapshot(), self._audit_began)

    def close(self) -> None:
        pulse.board.looping = False
        if self._stopwatch:
            self._stopwatch.close()

    def returned(self) -> None:
        """Its peers' last results are true if every rank gets past this, as the job requires."""
        if self.group.communicators:
            with self.collective():
                self.group.communicators.finish()
                self.group.communicators.wait_for_barriers()
        if self._kept:
            self._kept.returned()

    def finished(self, snapshot: Snapshot) -> None:
        assert self._kept
        kept = self._kept.finished(snapshot)
        self.mark = Mark(kept) if kept else None

    def left(self, snapshot: Snapshot) -> None:
        assert self._kept
        pulse.board.looping = False
        if not self.interrupted:  # or it will not return
            self._kept.left(snapshot)

    def let_go(self) -> Snapshot | None:
        """The function has been left. Shards go to the vault, and a replica to the worker."""
        with self._letting_go:
            return self._let_go()

    def rescue(self, held: Snapshot | None, *, gpu_works: bool) -> None:
        """From another thread, as the process's last act. The main one must change nothing now."""
        if self._kept and not gpu_works:
            return
        self._letting_go.acquire()
        if snapshot := (self.mark.freeze() or self._undo_update()) if self.mark else held:
            # Until the model has been restored, the state is in host memory.
            whole, host = Share(0, 1, sharded=False), torch.device("cpu")
            keeper = self._kept.keeper if self._kept else self._make_keeper(whole, host, None)
            keeper.hand_in(snapshot, broke=False)

    def _make_keeper(self, share: Share, device: torch.device, came_from: SetKey | None) -> Keeper:
        return Keeper(self.plan, self.rank, share, device, came_from, self.leave_if_interrupted)

    def _let_go(self) -> Snapshot | None:
        snapshot = (self.mark.snapshot() or self._undo_update()) if self.mark else None
        kept = self._kept
        self.mark = self.start = self._undo = None
        if kept and kept.sharded:
            if snapshot:
                kept.keeper.hand_in(snapshot, broke=False)
            snapshot, self.step_in_vaults = None, kept.keeper.step or self.step_in_vaults
        if kept:
            kept.keeper.close()
        return snapshot

    def _undo_update(self) -> Snapshot | None:
        """The last step that counts. A part of it goes to the vault, to be joined with the rest."""
        undo = self._undo
        snapshot = undo.snapshot(self.mark) if undo and self.mark else None
        if not (undo and snapshot and undo.is_partial):
            return snapshot
        keeper = self._make_keeper(undo.share, self._device, None)
        keeper.hand_in(snapshot, broke=False, undone=True)
        keeper.close()
        self.step_in_vaults = keeper.step
        return None

    def _explain_start(self) -> str:
        plan = self.plan
        if self._rung == "new" and self.retraining.score_only:
            return "scoring a model, with no training"
        if self._rung == "new":
            warm = ", from the current model's weights" if self.retraining.init_from else ""
            return f"starting at step 0{warm}"
        corrupted = (
            plan.checks.dispute
            and plan.checks.dispute.cause == "corruption"
            and self._rung == "storage"
        )
        why = "later steps may hold corrupted data" if corrupted else self._why
        return f"state from {self._source}" + (f", as {why}" if why else "")

    def _ask(self, request: StoreRequest) -> StoreReply:
        def unless_called_away() -> None:
            if self.interrupted or (self._stop.is_set() and not self.paused):
                raise Interrupted

        with pulse.long_section():
            return self._link.ask(request, unless_called_away)

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._stall_seconds += time.monotonic() - began

    def _report(self, stalled: float | None = None, **changes: Any) -> None:
        logged: dict[str, float] = {}
        # What was logged before the loop, or in a step that ended in `break`, waits for its step.
        if self._kept and (self._kept.broke_at is None or "step" in changes):
            logged, self.logged = self.logged, {}
        if self._progress is None:
            return
        self._progress = self._progress.model_copy(update={**changes, "metrics": self.metrics})
        once = {"logged": logged, "stall_seconds": stalled}
        self._link.send(self._progress.model_copy(update=once))
