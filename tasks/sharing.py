"""The tasks of a shared cluster's governor."""

from collections.abc import Callable

from regrow.core.scheduler.snapshot import SchedulingPlan
from regrow.infra.cluster.governor import Governor, describe
from regrow.tasks.stage import stage, title


@stage
def share(governor: Governor, plan: SchedulingPlan) -> None:
    """Move nodes between jobs, as one scheduling cycle has decided."""
    title("; ".join(describe(move).partition(":")[0] for move in plan.moves))
    governor.carry_out(plan)


@stage
def suspend(governor: Governor, forced: Callable[[], bool]) -> None:
    """Have every job save and stop, as the cluster is stopping."""
    title("every job")
    governor.suspend_all(forced)
