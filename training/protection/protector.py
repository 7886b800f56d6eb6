"""The `Protector`, through which `regrow.protect` and the frameworks' adapters count steps."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, Self

import torch.distributed as dist

from regrow.core.common.errors import BadInput, Diverged
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev
from regrow.core.recovery import batch_size
from regrow.training import torch_compat
from regrow.training.api.verify_recorder import VerifyRecorder
from regrow.training.distributed import transfer
from regrow.training.distributed.mesh import Mesh, read_mesh_alone
from regrow.training.distributed.process_group import RankInfo
from regrow.training.health import watchdog
from regrow.training.health.numerics_checker import NumericsFault, name_ranks
from regrow.training.protection.handover import Handover
from regrow.training.protection.listed_objects import ListedObjects
from regrow.training.protection.rank_state import RankState, is_small_vector, own_row
from regrow.training.protection.rank_table import RankTable
from regrow.training.protection.session import claim
from regrow.training.protection.step_observer import StepObserver
from regrow.training.runtime.interrupts import Interrupted
from regrow.training.runtime.run_state import RunState
from regrow.training.runtime.session import UNKNOWN_TOTAL
from regrow.training.state import numerics, shards
from regrow.training.state.flat_values import Values, prefixed, under
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata, SnapshotRef
from regrow.training.util import entropy, seeds, verify_run
from regrow.training.util.agent_link import AgentLink, notify

_FORMAT = 1
# Each costs two restarts, in which the NaN is found not to follow a node.
_MAX_SKIPPED = 3
_MAX_INLINE_BYTES = 2**22
PROTECT = "regrow.protect"


class Protector:
    """Saves and restores the state of a loop that the script or a framework drives.

    Every rank calls `attach`, `restore` and `resume` once, and `end_step` as each step ends. A call
    may never return: when the generation ends, the worker hands over its state and is killed.
    """

    @classmethod
    def attach(cls, caller: str) -> Self | None:
        """Protect the loop of `caller`. None outside `regrow run`, or for a second loop."""
        if not (link := AgentLink.inherited()):
            return None
        if watchdog.status.looping is not None or not claim(f"protected-{os.environ['RANK']}"):
            notify(
                f"{caller} runs unprotected, as a job has one protected loop. After a fault it "
                "starts again. To protect it, make it a job of its own"
            )
            return None
        torch_compat.require_for_training()
        return cls(caller, link)

    def __init__(self, caller: str, link: AgentLink) -> None:
        self._caller, self._link = caller, link
        watchdog.stop_counting_steps()
        entropy.source()
        self._handover = Handover(link)
        session = self.session = self._handover.session
        self.rank, self.world_size = session.rank, session.world_size
        self.values = RunState(self.rank)
        self._table = RankTable(self.rank, self.world_size)
        self._observer: StepObserver | None = None
        self._recorder: VerifyRecorder | None = None
        self._total, self._made = UNKNOWN_TOTAL, 0
        with self.operation():
            saved = session.connect()
        self._rows = self._rows_of(saved) if saved else []
        self.step = saved.step if saved else 0
        self.positions = [under("position", row) for row in self._rows]
        self.position = own_row(self.positions, self.rank) if saved else None
        self.saved_world_size = len(self._rows) or self.world_size
        self.is_finished = bool(saved and self._rows[0]["last"])
        self.is_new_run = bool(saved and saved.run != session.run_label)

    @property
    def has_updated(self) -> bool:
        """Whether an optimizer has stepped since the last step ended."""
        return self._observer is not None and self._observer.has_updated

    @property
    def backward_passes(self) -> int:
        """How many backward passes the step under way has made."""
        return self._observer.backward_passes if self._observer else 0

    def restore(
        self,
        objects: Mapping[str, Any],
        *,
        total: int | None = None,
        max_world_size: int | None = None,
    ) -> None:
        """Name the objects to save, and load them in place if the job has progress.

        `total` is the last step's number. The job may take any world size that divides
        `max_world_size`, and without that it keeps its size.
        """
        with self.operation():
            listed = self.listed = ListedObjects(objects)
            app_state = self.app_state = listed.app_state(in_loop=self._caller == PROTECT)
            app_state.unlisted.allow_inline(_MAX_INLINE_BYTES)
            self.device = next(iter(listed.optimizer.param_groups[0]["params"])).device
            self._state = self.session.register_state(app_state, self._mesh(), self.values)
            self._rank_state = RankState(listed, app_state, self.rank, self.world_size)
            self._total = total or UNKNOWN_TOTAL
            own = self._rank_state.own_vectors(self._rows)
            self.session.load(self._state, self.device, own, self._load_own)
            self._observer = StepObserver(self.session, app_state, listed.scaler)
        if self._caller != PROTECT:  # which learns its sizes in the first step
            self.declare_sizes(max_world_size)

    def declare_sizes(self, max_world_size: int | None) -> None:
        """Tell the controller which sizes keep the script's batch."""
        plan = self.session.plan
        if self.rank == 0 and plan.first_batch is not None:
            nodes, procs = plan.rendezvous.nodes, plan.rendezvous.procs_per_node
            self._link.send(batch_size.declare(nodes, procs, max_world_size))

    def refuse_size(self, error: str) -> None:
        """Go back to the size of the restored step, as this one has changed the batch."""
        procs = self.session.plan.rendezvous.procs_per_node
        self._link.send(batch_size.declare(self.saved_world_size // procs, procs, None))
        generation = self.session.plan.generation
        self._link.send(ev.WorkerFailed(generation=generation, how="signal", error=error))
        self._handover.leave()

    def resume(self, *, load_again: bool = False) -> None:
        """Begin the first step, with the global generators as they were when the last one ended.

        With `load_again`, what the script has done to the objects since `restore` is undone.
        """
        assert self._observer
        session = self.session
        self._handover.guard_sigterm()
        with self.operation():
            if load_again and self._rows:
                session.load_again(self._state, self._load_own)
            for change in self.app_state.unlisted.begin(search=False):
                session.notice(change)
            session.begin_loop(self._state, self._total)
            self._observer.is_active = True
            # A script may keep NaN in a buffer on purpose.
            self._checks_nan = not (session.state_ref and session.state_ref.has_nan)
            self._start_recording()
            self._begin_step()
        if self.rank < len(self._rows):
            seeds.restore_encoded(under("rng", self._rows[self.rank]), self.device)
        elif self._rows:  # its set-up may have seeded it like a rank that is further on
            seeds.seed_all(hash((self.step, self.rank)) % 2**63, self.device)

    def end_step(
        self, position: Mapping[str, Any], *, step: int | None = None, last: bool = False
    ) -> None:
        """Wait until every rank has ended the step, which then counts.

        `position` is a flat dict of JSON values, which this rank gets back after a fault. With
        `last`, training has ended, and the state is stored as the job's result.
        """
        assert self._observer
        session = self.session
        step = self.step + (self.has_updated or not last) if step is None else step
        loss, is_finite = self._observer.finish_step()
        with self.operation():
            if self._recorder:
                self._recorder.after_update(step)
            snapshot = self._state.capture(step)
            state_ref = SnapshotRef(snapshot)
            if not self._made:
                self._require_replicas(snapshot)
            values = self._values_of(snapshot, position, last=last)
            has_nan = self._checks_nan and (
                state_ref.has_nan or not (is_finite or self._weights_are_finite())
            )
            own = [self._table.changes(values), step, last, loss, is_finite, has_nan]
            with session.meeting(step, own) as (messages, flags):
                changes, steps, lasts, losses, finite, nans = zip(*messages, strict=True)
                self._require_in_step(steps, lasts)
                if any(nans):
                    self._report_nan(step, [rank for rank, one in enumerate(finite) if not one])
                self._table.apply(list(changes))
                rows, schedule = self._table.rows, {"protected": _FORMAT, "loop": self._caller}
                snapshot = snapshot.with_metadata(ranks=rows, schedule=schedule)
                state_ref.captured = snapshot.with_values(under("state", rows[0]))
                session.count(state_ref)
            known = [one for one in losses if one is not None]
            loss = fmean(known) if known else None
            if self._recorder and step > self.step:
                self._recorder.record(step, loss)
            if self._recorder and last and step:
                self._recorder.end()
            self.step, self._made = step, self._made + 1
            session.after_count(flags, loss, last=last)
            if last:
                self._handover.leave_if_due()
            else:
                self._begin_step()
        # A framework's next loop is not protected, and `regrow.protect`'s is another phase.
        self._observer.is_active = not last or self._caller == PROTECT

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record metrics, which are shown with the step under way."""
        self.session.log(metrics)

    def notice(self, text: str) -> None:
        """Show the user rank 0's `text`."""
        self.session.notice(text)

    def fail(self, error: Exception) -> None:
        """End the job's generation for an error that cannot be raised where it has come up."""
        self._handover.leave(error)

    @contextlib.contextmanager
    def operation(self) -> Iterator[None]:
        """Wrap a call from the script: reword its errors, and leave if the generation ends."""
        try:
            yield
        except Interrupted as interrupt:
            self._handover.leave(interrupt.__cause__)
        except BadInput as error:
            raise BadInput(in_terms_of(self._caller, str(error))) from None

    def _start_recording(self) -> None:
        """Under `regrow verify`, record the state that the first step starts from."""
        if trial := verify_run.current():
            # With more ranks, DDP's sums depend on its buckets, which a new worker lays out anew.
            exact = self.device.type == "cpu" and self.world_size <= 2
            rank_info, resumed = RankInfo(self.rank, self.world_size, self.device), bool(self._rows)
            self._recorder = VerifyRecorder(
                trial, self.session, self._state, rank_info, resumed=resumed, exact=exact
            )
            self._recorder.record(self.step, None, restored=resumed)

    def _begin_step(self) -> None:
        assert self._observer
        if self._recorder:
            self._recorder.before_step(self.step + 1)
        self.session.begin_step(self.step + 1)
        self._observer.skips_update = self.session.auditor.may_skip(self.step + 1)

    def _weights_are_finite(self) -> bool:
        groups = (group for one in self.app_state.optimizers for group in one.param_groups)
        return not any(shards.local(p).isnan().any() for group in groups for p in group["params"])

    def _mesh(self) -> Mesh:
        if dist.is_initialized():
            return read_mesh_alone(self.listed.model, self.device)
        return Mesh(ParallelLayout(data_size=self.world_size, data_rank=self.rank))

    def _rows_of(self, saved: SnapshotMetadata) -> list[Values]:
        version, loop = saved.schedule.get("protected", 0), saved.schedule.get("loop")
        if version > _FORMAT:
            raise BadInput(
                f"The saved state has protected format {version}, and this release reads up to "
                f"{_FORMAT}. Upgrade Regrow."
            )
        if loop != self._caller:
            raise BadInput(
                f"The job's checkpoint at step {saved.step} was saved by {loop or 'another loop'}, "
                f"and the script now uses {self._caller}. Change the script back, or start over "
                "with --fresh."
            )
        return saved.ranks

    def _load_own(self) -> None:
        self._rank_state.load(self._rows)
        self.values.load(under("state", own_row(self._rows, self.rank)))

    def _values_of(self, snapshot: Snapshot, position: Mapping[str, Any], *, last: bool) -> Values:
        return {
            "last": last,
            **prefixed("position", position),
            **prefixed("rng", seeds.RngState(self.device).encoded()),
            **prefixed("state", snapshot.metadata.values.now),
            **self._rank_state.encode(snapshot),
        }

    def _require_replicas(self, snapshot: Snapshot) -> None:
        """Refuse, in a run's first step, weights that would be lost with one rank."""
        if self.world_size == 1 or (self._rows and not self.is_new_run):
            return
        replicated = self._rank_state.replicated(snapshot)
        own = {name: numerics.checksum(tensors) for name, tensors in replicated.items()}
        with self.session.collective():
            gathered = transfer.from_all(own)
            found, _ = self.app_state.unlisted.find_rank_mismatch(is_small_vector)
            vectors = transfer.from_all(self._rank_state.vector_checksums(snapshot))
        self._rank_state.keep_differing(vectors)
        names = sorted({name for one in gathered for name in one})
        differing = [name for name in names if len({one.get(name) for one in gathered}) > 1]
        differing += [found] if found else []
        if differing and not SnapshotRef(snapshot).has_nan:
            raise BadInput(
                f"run.steps: `{differing[0].partition('#')[0]}` differs between the ranks after a "
                "step, so it would be lost with one of them. Wrap it in DDP or fully_shard, or "
                "keep and update it on every rank alike."
            )

    def _require_in_step(self, steps: tuple[int, ...], lasts: tuple[bool, ...]) -> None:
        places = list(zip(steps, lasts, strict=True))
        if other := next((rank for rank, one in enumerate(places) if one != places[0]), None):
            first, then = (
                f"{'its last step' if last else 'step'} {step}"
                for step, last in (places[0], places[other])
            )
            raise RuntimeError(
                f"Rank 0 has ended {first}, and rank {other} {then}. All ranks must make the same "
                "steps, and leave the loop together."
            )

    def _report_nan(self, step: int, ranks: list[int]) -> None:
        what = f"step {step} made NaN or Inf" + (f" on {name_ranks(ranks)}" if ranks else "")
        auditor = self.session.auditor
        if auditor.may_skip(step):
            raise Diverged(f"{what}, even with its update skipped. Look at the data and buffers.")
        if all(auditor.may_skip(step - back) for back in range(1, _MAX_SKIPPED + 1)):
            raise Diverged(
                f"{what}, as did the {_MAX_SKIPPED} steps before it, on whichever node. The "
                "weights are still finite. Look at the data and the learning rate."
            )
        self.session.report_fault(NumericsFault("nonfinite", step, ranks, what))


def in_terms_of(caller: str, error: str) -> str:
    """Reword an error of the checks that are shared with `run.steps`."""
    for own, name in (("run.steps", caller), ("run.state", "guard.state")):
        error = error.replace(own, name)
    if caller == PROTECT:
        return error.replace("step.number", "guard.step")
    return f"{error} To run the script unprotected, set protect_frameworks: false."
