"""The layout of a checkpoint folder, and the rules for when to save and what to keep."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from regrow.core.common.fields import is_s3
from regrow.core.common.model import Model, read_versioned
from regrow.core.config.spec import CheckpointSpec

CHECKPOINT_FORMAT = 1
MARKER = "regrow.json"
STATE_FILE = "state.json"
COMMIT = "commit.json"
OWNER = "job.json"
FOLDER_OWNER = ".job.json"  # hidden, as the user's own folder may have a job.json
LEASE = ".claim.json"
FENCE = ".fence"
ARCHIVE = "set-aside"
RESCUED = "rescued-checkpoints"  # in the output folder, if `checkpoints.path` fails
# The automatic interval, until a save has been timed.
AUTO_SECONDS = 300.0
_AUTO_RANGE_SECONDS = (30.0, 3600.0)
# AWS's figure for GPU nodes, 0.05% an hour, stands until a job has shown a higher one.
_FAILURES_PER_NODE_SECOND = 0.0005 / 3600
# So that one early fault does not pass for a rate.
_MIN_OBSERVED_SECONDS = 3600.0
ARCHIVES_KEPT = 3
# Only archives with this suffix are ever deleted. The first release promised to keep its own.
EXPIRES = ".expires"
_RUN_STAMP = r"\d{8}-\d{6}-[0-9a-f]{4}" + re.escape(EXPIRES)
# A rollback archives its checkpoints one after another, and they are kept or deleted together.
_SAME_ROLLBACK_SECONDS = 5.0


class CheckpointMarker(Model):
    """A checkpoint's identity and checksums.

    It is written last, so a folder without one is not a checkpoint.
    """

    format: int = CHECKPOINT_FORMAT
    job: str
    step: int
    time: float
    epoch: int
    generation: int
    sha256: dict[str, str]
    run_id: str = ""


class S3Commit(Model):
    """Names the upload that is a step's checkpoint in S3, where nothing can be renamed."""

    format: int = CHECKPOINT_FORMAT
    upload: str
    head_sha256: str


class CheckpointOwner(Model):
    """The run that owns a checkpoint location, so that a job can resume when its home is gone."""

    format: int = CHECKPOINT_FORMAT
    job: str
    run_id: str
    command: list[str]


class LocationLease(Model):
    """A controller's exclusive right to write to a checkpoint location, which it keeps renewing."""

    format: int = 1
    job: str
    token: str
    host: str
    machine: str
    lock: str  # the path of the job's lock on that machine
    epoch: int
    renewed: float
    released: bool = False
    code: str = ""  # a checksum of the run's code, for a home that has no record of the run
    finished: bool = False


def read_marker(text: bytes, source: str) -> CheckpointMarker:
    """Parses a checkpoint's marker, and refuses one from a later release."""
    return read_versioned(CheckpointMarker, text, source, "checkpoint")


class Fence(Model):
    """The newest writer that a checkpoint location has seen. An older one may not commit."""

    epoch: int = 0
    generation: int = 0

    def is_after(self, other: "Fence") -> bool:
        """Whether this writer is newer than `other`."""
        return (self.epoch, self.generation) > (other.epoch, other.generation)


class Fenced(Exception):
    """Raised when a newer run or generation has taken over a checkpoint location."""

    def __init__(self, seen: Fence) -> None:
        super().__init__(f"generation {seen.generation} of epoch {seen.epoch} writes here now")


class RetryDeadlines(NamedTuple):
    """For how many seconds a final save is retried before it falls back, and before it gives up."""

    own_location: float
    any_location: float

    @classmethod
    def within(cls, seconds: float) -> "RetryDeadlines":
        """Divides a time limit, and leaves the rest for the last attempt to be written."""
        return cls(0.2 * seconds, 0.8 * seconds)


def folder_name(step: int) -> str:
    """Returns the name of a step's checkpoint folder."""
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    """Returns the step in a checkpoint folder's name, or None for any other name."""
    match = re.fullmatch(r"step-(\d{8,})", name)
    return int(match[1]) if match else None


