"""What a loop needs from the process that runs it."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from torch.optim import Optimizer

from regrow.core.elastic_spec import Overrides
from regrow.core.errors import Diverged
from regrow.core.messages import EncodedValues, Progress, Retraining
from regrow.core.spec import name_from_stem
from regrow.training.ledger import Flags, Totals
from regrow.training.mesh import Mesh
from regrow.training.snapshot import Mark, Snapshot
from regrow.training.starts import Start
from regrow.training.stopwatch import Lap
from regrow.training.values import Values

# How far rank 0's agent may be behind with its reports when it dies, with no step's numbers lost.
_STEPS_REMEMBERED = 20


def outputs_alone() -> Path:
    """The script's folder when there is no job to give it one."""
    return Path.cwd() / "outputs" / name_from_stem(Path(sys.argv[0]).stem)


class Doubt(NamedTuple):
    how: Literal["nonfinite", "corruption"]
    step: int
    ranks: list[int]
    error: str
    evidence: str = ""
    steady: bool = False


class Host:
    """Under plain Python or torchrun, where nothing is kept and nothing interrupts.

    `regrow.training.supervised.SupervisedHost` is the one under `regrow run`.
    """

    # Whether the loop should capture its state after every step.
    keeps_state = False
    # Whether the ranks compare their numbers now and then.
    audits = False

    def __init__(self) -> None:
        self.start: Start | None = None
        self.retraining = Retraining()
        self.overrides = Overrides()
        self.metrics: dict[str, float] = {}
        self.logged: dict[str, float] = {}  # since they were last reported
        self._earlier: Mapping[int, dict[str, float]] = {}

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            try:
                number = float(value.detach() if hasattr(value, "detach") else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"log: {name} is {value!r:.60}. It must be one number.") from None
            self.metrics[name] = self.logged[name] = number

    def logged_up_to(self, step: int) -> dict[int, dict[str, float]]:
        recent = {at: one for at, one in self._earlier.items() if at > step - _STEPS_REMEMBERED}
        return recent | {step: recent.get(step, {}) | self.logged}

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Around Regrow's own collectives."""
        yield

    def confirm(self) -> None:
        """Leaves the function unless the collectives so far gave true results. All ranks call."""

    def leave_if_interrupted(self) -> None:
        """A point at which it is safe to leave the user's function."""

    def is_asked_to_pause(self) -> bool:
        return False

    def check_fit(self, schedule: Mapping[str, Any]) -> None:
        """Before `start` is loaded."""

    def explain_misfit(self, difference: str) -> str:
        return f"rank 0's model does not fit this rank's: {difference}. Build the same on all."

    def restored(
        self, mark: Mark, progress: Progress, micro_batch: int, weights: frozenset[str], mesh: Mesh
    ) -> None:
        """The model holds the state that the loop starts from. `micro_batch` is the script's."""

    def stepping(self, number: int | None) -> None:
        """A step begins, or the loop is over."""

    def flags(self, step: int) -> Flags:
        """This rank's, for the step's reduction."""
        return Flags(stop=False, audit=False)

    def reduced(self, step: int, flags: Flags) -> None:
        """With the flags that any rank has raised. The optimizer comes next."""

    def updating(self, optimizers: Sequence[Optimizer]) -> None:
        """One of them is about to change the weights."""

    def end_step(self, values: Values) -> EncodedValues:
        """This rank has left a step's body. Returns rank 0's `run.state` once all have."""
        return values.mark().now

    def stepped(self, mark: Mark, totals: Totals) -> None:
        """The step counts."""

    def lap(self, kind: Lap, batches: int = 0) -> None:
        """What the rank has been doing since the last call."""

    def notice(self, text: str) -> None:
        """Every rank calls this with the same words."""
        if os.environ.get("RANK", "0") == "0":
            print(f"regrow: {text}", file=sys.stderr)

    def may_skip(self, step: int) -> bool:
        """Its NaN is the job's own, or there is no other node to try it on."""
        return True

    def is_disputed(self, step: int) -> bool:
        """It is being made again, after NaN."""
        return False

    def doubt(self, doubt: Doubt) -> NoReturn:
        """Every rank leaves the step, and the controller decides what follows."""
        raise Diverged(doubt.error)

    def begin_audit(self, step: int, *, wanted: bool) -> bool:
        """False if the step is to have none."""
        return False

    def verified(self, mark: Mark) -> None:
        """An audit has found nothing wrong."""

    def finished(self, snapshot: Snapshot) -> None:
        """The loop has run out. `snapshot` shares memory with the model, as in `left`."""

    def left(self, snapshot: Snapshot) -> None:
        """The loop was left early. If every rank goes on to return, that was a `break`."""
