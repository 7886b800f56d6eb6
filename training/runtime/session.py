"""The `Session`, through which every adapter saves and restores a script's training state."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from torch.optim import Optimizer

from regrow.core.common.errors import BadInput, Diverged
from regrow.core.config.elastic_spec import SizeOverrides
from regrow.core.config.spec import name_from_stem
from regrow.core.protocol.messages import EncodedValues, RetrainingOptions
from regrow.training.app_state.objects import AppState
from regrow.training.app_state.validation import StateMismatch
from regrow.training.checkpoint.restore_sources import DiskSource, RestoreSource
from regrow.training.data.base import DataSource
from regrow.training.distributed.mesh import Mesh
from regrow.training.health.audits import Auditor
from regrow.training.health.numerics_checker import NumericsFault
from regrow.training.health.step_timer import TimeKind
from regrow.training.reduction.step_totals import StepFlags
from regrow.training.runtime.registered_state import RegisteredState
from regrow.training.runtime.reporter import SessionReporter
from regrow.training.runtime.run_state import RunState
from regrow.training.state.snapshot import SnapshotMetadata, SnapshotRef

# Stands for the length of a loop that ends when a stream does, whenever that may be.
UNKNOWN_TOTAL = sys.maxsize


def standalone_output_dir() -> Path:
    """Return the script's output folder when it runs outside `regrow run`."""
    return Path.cwd() / "outputs" / name_from_stem(Path(sys.argv[0]).stem)


