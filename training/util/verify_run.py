"""Tells a worker that it runs under `regrow verify`, which must leave the job's files alone."""

import os
import threading
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from regrow.core.reproducibility import verification
from regrow.core.reproducibility.verification import VerifyRun


def current() -> VerifyRun | None:
    """Return the run of `regrow verify` that this worker is part of, if it is part of one."""
    text = os.environ.get(verification.VARIABLE)
    return VerifyRun.model_validate_json(text) if text else None


def scratch_folder() -> str | None:
    """Under `regrow verify`, return where a framework is to write its own checkpoints."""
    return str(Path(trial.folder, "framework")) if (trial := current()) else None


def hold_unprotected_steps() -> list[RemovableHandle]:
    """Block an update until the hooks are removed, in a script that only looks protected.

    Nothing would end such a script, and it would overwrite its own checkpoints.
    """
    if not (trial := current()) or not trial.protected:
        return []

    def hold(*_: object) -> None:
        Path(trial.folder, verification.UNPROTECTED).touch()
        threading.Event().wait()

    return [register_optimizer_step_pre_hook(hold)]
