"""Decides whether a deployment's job is restarted after its controller has died."""

from pydantic import Field

from regrow.core.common.model import Model
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.recovery import decisions

MAX_CRASHES = 3
# A controller that makes no steps, such as a governor's, counts as healthy after this long.
STEADY_SECONDS = 600.0


class RunRequest(Model):
    """A request to run a deployment.

    It lasts through the flow runs that restart it, until one of them reports an end.
    """

    format: int = 1
    id: str  # of the first flow run
    runs: tuple[str, ...] = ()  # the last one is the current
    taken_up: bool = False  # a process has started on it, and its death is not yet counted
    jobs: tuple[str, ...] = ()  # that it has begun
    crashes: int = 0  # with no new step in between
    step: int = 0
    # The stored job has only their names, and its file may be broken by the time of a restart.
    env_secrets: dict[str, str] = Field(default={}, repr=False)

    def assigned_to(self, run: str, *, taken_up: bool) -> "RunRequest":
        """Return a copy whose current flow run is `run`."""
        runs = (*(one for one in self.runs if one != run), run)
        return self.model_copy(update={"runs": runs, "taken_up": taken_up})

    def after_crash(self, step: int) -> "RunRequest":
        """Return a copy that counts one more crash, or the first after a new step."""
        crashes = 1 if step > self.step else self.crashes + 1
        return self.model_copy(update={"crashes": crashes, "step": max(step, self.step)})

    def is_superseded(self, job: JobState) -> bool:
        """Whether another request has run the job since."""
        return job.url is not None and not job.url.endswith(self.runs)


def job_ending(job: JobState, *, has_nodes: bool, stop: str | None) -> ev.JobEnded | None:
    """Return the end of a job that has no controller, if it should not be restarted.

    `stop` is the reason of a stop that was requested in the meantime.
    """
    if job.ended:
        return job.ended
    if job.closing and (stop or not has_nodes):
        return decisions.final_event(job)
    return ev.JobEnded(outcome="stopped", reason=stop) if stop else None


def giving_up(request: RunRequest) -> ev.JobEnded | None:
    """Return the failure of a job whose controller keeps crashing."""
    if request.crashes < MAX_CRASHES:
        return None
    reason = f"its controller has died {request.crashes} times with no new step in between"
    return ev.JobEnded(outcome="failed", reason=f"{reason}; see the Prefect worker's output")