class Session:
    """One rank's training state, from its restore to its last step, for one generation.

    An adapter calls `register_state` and `restore`; then `begin_step`, `before_update` and
    `end_step` in each step; and `save` after the last. Whoever made the session calls `close`.
    Every rank makes the same calls. None of them needs `run.data` or Regrow's gradient reduction.

    This class serves plain Python and torchrun, where nothing is stored and nothing interrupts.
    `SupervisedSession` serves `regrow run`.
    """

    # Whether the state is captured after every step.
    keeps_state = False

    def __init__(self) -> None:
        self.start: RestoreSource | None = None  # what `restore` will load; None in a new job
        self.state_ref: SnapshotRef | None = None  # the state of the last step that counts
        self.run_label = ""  # tells a recovery from a later `regrow run`
        self.retraining = RetrainingOptions()
        self.overrides = SizeOverrides()
        self.reporter = SessionReporter()
        self.auditor = Auditor()

    # The life cycle.

    def register_state(
        self, app_state: AppState, mesh: Mesh, values: RunState, data: DataSource | None = None
    ) -> RegisteredState:
        """Name the objects to save and restore. The caller keeps the result, and passes it back.

        The session does not, because it outlives a model that must be freed before the next one.
        """
        return RegisteredState(app_state, mesh, values, data, self.run_label, self.reporter)

    @property
    def resumes_earlier_run(self) -> bool:
        """Whether `restore` will load a checkpoint of another run, whose script may differ."""
        return isinstance(self.start, DiskSource) and self.start.metadata.run != self.run_label

    def restore(
        self,
        state: RegisteredState,
        total: int,
        *,
        first_step: int = 0,
        on_loaded: Callable[[SnapshotMetadata], None] = lambda _: None,
    ) -> SnapshotMetadata:
        """Load the newest state into the registered objects, and return its metadata.

        A new job starts at `first_step`, with rank 0's state. `total` is the number of the last
        step. Whatever `on_loaded` changes is part of the state that the first step starts from.
        """
        start = self.start or state.broadcast_initial(first_step, self.collective)
        if state.data is not None:
            self._check_sample_order(state.data.layout)
        try:
            with self.collective():
                tensors = state.read(start, self.leave_if_interrupted, is_new=self.start is None)
            changes = state.load(start.metadata, tensors, new_run=self.resumes_earlier_run)
        except StateMismatch as mismatch:
            raise BadInput(self._explain_mismatch(str(mismatch))) from None
        del tensors  # or an optimizer's state may be in memory twice
        for change in changes:
            self.notice(change)
        state.find_finite_weights(self.collective)
        metadata = start.metadata
        on_loaded(metadata)
        first = state.capture(metadata.step).with_values(metadata.values.now)
        broke = metadata.broke_out_of == total
        state_ref = SnapshotRef(first.with_metadata(broke_out_of=total if broke else None))
        self.confirm()
        self.state_ref, self.start = state_ref, None
        self._on_restored(state, start, total)
        return metadata

    def begin_step(self, step: int) -> None:
        """Enter a step, unless the generation has ended."""

    def before_update(self, optimizers: Sequence[Optimizer]) -> None:
        """Give up the last step's tensors, which an optimizer is about to overwrite."""
        if self.state_ref:
            self.copy_for_undo(optimizers)
            self.state_ref.invalidate()

    def end_step(self, state: RegisteredState, step: int, loss: float | None = None) -> None:
        """Wait until every rank has left the step's body. Only then does the step count."""
        if not self.keeps_state:
            state.values.capture()  # refuses now what `regrow run` would refuse later
            return
        # Captured first, so that state which cannot be saved keeps the step from counting.
        snapshot = state.capture(step)
        self.state_ref = state_ref = SnapshotRef(
            snapshot.with_values(self._meet_at_step_end(state, step))
        )
        self._on_step_counted(state_ref, loss)

    def save(self) -> None:
        """Store the last step as the job's result."""

    def save_early_exit(self, state: RegisteredState, step: int, total: int) -> None:
        """Keep the state of a loop that was left early, in case that turns out to be a `break`."""

    def close(self) -> None:
        """End the session, once the training code has been left."""

    # For an adapter whose gradient reduction can carry the flags. Otherwise `end_step` sends them.

    def flags(self, step: int) -> StepFlags:
        """Return this rank's requests for the step, such as to pause after it."""
        return StepFlags(stop=False, audit=False)

    def flags_agreed(self, step: int, flags: StepFlags) -> None:
        """Take the flags that any rank has raised."""

    def copy_for_undo(self, optimizers: Sequence[Optimizer]) -> None:
        """Copy what the update will overwrite, so that a step that does not count can be undone."""

    # Collectives and interrupts.

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Wrap Regrow's own collectives, so that a lost peer ends the generation cleanly."""
        yield

    def confirm(self) -> None:
        """Leave the training code if an abort may have corrupted a collective. Every rank calls."""

    def leave_if_interrupted(self) -> None:
        """Leave the training code if the generation has ended. Call it where that is safe."""

    def is_asked_to_pause(self) -> bool:
        return False

    # Reporting.

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record the script's metrics."""
        self.reporter.log(metrics)

    def notice(self, text: str) -> None:
        """Tell the user something, once. Every rank calls this with the same text."""
        self.reporter.notice(text)

    def lap(self, kind: TimeKind, batches: int = 0) -> None:
        """Attribute the time since the last call to `kind`, for finding stragglers."""

    def report_fault(self, fault: NumericsFault) -> NoReturn:
        """Leave the step because its numbers are wrong. Every rank calls."""
        raise Diverged(fault.error)

    # What a subclass adds to the life cycle.

    def _check_sample_order(self, schedule: Mapping[str, Any]) -> None:
        """Refuse saved state whose samples were drawn in another order."""

    def _explain_mismatch(self, difference: str) -> str:
        return f"rank 0's model does not fit this rank's: {difference}. Build the same on all."

    def _on_restored(self, state: RegisteredState, start: RestoreSource, total: int) -> None:
        """The registered objects hold the state that training starts from."""

    def _meet_at_step_end(self, state: RegisteredState, step: int) -> EncodedValues:
        """Return rank 0's `run.state`, once every rank has called."""
        return state.values.capture().now

    def _on_step_counted(self, state_ref: SnapshotRef, loss: float | None) -> None:
        """Every rank has left the step's body."""
