"""A pause: the ranks leave off as for a resize, save, and get no new generation until it ends."""

from regrow.core import events as ev
from regrow.core.state import JobState

REFUSED = (
    "the pause is refused, as it would lose the steps since the script's last checkpoint: the "
    "script has not called regrow.elastic_event_detected(), so it cannot be told to save"
)


def plan(state: JobState) -> ev.ResizePlanned | None:
    """For a generation that is running. A recovery is finished first, unless it redoes steps."""
    if not state.pause or state.closing or state.pausing or state.is_finishing:
        return None
    restored = state.generation.restored
    if state.phase != "training" and not (restored and restored.rung == "storage"):
        return None
    return ev.ResizePlanned(nodes=len(state.members), pause=True, reason=state.pause.reason)


def why_waiting(state: JobState) -> str | None:
    """Between two generations."""
    if not (state.pause and state.elasticity.resize):
        return None
    saved = (
        state.progress.checkpoint
        and f"; the newest checkpoint is at step {state.progress.checkpoint.step}"
    )
    failed, newest = (
        state.progress.failed_save,
        state.progress.checkpoint.step if state.progress.checkpoint else 0,
    )
    if failed and failed.step > newest:
        saved = f"; step {failed.step} could not be saved ({failed.error.rstrip('.')}){saved or ''}"
    return f"{state.pause.reason}{saved or ''}"
