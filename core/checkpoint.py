"""The layout of a checkpoint folder, and the rules for when to save and what to keep."""

import re
from collections.abc import Mapping

from regrow.core.model import Model, read_versioned
from regrow.core.spec import CheckpointSpec

CHECKPOINT_FORMAT = 1
MARKER = "regrow.json"
HEAD = "state.json"
COMMIT = "commit.json"
OWNER = "job.json"
FENCE = ".fence"
SET_ASIDE = "set-aside"
AUTO_SECONDS = 300.0


class Marker(Model):
    """Written last. A folder without one is not a checkpoint."""

    format: int = CHECKPOINT_FORMAT
    job: str
    step: int
    time: float
    epoch: int
    generation: int
    sha256: dict[str, str]


class Commit(Model):
    """In S3, where nothing can be renamed, this says which upload is the step's checkpoint."""

    format: int = CHECKPOINT_FORMAT
    upload: str
    head_sha256: str


class Owner(Model):
    """What a job needs to know of its earlier runs when its home is gone."""

    format: int = CHECKPOINT_FORMAT
    job: str
    run_id: str
    command: list[str]


def read_marker(text: bytes, source: str) -> Marker:
    return read_versioned(Marker, text, source, "checkpoint")


class Fence(Model):
    """The newest writer that the folder has seen. An older one may not commit."""

    epoch: int = 0
    generation: int = 0

    def is_after(self, other: "Fence") -> bool:
        return (self.epoch, self.generation) > (other.epoch, other.generation)


class Fenced(Exception):
    def __init__(self, seen: Fence) -> None:
        super().__init__(f"generation {seen.generation} of epoch {seen.epoch} writes here now")


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d{8,})", name)
    return int(match[1]) if match else None


def is_milestone(policy: CheckpointSpec, step: int) -> bool:
    steps = policy.keep_every and policy.keep_every.steps
    return bool(steps and step and step % steps == 0)


def is_due(policy: CheckpointSpec, step: int, seconds_since_last: float) -> bool:
    if is_milestone(policy, step):
        return True
    if policy.every and policy.every.steps:
        return step % policy.every.steps == 0
    return seconds_since_last >= ((policy.every and policy.every.seconds) or AUTO_SECONDS)


def expired(policy: CheckpointSpec, times: Mapping[int, float]) -> list[int]:
    """The steps to delete, given when each checkpoint was written."""
    steps = sorted(times)
    kept = {*steps[-policy.keep :], *(step for step in steps if is_milestone(policy, step))}
    if policy.keep_every and (seconds := policy.keep_every.seconds):
        last_kept = float("-inf")
        for step in steps:
            if times[step] - last_kept >= seconds:
                kept.add(step)
                last_kept = times[step]
    return [step for step in steps if step not in kept]
