"""The final save, after which the state is lost: it is retried, then tried in other locations."""

import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from regrow.core.checkpoint import layout
from regrow.core.job import events as ev
from regrow.core.protocol.messages import GenerationPlan
from regrow.training.checkpoint.disk.checkpoint_folder import CheckpointFolder, Saveable
from regrow.training.checkpoint.disk.sharded_snapshot import IncompleteSnapshot, NonFiniteState

_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 5.0
_POLL_SECONDS = 0.05
# The state itself is bad or gone, or is no longer this writer's to save.
_PERMANENT_ERRORS = (NonFiniteState, IncompleteSnapshot, ConnectionError, layout.Fenced)


def save_with_fallback(
    attempt: Callable[[], ev.CheckpointSaved],
    contents: Saveable,
    plan: GenerationPlan,
    seconds: float,
    report: Callable[[ev.AgentReport], None],
    is_abandoned: Callable[[], bool] = lambda: False,
) -> ev.CheckpointSaved | ev.CheckpointFailed:
    """Calls `attempt` until it works, then falls back. It returns within about `seconds`."""
    deadlines, began = layout.RetryDeadlines.within(seconds), time.monotonic()
    pause, reported = _FIRST_PAUSE_SECONDS, False
    while True:
        try:
            return attempt()
        except Exception as error:  # noqa: BLE001 - whatever it is, the state must not be lost
            problem = f"{type(error).__name__}: {error}"
            failed = ev.CheckpointFailed(step=contents.step, error=problem)
            if isinstance(error, _PERMANENT_ERRORS):
                return failed
        waited = time.monotonic() - began
        kept_in = _save_elsewhere(contents, plan) if waited >= deadlines.own_location else None
        if kept_in or waited >= deadlines.any_location:
            return failed.model_copy(update={"stage": "given_up", "kept_in": kept_in})
        if not reported:
            report(failed.model_copy(update={"stage": "retrying"}))
        reported, until = True, time.monotonic() + pause
        while time.monotonic() < until:
            if is_abandoned():
                return failed
            time.sleep(_POLL_SECONDS)
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)


def _save_elsewhere(contents: Saveable, plan: GenerationPlan) -> str | None:
    fence = layout.Fence(epoch=plan.run_epoch, generation=plan.generation)
    for root, known_as, host in _fallback_locations(plan):
        policy = plan.checkpoint.spec.model_copy(update={"path": str(root), "keep": 1})
        with suppress(Exception):
            saved = CheckpointFolder(policy, plan.job, plan.run_id).save(contents, lambda: fence)
            return f"{known_as / saved.name}{host}"
        with suppress(OSError):
            (root / layout.FENCE).unlink(missing_ok=True)
            root.rmdir()
    return None


def _fallback_locations(plan: GenerationPlan) -> Iterator[tuple[Path, Path, str]]:
    """Yields each fallback that outlives the job: its path, its path for the user, its host."""
    output = Path(plan.output_dir)
    yield output / layout.RESCUED, Path(plan.fetched_to or output, layout.RESCUED), ""
    if plan.checkpoint.disks_persist:
        try:
            root = Path(tempfile.mkdtemp(prefix=f"regrow-{plan.job}-"))
        except OSError:
            return
        yield root, root, "" if plan.checks.shared_machine else f" on {socket.gethostname()}"
