"""Builds what `regrow status` shows, from a job's files alone."""

from regrow.core.common.model import Model
from regrow.core.job.fold import fold
from regrow.core.job.narrate import narrate
from regrow.core.job.state import JobState
from regrow.core.job.status import Role, State, role_of, state_of
from regrow.infra.state import cluster_status, journal, live_progress
from regrow.infra.state.cluster_store import ClusterStore, is_pool
from regrow.infra.state.home import JobFolder


class NodeSummary(Model):
    """One node's row in `regrow status`."""

    id: str
    role: Role
    pid: int | None
    worker_pids: list[int]
    ranks: list[int]
    machine: str | None


class JobStatus(live_progress.ProgressFigures):
    """A job's state, progress and nodes, as `regrow status` shows them."""

    name: str
    state: State
    reason: str | None
    world_size: int
    generation: int
    nodes: list[NodeSummary]
    incidents: int
    resizes: int
    wanted_nodes: int | None
    checkpoint: str | None
    output_dir: str
    log: str
    url: str | None


def read_status(folder: JobFolder) -> JobStatus:
    """Read a job's status from its folder."""
    # The lock is tested before and after the reading, as the job may start or end meanwhile.
    controlled = folder.running
    job = fold(journal.JournalReader(folder.journal).read())
    status = status_of(folder, job, controlled=(controlled := controlled or folder.running))
    if is_pool(folder) and controlled and not job.ended:
        return _pool_status(status, job)
    if (job.ended or not controlled) and (known := cluster_status.between_runs(folder.name, job)):
        return status.model_copy(update={"state": known[0], "reason": known[1]})
    return status


def _pool_status(status: JobStatus, pool: JobState) -> JobStatus:
    """Adapt the status to a shared cluster, whose active nodes are those that are allocated."""
    allocations = ClusterStore().allocations.read()
    roles = dict.fromkeys((node.id for node in pool.nodes_with("admitted")), "spare")
    roles |= dict.fromkeys(roles.keys() & (allocations.in_use if allocations else set()), "active")
    nodes = [one.model_copy(update={"role": roles.get(one.id, one.role)}) for one in status.nodes]
    reason = status.reason or "it keeps a shared cluster's nodes. See `regrow queue`"
    return status.model_copy(update={"state": "waiting", "reason": reason, "nodes": nodes})


def status_of(
    folder: JobFolder, job: JobState, *, controlled: bool, most_nodes: int = 0
) -> JobStatus:
    """Return the status for a job's state.

    `most_nodes` lists only so many of the nodes still in use.
    """
    latest = live_progress.read(folder)
    is_live = latest.loss is not None or latest.total is not None or job.progress.sees_steps
    step = latest.step if is_live else job.progress.step
    step = job.progress.step if job.ended else step
    nodes: list[NodeSummary] = []
    for node in job.nodes.values():
        role = role_of(job, node)
        if most_nodes and role == "out":
            continue
        if most_nodes and len(nodes) == most_nodes:
            break
        ranks = list(job.ranks_of(node.id)) if role == "active" else []
        pids = [] if role == "out" else list(node.worker_pids)
        nodes.append(
            NodeSummary(
                id=node.id,
                role=role,
                pid=node.pid,
                worker_pids=pids,
                ranks=ranks,
                machine=node.machine,
            )
        )
    return JobStatus(
        **latest.model_dump(exclude={"step", "tally"}),
        step=max(step, job.progress.step) if job.phase == "training" else step,
        name=folder.name,
        state=state_of(job, controlled=controlled),
        reason=_reason(job, controlled=controlled),
        world_size=job.world_size,
        generation=job.generation.number,
        nodes=nodes,
        incidents=job.incidents.count,
        resizes=job.elasticity.resize_count,
        wanted_nodes=job.elasticity.requested_size,
        checkpoint=job.progress.checkpoint.path if job.progress.checkpoint else None,
        output_dir=str(folder.output),
        log=str(folder.log),
        url=job.url,
    )


def _reason(job: JobState, *, controlled: bool) -> str | None:
    if job.ended:
        return job.ended.reason
    if not controlled:
        return "its controller is gone, and its nodes may still train. Run it again to take over."
    if awaited := job.awaited_save:
        return narrate(awaited)
    if job.stop:
        return f"stopping: {job.stop.reason}"
    resizing = job.elasticity.resize and f"resizing: {job.elasticity.resize.plan.reason}"
    if job.elasticity.resize and job.elasticity.resize.plan.pause:
        resizing = f"pausing: {job.pause.reason}" if job.pause else "going on after a pause"
    return job.waiting or resizing or job.delay
