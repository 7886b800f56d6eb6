"""`regrow metrics`: sends experiment trackers what they missed while the job ran."""

import sys
import threading

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.infra.metrics import feed, sinks
from regrow.infra.state import curve
from regrow.infra.state.home import JobFolder


def resend_metrics(name: str) -> int:
    """Send the rest of an ended job's curve, and return the exit code."""
    folder = JobFolder.existing(name)
    if folder.running:
        raise BadInput(f"The job {name} is running, and sends its metrics itself.")
    spec = JobSpec.model_validate_json(folder.spec.read_bytes())
    if not (trackers := spec.metrics.trackers):
        raise BadInput(
            f"The job {name} last ran with neither metrics.tensorboard nor metrics.mlflow. Add "
            "one to its job file, and run it again."
        )
    curve.check_format(folder.curve)
    for tracker in trackers:
        feed.read_bookmark(folder, tracker)  # one from a later release is bad input, not an outage
    (stopping := threading.Event()).set()
    if not sinks.feed(folder, trackers, stopping, lambda line: print(line, file=sys.stderr)):
        return 1
    print(f"All of {name} is in {' and '.join(trackers)}.")
    return 0
