"""Numbers the steps of an unprotected script, and remembers its weights' fingerprints."""

import contextlib
from collections import OrderedDict

from regrow.core.common.model import Model
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import resume_step
from regrow.infra.state.home import JobFolder, replace_file

_FORMAT = 1
_MAX_STEPS = 50_000


class Fingerprints(Model):
    """The stored hashes of a script's weights, by step."""

    format: int = _FORMAT
    by_step: dict[int, int] = {}


class StepHistory:
    """Finds the step at which a restarted script has resumed, by its weights' fingerprint."""

    def __init__(self, folder: JobFolder) -> None:
        self._path = folder.fingerprints
        self._by_step: OrderedDict[int, int] = OrderedDict()
        self._latest = 0
        # Without the file, the optimizer's own count stands in.
        with contextlib.suppress(OSError, ValueError):
            kept = Fingerprints.model_validate_json(self._path.read_bytes())
            self._by_step.update(kept.by_step if kept.format == _FORMAT else {})

    def beginning(self, state: JobState, seen: msg.StepsSeen) -> ev.StepsBegan | None:
        """Return the step from which a new generation counts, once it is known."""
        return resume_step.infer_first_step(state, seen, self._by_step, self._latest)

    def progress(self, state: JobState, seen: msg.StepsSeen) -> msg.StepProgress | None:
        """Record the fingerprints of new steps, and return the job's progress."""
        began = state.generation.steps_began
        if not began or began.generation != seen.generation:
            return None
        self._latest = step = began.step + seen.made
        first = step + 1 - seen.pending - len(seen.fingerprints)
        self._by_step.update(enumerate(seen.fingerprints, first))
        self._by_step[began.step] = seen.first_fingerprint
        while len(self._by_step) > _MAX_STEPS:
            self._by_step.popitem(last=False)
        return msg.StepProgress(generation=seen.generation, step=step, stall_seconds=0.0)

    def save(self) -> None:
        """Write the fingerprints for the job's next run."""
        if self._latest:
            with contextlib.suppress(OSError):
                replace_file(self._path, Fingerprints(by_step=self._by_step).model_dump_json())
