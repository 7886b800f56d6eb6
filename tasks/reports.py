"""Holds Prefect's reporting back while a fault is being healed or the job is resized.

Sending task states, and a local server's work on them, take a fifth of a recovery's time on a
small machine. Each state already carries its own time, so the timeline stays true.
"""

import contextlib
import time

from regrow.infra.controller import Controller

# A long wait, such as for a new node, should show in the UI while it lasts.
_LONGEST_HOLD_SECONDS = 1.5
# Rank 0 reports the new step while the other ranks are still finishing it.
_AFTER_STEP_SECONDS = 0.1


def hold_reports(job: Controller) -> None:
    """Returns at once. It occupies the thread in which Prefect sends events and logs."""
    deadline = time.monotonic() + _LONGEST_HOLD_SECONDS

    def hold() -> None:
        job.wait_for(
            lambda state: not (state.incidents.current or state.elasticity.resize) or state.closing,
            deadline - time.monotonic(),
        )
        time.sleep(_AFTER_STEP_SECONDS)

    # Prefect has no public way to do this. If its private one changes, only the speed is lost.
    with contextlib.suppress(ImportError, AttributeError):
        from prefect._internal.concurrency.threads import get_global_loop

        if loop := get_global_loop().loop:
            loop.call_soon_threadsafe(hold)