def is_milestone(policy: CheckpointSpec, step: int) -> bool:
    """Whether `checkpoints.keep_every` keeps this step's checkpoint for good."""
    steps = policy.keep_every and policy.keep_every.steps
    return bool(steps and step and step % steps == 0)


def failure_rate(nodes: int, incidents: int, observed_seconds: float) -> float:
    """Estimates the whole job's failures per second."""
    measured = incidents / max(observed_seconds, _MIN_OBSERVED_SECONDS)
    return max(measured, nodes * _FAILURES_PER_NODE_SECOND)


def young_daly(save_seconds: float, failures_per_second: float) -> float:
    """Returns the Young-Daly interval, at which saving and redoing steps cost least together."""
    least, most = _AUTO_RANGE_SECONDS
    return min(max(math.sqrt(2 * save_seconds / failures_per_second), least), most)


def is_due(
    policy: CheckpointSpec, step: int, seconds_since_last: float, auto: float = AUTO_SECONDS
) -> bool:
    """Whether a checkpoint should be saved after this step."""
    if is_milestone(policy, step):
        return True
    if policy.every and policy.every.steps:
        return step % policy.every.steps == 0
    return seconds_since_last >= ((policy.every and policy.every.seconds) or auto)


def is_due_since(policy: CheckpointSpec, last_step: int, step: int) -> bool:
    """Whether the step interval has passed since `last_step`.

    An unprotected script need not save at the very step that the interval names.
    """
    steps = policy.every and policy.every.steps
    return bool(steps and step // steps > last_step // steps)


class CheckpointCandidate(NamedTuple):
    """A checkpoint that one rank can read, and that a generation might restore from."""

    rank: int
    step: int
    location: str
    marker: CheckpointMarker | None  # None in S3, or if it is unreadable


def best_first(candidates: Sequence[CheckpointCandidate], run_id: str) -> list[CheckpointCandidate]:
    """Orders the checkpoints to try, the best first.

    `candidates` are by rank, and each rank's disk comes before S3. Nodes may share one folder or
    each have their own. Only rank 0's is pruned, so another node's may hold checkpoints of an
    earlier run, or of steps that a rollback has undone.
    """
    marked = [one.marker for one in candidates if one.marker and one.marker.run_id == run_id]
    last = max(marked, key=lambda one: (one.epoch, one.generation, one.step), default=None)
    found: dict[object, CheckpointCandidate] = {}
    for one in candidates:
        if one.rank == 0 or (last and one.marker in marked and one.step <= last.step):
            found.setdefault((one.step, one.marker.time) if one.marker else one.location, one)
    return sorted(found.values(), key=lambda one: (-one.step, is_s3(one.location)))


def expired(policy: CheckpointSpec, times: Mapping[int, float]) -> list[int]:
    """Returns the steps whose checkpoints may be deleted, given when each was written."""
    steps = sorted(times)
    kept = {*steps[-policy.keep :], *(step for step in steps if is_milestone(policy, step))}
    if policy.keep_every and (seconds := policy.keep_every.seconds):
        last_kept = float("-inf")
        for step in steps:
            if times[step] - last_kept >= seconds:
                kept.add(step)
                last_kept = times[step]
    return [step for step in steps if step not in kept]


def expired_archives(times: Mapping[str, float]) -> list[str]:
    """Returns the archived checkpoints to delete: all but those of the latest rollbacks."""
    rollbacks, later, found = 0, math.inf, []
    expiring = (name for name in times if name.endswith(EXPIRES))
    for name in sorted(expiring, key=times.__getitem__, reverse=True):
        rollbacks, later = rollbacks + (later - times[name] > _SAME_ROLLBACK_SECONDS), times[name]
        if rollbacks > ARCHIVES_KEPT:
            found.append(name)
    return found


def expired_runs(times: Mapping[str, float], prefix: str = "") -> list[str]:
    """Returns the runs archived by `--fresh` to delete. Other names are not Regrow's."""
    runs = [name for name in times if re.fullmatch(re.escape(prefix) + _RUN_STAMP, name)]
    return sorted(runs, key=times.__getitem__, reverse=True)[ARCHIVES_KEPT:]
