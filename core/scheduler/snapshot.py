"""The scheduler's input and output. Times are seconds on any one clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from regrow.core.scheduler.cluster_spec import ClusterSpec


@dataclass(frozen=True, slots=True)
class Tenant:
    """A job or claim that holds or wants nodes. Once it ends, its nodes are `returning`."""

    name: str
    team: str | None
    priority: int
    submitted: float
    sizes: Sequence[int]  # rising, up to the most that it now wants
    grace: float
    nodes: tuple[str, ...] = ()  # in the order in which they were granted
    leaving: frozenset[str] = frozenset()  # those of `nodes` that it was told to give back
    suspending: bool = False  # until it has stopped and holds no node; then it waits again
    running: bool = False  # matters only when faults have taken all of its nodes
    claim: bool = False


@dataclass(frozen=True, slots=True)
class QueueHead:
    """The first waiting job of one priority, and the jobs that have started ahead of it."""

    tenant: str
    overtaken_by: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class SchedulerMemory:
    """What one cycle passes to the next. Losing it can only change the queue's order."""

    promised: Mapping[str, float] = field(default_factory=dict)  # tenant: when its nodes are due
    heads: tuple[QueueHead, ...] = ()
    unserved_since: Mapping[str, float] = field(default_factory=dict)  # by team; "" for none


@dataclass(frozen=True, slots=True)
class ClusterSnapshot:
    """The state of a shared cluster at the start of a scheduling cycle."""

    cluster: ClusterSpec
    now: float
    idle: Sequence[str]  # checked and ready, spares included; the first are granted first
    tenants: Sequence[Tenant]
    returning: Sequence[str] = ()  # held by nobody, and idle once they have been cleaned
    usage: Mapping[str, float] = field(default_factory=dict)  # from `fair_share.advance`
    memory: SchedulerMemory = SchedulerMemory()  # the last plan's


@dataclass(frozen=True, slots=True)
class Grant:
    """Gives idle nodes to a tenant."""

    tenant: str
    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True, slots=True)
class Revocation:
    """Takes some nodes from an elastic job by a deadline."""

    tenant: str
    nodes: tuple[str, ...]
    deadline: float
    reason: str


@dataclass(frozen=True, slots=True)
class Suspension:
    """Makes a job save and give up all its nodes by a deadline. It stays queued."""

    tenant: str
    deadline: float
    reason: str


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A tenant that `lacks` nodes for its minimum, or else for its next size."""

    tenant: str
    lacks: int
    reason: str


@dataclass(frozen=True, slots=True)
class TeamUse:
    """The nodes that a team holds after a plan's grants, including those it must give back."""

    team: str | None
    quota: int
    used: int
    borrowed: int
    lent: int


@dataclass(frozen=True, slots=True)
class SchedulingPlan:
    """The result of a scheduling cycle: its moves, and why the other tenants wait."""

    grants: tuple[Grant, ...] = ()
    revocations: tuple[Revocation, ...] = ()
    suspensions: tuple[Suspension, ...] = ()
    waits: tuple[Shortfall, ...] = ()
    teams: tuple[TeamUse, ...] = ()
    memory: SchedulerMemory = SchedulerMemory()

    @property
    def moves(self) -> tuple[Grant | Revocation | Suspension, ...]:
        return (*self.suspensions, *self.revocations, *self.grants)


def apply_plan(snapshot: ClusterSnapshot, plan: SchedulingPlan) -> ClusterSnapshot:
    """Return the snapshot just after the plan is carried out, before any node has come back."""
    tenants = {tenant.name: tenant for tenant in snapshot.tenants}
    for move in plan.moves:
        was = tenants[move.tenant]
        if isinstance(move, Grant):
            tenants[was.name] = replace(was, nodes=was.nodes + move.nodes, running=True)
        elif isinstance(move, Revocation):
            tenants[was.name] = replace(was, leaving=was.leaving.union(move.nodes))
        else:
            everything = frozenset(was.nodes)
            tenants[was.name] = replace(was, leaving=everything, suspending=True, running=False)
    granted = {node for grant in plan.grants for node in grant.nodes}
    idle = [node for node in snapshot.idle if node not in granted]
    return replace(snapshot, idle=idle, tenants=list(tenants.values()), memory=plan.memory)
