"""Whether a deployment's run goes on after its controller has died.

An *errand* is what somebody has asked of a deployment. It lasts through the flow runs that restart
it, until one of them reports an end.
"""

from pydantic import Field

from regrow.core import events as ev
from regrow.core import recovery
from regrow.core.model import Model
from regrow.core.state import JobState

CRASHES = 3
# For a controller that has no steps to show, as a governor's has not.
STEADY_SECONDS = 600.0


class Errand(Model):
    format: int = 1
    id: str  # of the flow run that was asked for
    runs: tuple[str, ...] = ()  # the last one is in charge
    taken_up: bool = False  # by a process, whose death has not been counted
    jobs: tuple[str, ...] = ()  # that it has begun
    crashes: int = 0  # with no new step in between
    step: int = 0
    # The stored job has only their names, and its file may be broken by the time of a restart.
    env_secrets: dict[str, str] = Field(default={}, repr=False)

    def given_to(self, run: str, *, taken_up: bool) -> "Errand":
        runs = (*(one for one in self.runs if one != run), run)
        return self.model_copy(update={"runs": runs, "taken_up": taken_up})

    def after_crash(self, step: int) -> "Errand":
        crashes = 1 if step > self.step else self.crashes + 1
        return self.model_copy(update={"crashes": crashes, "step": max(step, self.step)})

    def has_lost(self, job: JobState) -> bool:
        """Somebody else has run the job since."""
        return job.url is not None and not job.url.endswith(self.runs)


def job_ending(job: JobState, *, has_nodes: bool, stop: str | None) -> ev.JobEnded | None:
    """The end that a job with no controller has come to. `stop` was asked for in the meantime."""
    if job.ended:
        return job.ended
    if job.closing and (stop or not has_nodes):
        return recovery.ending(job)
    return ev.JobEnded(outcome="stopped", reason=stop) if stop else None


def giving_up(errand: Errand) -> ev.JobEnded | None:
    if errand.crashes < CRASHES:
        return None
    reason = f"its controller has died {errand.crashes} times with no new step in between"
    return ev.JobEnded(outcome="failed", reason=f"{reason}; see the Prefect worker's output")
