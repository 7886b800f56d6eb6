"""Parses what Slurm reports of a job, and decides what follows for a node or a run."""

import math
import re
from typing import NamedTuple

from regrow.core.common.adapters import RUN_STEPS
from regrow.core.common.units import format_seconds, whole_number
from regrow.core.config.providers.slurm import SlurmSpec
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import CapacityEnd, NodeFinding
from regrow.core.job import grace_periods
from regrow.core.job.state import JobState

SEPARATOR = "\x1f"  # the user's other jobs may have any printable name
_NOTHING = ("", "(null)", "N/A", "None", "NONE", "Unknown")
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_PLACED = ("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
# However long the grace, most of a short time limit is left for training.
MAX_LEAD_FRACTION = 0.25
_WARNING_SIGNALS = ("received SIGUSR1", "received SIGUSR2")


class SlurmJob(NamedTuple):
    """One row of `squeue`, in the order of `FIELDS`. What Slurm leaves out is empty."""

    id: str
    state: str = ""
    reason: str = ""
    hosts: str = ""
    start: str = ""
    end: str = ""
    preempted: str = ""
    name: str = ""
    comment: str = ""
    batch: str = ""
    requeue: str = ""
    nodes: str = ""
    cpus: str = ""
    limit: str = ""
    partition: str = ""
    account: str = ""
    qos: str = ""
    reservation: str = ""
    constraint: str = ""
    gres: str = ""
    gres_in_all: str = ""

    @property
    def waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def placed(self) -> bool:
        """Whether the job has its machines."""
        return self.state in _PLACED

    @property
    def active(self) -> bool:
        return self.waiting or self.placed

    @property
    def ends(self) -> float:
        """The time at which the job reaches its time limit."""
        return float(self.end) if self.end.isdecimal() and self.limit != "UNLIMITED" else math.inf

    @property
    def span(self) -> float:
        """The seconds from the job's start to its time limit."""
        return self.ends - float(self.start) if self.start.isdecimal() else math.inf


FIELDS = (
    *("JobID", "State", "Reason", "NodeList", "StartTime", "EndTime", "PreemptTime", "Name"),
    *("Comment", "BatchFlag", "Requeue", "NumNodes", "NumCPUs", "TimeLimit", "Partition"),
    *("Account", "QOS", "Reservation", "Feature", "tres-per-node", "tres-per-job"),
)


def parse_jobs(listing: str) -> dict[str, SlurmJob]:
    """Parse the output of `squeue` into jobs by id."""
    rows = [line.split(SEPARATOR)[:-1] for line in listing.split("\n")]
    jobs = [
        SlurmJob(*("" if value.strip() in _NOTHING else value.strip() for value in row))
        for row in rows
        if len(row) == len(FIELDS)
    ]
    return {job.id: job for job in jobs}


def comment(run: int, node: str) -> str:
    """Build the label by which a node's Slurm job or step is found again."""
    return f"run={run},node={node}"


def node_in(label: str) -> str:
    """Return the node that a job's comment or a step's name labels, or an empty string."""
    return match[1] if (match := re.search(r"run=\d+,node=([\w-]+)$", label)) else ""


def why_waiting(job: SlurmJob) -> str:
    """Say why a pending job has not started."""
    return f"Slurm job {job.id} is {job.state.lower()}" + (f" ({job.reason})" if job.reason else "")


def why_over(job: SlurmJob) -> str:
    """Say how a node has lost its Slurm job. The text follows the node's name."""
    return f"has lost Slurm job {job.id}, which is {job.state or 'no longer listed'}"


def finding(node: str, job: SlurmJob, spec: JobSpec, now: float) -> NodeFinding | None:
    """Judge a node that has a Slurm job to itself, in time to replace it before the time limit."""
    if job.state == "COMPLETING":  # its agent has had SIGTERM, and may be saving
        return NodeFinding(node, "release", f"is losing Slurm job {job.id}", now, signalled=True)
    if not job.placed:
        return NodeFinding(node, "gone", why_over(job))
    if job.preempted:
        return NodeFinding(
            node, "release", f"is preempted in Slurm job {job.id}", now, signalled=True
        )
    wanted = grace_periods.lead_seconds(
        grace_periods.grace_seconds(JobState(adapter=RUN_STEPS), spec)
    )
    lead = min(wanted, MAX_LEAD_FRACTION * job.span)
    if now < job.ends - 2 * lead:
        return None
    deadline = job.ends if now >= job.ends - lead else None
    return NodeFinding(node, "release", f"is near the time limit of Slurm job {job.id}", deadline)


def capacity_end(job: SlurmJob) -> CapacityEnd | None:
    """Return when the Slurm job in which the controller was started must end."""
    must_end = _must_end(job)
    if job.preempted or job.state == "PREEMPTED":
        return CapacityEnd(0.0, f"{must_end} when it is preempted")
    if not job.placed:
        return CapacityEnd(0.0, f"the job must stop when Slurm job {job.id} ends")
    if job.ends == math.inf:
        return None
    detail = f"{must_end} at its time limit of {format_seconds(job.span)}"
    return CapacityEnd(job.ends, detail, MAX_LEAD_FRACTION * job.span)


def _must_end(job: SlurmJob) -> str:
    return f"Slurm job {job.id} must end"


def should_resubmit(state: JobState, job: SlurmJob, now: float) -> bool:
    """Whether Slurm, and not a person, has stopped the run that was started in this job."""
    if not (state.stop and state.ended and state.ended.outcome == "stopped") or state.stop.force:
        return False
    if job.state == "CANCELLED" or job.waiting:  # Slurm may have requeued it already
        return False
    reason = state.stop.reason
    if reason.startswith(_must_end(job)) or reason in _WARNING_SIGNALS:
        return True
    near_limit = job.placed and job.ends - now < MAX_LEAD_FRACTION * min(job.span, 3600.0)
    timed_out = job.state == "TIMEOUT" or job.reason == "TimeLimit"
    taken = bool(job.preempted) or job.state == "PREEMPTED" or timed_out or near_limit
    return taken and (reason == "received SIGTERM" or reason.startswith("the job must stop when"))


def is_node_allocation(job: SlurmJob, spec: JobSpec, section: SlurmSpec) -> bool:
    """Whether the nodes are to run in the allocation in which the controller was started.

    One machine is taken to be the controller's alone, unless the job could want no more.
    """
    if section.use_allocation is not None:
        return section.use_allocation
    submits = (
        section.partition
        or section.account
        or section.gres
        or section.time_limit
        or section.sbatch_flags
    )
    most = spec.elastic.allowed[-1] if spec.elastic else spec.nodes
    return job.nodes != "1" or not (submits or most + spec.spares > 1)


def parse_gres(details: str) -> dict[str, str]:
    """Parse `scontrol --details show job` into a `--gres` value for each list of machines."""
    lines = re.findall(r"^[ \t]*Nodes=(\S+) CPU_IDs=.* GRES=(\S+)", details, re.MULTILINE)
    counted = {hosts: re.sub(r"\(CNT:(\w+)\)", r":\1", gres) for hosts, gres in lines}
    shares = {hosts: re.sub(r"\([^)]*\)", "", gres) for hosts, gres in counted.items()}
    return {hosts: gres for hosts, gres in shares.items() if gres}


def flags_like(job: SlurmJob, nodes: int) -> list[str]:
    """Build the sbatch flags for so many nodes of the kind that this job has."""
    keys = ("partition", "account", "qos", "reservation", "constraint")
    flags = {key: getattr(job, key) for key in keys}
    flags["time"] = job.limit
    flags["gres"] = re.sub(r"gres[:/]", "", job.gres).replace("=", ":")
    if match := re.fullmatch(r"gres[:/]gpu[:=](.*?)(\d{1,9})", job.gres_in_all):
        each = math.ceil(int(match[2]) / (whole_number(job.nodes) or nodes))
        flags["gpus-per-node"] = "" if job.gres else f"{match[1].replace('=', ':')}{each}"
    return [f"--nodes={nodes}", *(f"--{key}={value}" for key, value in flags.items() if value)]
