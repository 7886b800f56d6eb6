"""Pausing a job: the ranks leave the loop as for a resize, save, and wait until it is resumed."""

from regrow.core.job import events as ev
from regrow.core.job.state import JobState

REFUSED = (
    "the pause is refused, as it would lose the steps since the script's last checkpoint: the "
    "script has not called regrow.elastic_event_detected(), so it cannot be told to save"
)


def plan(state: JobState) -> ev.ResizePlanned | None:
    """Plan the pause of a running generation.

    A recovery is finished first, unless it redoes steps.
    """
    if not state.pause or state.closing or state.pausing or state.is_finishing:
        return None
    restored = state.generation.restored
    if state.phase != "training" and not (restored and restored.rung == "storage"):
        return None
    return ev.ResizePlanned(nodes=len(state.members), pause=True, reason=state.pause.reason)


def why_waiting(state: JobState) -> str | None:
    """Explain why a paused job starts no generation, and what it has saved."""
    if not (state.pause and state.elasticity.resize):
        return None
    newest, failed = state.progress.checkpoint, state.progress.unsaved
    saved = f"; the newest checkpoint is at step {newest.step}" if newest else ""
    if failed:
        saved = f"; step {failed.step} could not be saved ({failed.error.rstrip('.')}){saved}"
    return f"{state.pause.reason}{saved}"
