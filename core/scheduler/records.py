"""The records that a shared cluster keeps on disk, so that its governor may die at any moment."""

from typing import Literal

from pydantic import Field

from regrow.core.common.model import Model
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.scheduler.cluster_spec import ClaimSpec, ClusterSpec
from regrow.core.scheduler.snapshot import TeamUse


class ClusterRecord(Model):
    """The cluster file, as the last governor read it."""

    format: int = 1
    cluster: ClusterSpec
    folder: str


class Submission(Model):
    """A job in the cluster's queue, with the options of `regrow submit`."""

    format: int = 1
    time: float
    spec: JobSpec
    priority: int
    resume: bool = False
    fresh: bool = False
    start_from: str | None = None
    env_secrets: dict[str, str] = Field(default={}, repr=False)  # kept only while it is queued
    log_level: str | None = None  # the submitter's `REGROW_LOG_LEVEL`

    def has_begun(self, state: JobState) -> bool:
        """Return whether the journal's latest run belongs to this submission."""
        return state.started is not None and state.started.time >= self.time

    def is_over(self, state: JobState) -> bool:
        """Return whether this submission's run has ended, other than by a suspension."""
        if not (state.ended and self.has_begun(state)):
            return False
        suspended = state.stop is not None and state.stop.reason.startswith(ev.SUSPENDED)
        return not (suspended and state.ended.outcome == "stopped")


class DropRecord(Model):
    """Why a job left the queue, where no journal records that."""

    format: int = 1
    time: float
    outcome: ev.Outcome
    reason: str


class ClaimRequest(Model):
    """A claim that was made with `regrow claim`."""

    format: int = 1
    time: float
    claim: ClaimSpec


class QueueRow(Model):
    """A job or a claim, as `regrow queue` shows it."""

    name: str
    kind: Literal["job", "claim"]
    team: str | None
    priority: int
    state: Literal["queued", "running", "suspending"]
    nodes: list[str] = []
    machines: list[str] = []
    lacks: int = 0
    reason: str | None = None


class ClusterStatus(Model):
    """What `regrow queue` shows, as stored in `picture.json`."""

    format: int = 1
    cluster: str
    nodes: int
    spares: int
    ready: int = 0  # checked, whether in use or not
    idle: int = 0
    teams: list[TeamUse] = Field(default_factory=list)
    jobs: list[QueueRow] = []
    claims: list[QueueRow] = []
