"""A job's state, which `fold` computes from its journal and from which every decision is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from regrow.core.common.adapters import OWN_LOOP, AdapterTraits
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev

# placing -> ready -> resuming -> training -> ended
#    ^                    |          |
#    +------ detecting <--+----------+   after a fault
#    +--------------------+----------+   by plan, once the ranks have paused
Phase = Literal["placing", "ready", "resuming", "training", "detecting", "ended"]
NodeStatus = Literal["requested", "joined", "admitted", "lost", "retired", "released"]
FaultSign = ev.NodeLost | ev.WorkerFailed

if TYPE_CHECKING:  # mypy checks the names and types that are passed to this one
    from dataclasses import replace as replace
else:

    def replace(old, /, **changes):
        """As `dataclasses.replace`, but without calling `__init__`, which dominates a fold."""
        new, fields = object.__new__(type(old)), old.__dict__ | changes
        if len(fields) > len(old.__dict__):
            raise TypeError(f"{type(old).__name__} has no {changes.keys() - old.__dict__.keys()}")
        object.__setattr__(new, "__dict__", fields)
        return new


@dataclass(frozen=True)
class Node:
    """One node of a job, from its request to its release."""

    id: str
    status: NodeStatus
    since: float
    host: str = ""
    pid: int | None = None
    incarnation: str = ""
    worker_pids: tuple[int, ...] = ()
    checks: tuple[ev.NodeChecked, ...] = ()
    warmth: Literal["cold", "warming", "loaded"] = "cold"
    loss: ev.NodeLost | None = None
    machine: str | None = None
    delay: str | None = None  # why the provider has not started it yet
    warning: ev.NodeWarned | None = None
    rebooted: float | None = None
    history: ev.NodeRecalled | None = None  # of its machine, in earlier jobs
    admitted: ev.NodeChecked | None = None  # the last check that it passed since it booted
    released: float = 0.0
    kept: bool = False  # it is lost, but its machine is kept in case it only stalled
    stalls: tuple[float, ...] = ()  # the latest times at which it was kept

    @property
    def platform_check(self) -> ev.NodeChecked:
        """The check that gives its platform and GPUs: an earlier one, if the last could not."""
        last, before = self.checks[-1], self.admitted
        return before if before and (not last.platform or (before.gpus and not last.gpus)) else last


@dataclass(frozen=True)
class Incident:
    """The time from a fault to the next new step. Faults that come in between belong to it."""

    began: float
    step: int
    diagnosed: float | None = None
    placed: float | None = None
    healed: float | None = None
    restored: ev.StateRestored | None = None


@dataclass(frozen=True)
class Resize:
    """A resize under way, from its plan to the next new step. A fault turns it into an incident."""

    plan: ev.ResizePlanned
    paused: ev.RanksPaused | None = None


@dataclass(frozen=True)
class Generation:
    """The current generation: one assignment of nodes to ranks, and what has happened in it."""

    number: int = 0
    procs_per_node: int = 1
    began: float = 0.0
    started_nodes: frozenset[str] = frozenset()
    reports_steps: bool = False
    restored: ev.StateRestored | None = None
    read_back: bool = False  # an unprotected script has restored through Regrow
    read_step: int | None = None  # of that state
    steps_began: ev.StepsBegan | None = None
    returned: frozenset[int] = frozenset()
    dismissed: bool = False
    finished: frozenset[int] = frozenset()
    finished_unasked: bool = False  # a rank has finished that cannot have been told to exit
    signs: tuple[FaultSign, ...] = ()
    signals: tuple[ev.SignalSeen, ...] = ()
    ended: float | None = None
    diagnosis: ev.Diagnosed | None = None
    needs_tiebreaker: bool = False  # one more node, to settle which is cut off from the network
    links_probed: bool = False
    saved: bool = False  # a save of its last step was requested after it ended


@dataclass(frozen=True)
class MembershipState:
    """The job's nodes, and which of them have ranks."""

    nodes: Mapping[str, Node] = field(default_factory=dict)
    members: tuple[str, ...] = ()  # by node rank
    placement: ev.NodesPlaced | None = None
    nodes_requested: int = 0
    last_report: Mapping[str, int] = field(default_factory=dict)  # its number, for each node
    platform: str = ""
    gpus_per_node: int = 0
    join_failures: tuple[ev.NodeLost, ...] = ()  # since a node was last admitted
    load_seconds: float = 0.0  # for a worker to load the script
    can_warm: bool = True  # a spare can load the script before it has a rank


@dataclass(frozen=True)
class ProgressState:
    """How far training has come, and where its state can be restored from."""

    step: int = 0  # the highest completed step that the journal knows
    training_since: float | None = None  # when a generation last made its first new step
    sees_steps: bool = False  # the script keeps its own loop, and has made a step in this run
    own_steps: bool = False  # `step` is of such a script, so Regrow holds no state for it
    has_state: bool = False  # the workers of this run have had state to lose
    start_from: str | None = None
    checkpoint: ev.CheckpointSaved | None = None
    failed_save: ev.CheckpointFailed | None = None  # since that checkpoint
    holders: frozenset[str] = frozenset()  # the nodes whose workers last had the state
    donors: frozenset[str] = frozenset()  # lost their ranks since the last step, but have snapshots
    trusted_from: int = 0  # the snapshots of earlier generations may be of steps that were undone

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def unsaved(self) -> ev.CheckpointFailed | None:
        """The failed save that no checkpoint has made up for."""
        failed = self.failed_save
        return failed if failed and failed.step > self.saved_step else None


@dataclass(frozen=True)
class HealthState:
    """The evidence against nodes, and the suspicions that are not yet settled."""

    signals: tuple[ev.SignalSeen, ...] = ()  # the latest of this run
    evicted: tuple[ev.NodeLost, ...] = ()  # for a signal, since the last new step
    eviction_history: tuple[tuple[float, str], ...] = ()  # the time and cause of the latest
    hangs: tuple[ev.WorkerFailed, ...] = ()  # the latest of this run
    known_pauses: frozenset[str] = frozenset()  # points of the script with a longer hang timeout
    straggler: ev.Suspected | None = None
    slow_ranks: Mapping[int, float] = field(default_factory=dict)  # on any node, by this factor
    dispute: ev.Dispute | None = None
    skipped_steps: tuple[int, ...] = ()  # the latest in which the job itself made NaN or Inf
    tiebreaker_requested: bool = False  # a node was requested only to settle a suspicion
    deterministic: bool = True  # the ranks get the same numbers from the same work


@dataclass(frozen=True)
class ElasticityState:
    """The job's size in nodes, what limits it, and its resizes."""

    size: int = 0  # at which the job last made new steps
    size_since: float = 0.0
    requested_size: int | None = None  # by `regrow scale`
    urgent: bool = False  # that request was for more nodes, and the job has yet to get there
    hold_reason: str | None = None  # why the job does not grow
    resize: Resize | None = None  # under way
    resizes: tuple[ev.Resized, ...] = ()  # the latest of this run
    resize_count: int = 0
    batch: tuple[int, int] | None = None  # the script's own global_batch and micro_batch
    first_batch: tuple[int, int] = (0, 0)  # a size, and rank 0's samples in a step at that size
    pinned_size: int | None = None  # the only size that keeps the batch; 0 if the script keeps it
    previous_pinned_size: int = 0  # in the run that this one resumes, which had the same `nodes`
    declared: ev.SizePinned | None = None  # the sizes that a protected script can take
    previous_declared: ev.SizePinned | None = None  # in the run that this one resumes

    @property
    def known_limit(self) -> ev.SizePinned | None:
        """What a protected script has declared, in an earlier run if this one has no news yet."""
        return self.previous_declared if self.pinned_size is None else self.declared


@dataclass(frozen=True)
class IncidentState:
    """The recovery under way, and the counts that limit restarts."""

    current: Incident | None = None
    last_recovered: ev.Recovered | None = None
    count: int = 0
    count_before_run: int = 0
    restarts: int = 0  # since the last new step, against `max_restarts`
    quick_kills: int = 0  # in a row, each as the workers had only just started
    crash: ev.Diagnosed | None = None  # the job's own last crash, until a new step follows it


_Part = Generation | MembershipState | ProgressState | HealthState | ElasticityState | IncidentState
_FIELD_OF: dict[type[_Part], str] = {
    Generation: "generation",
    MembershipState: "membership",
    ProgressState: "progress",
    HealthState: "health",
    ElasticityState: "elasticity",
    IncidentState: "incidents",
}


@dataclass(frozen=True)
class JobState:
    """All that the journal says about a job at one moment."""

    started: ev.JobStarted | None = None
    began_fresh: bool = False  # this run or an earlier one, so no other run id's state is the job's
    term: int = 0  # how often this run has been taken over
    url: str | None = None
    abandoned_url: str | None = None  # the flow run of a controller that died
    phase: Phase = "placing"
    generation: Generation = Generation()
    first_generation: int = 1  # of this run

    adapter: AdapterTraits = OWN_LOOP  # until a worker attaches in another way
    layout: ParallelLayout = field(default_factory=ParallelLayout)

    membership: MembershipState = MembershipState()
    progress: ProgressState = ProgressState()
    health: HealthState = HealthState()
    elasticity: ElasticityState = ElasticityState()
    incidents: IncidentState = IncidentState()

    waiting: str | None = None  # why the job cannot go on
    pause: ev.PauseRequested | None = None
    stop: ev.StopRequested | None = None
    ended: ev.JobEnded | None = None

    def with_parts(self, *parts: _Part) -> Self:
        """Return a copy in which each given part replaces the one of its type."""
        changes: dict[str, Any] = {_FIELD_OF[type(part)]: part for part in parts}
        return replace(self, **changes)

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self.membership.nodes

    @property
    def members(self) -> tuple[str, ...]:
        return self.membership.members

    @property
    def run_epoch(self) -> int:
        return self.started.epoch if self.started else 0

    @property
    def world_size(self) -> int:
        return len(self.members) * self.generation.procs_per_node

    @property
    def running(self) -> bool:
        return self.phase in ("resuming", "training")

    @property
    def pausing(self) -> bool:
        """Whether the ranks have been asked to leave the loop, and have not yet done so."""
        return self.elasticity.resize is not None and self.elasticity.resize.paused is None

    @property
    def is_finishing(self) -> bool:
        """Whether the script is ending.

        An own loop also exits for a resize, which does not count.
        """
        if self.pausing and not self.adapter.keeps_state:
            return (
                self.generation.finished_unasked or len(self.generation.finished) == self.world_size
            )
        return bool(self.generation.returned or self.generation.finished)

    @property
    def is_resizing(self) -> bool:
        """Whether the size is changing, by plan or because a fault has left fewer nodes."""
        elasticity = self.elasticity
        return elasticity.resize is not None or elasticity.size not in (0, len(self.members))

    @property
    def fatal_diagnosis(self) -> ev.Diagnosed | None:
        """The diagnosis that fails the job, if there is one."""
        diagnosis = self.generation.diagnosis
        return diagnosis if diagnosis and diagnosis.action == "fail" else None

    @property
    def closing(self) -> bool:
        """Whether the job is ending, so that no further generation will start."""
        return bool(self.ended or self.stop or self.fatal_diagnosis)

    @property
    def awaited_save(self) -> ev.CheckpointFailed | None:
        """The failed final save that is still being retried."""
        lost = self.progress.unsaved
        return lost if lost and lost.stage == "retrying" and not self.ended else None

    @property
    def is_steady(self) -> bool:
        """Whether no recovery or resize is urgent. Redoing steps from a checkpoint is not."""
        if self.running and self.generation.signs:  # the next event opens the incident
            return False
        restored = self.generation.restored
        redoing = self.running and restored is not None and restored.rung == "storage"
        redoing |= self.running and self.generation.steps_began is not None
        steady = self.incidents.current is None and (self.elasticity.resize is None or self.pausing)
        return steady or self.waiting is not None or redoing

    def nodes_with(self, *statuses: NodeStatus) -> list[Node]:
        """The nodes that have one of these statuses."""
        return [node for node in self.nodes.values() if node.status in statuses]

    def free_nodes(self) -> list[Node]:
        """Admitted nodes that hold no rank, those that have loaded the script first."""
        members = set(self.members)
        free = [node for node in self.nodes_with("admitted") if node.id not in members]
        return sorted(free, key=lambda node: node.warmth != "loaded")

    def usable_nodes(self) -> list[Node]:
        """The free nodes that may be given ranks."""
        return [
            node for node in self.free_nodes() if not node.warning and node.id != self.quarantined
        ]

    @property
    def quarantined(self) -> str | None:
        """The node that gets no rank because it may be corrupting data, if there is one."""
        dispute = self.health.dispute
        return dispute.suspects[-1] if dispute and dispute.cause == "corruption" else None

    @property
    def is_tied(self) -> bool:
        """Whether nodes disagree on numbers, so that none may train without a tiebreaker."""
        return bool(
            self.quarantined and self.health.dispute and len(self.health.dispute.suspects) > 1
        )

    def is_warm(self, node: Node) -> bool:
        """Whether the node could take ranks without first loading the script."""
        # Where no worker can be loaded ahead, the agent's fork server is as warm as a node gets.
        can_load_ahead = self.adapter.reentrant and self.membership.can_warm
        nothing_to_load = self.progress.training_since is not None and not can_load_ahead
        return node.warmth == "loaded" or nothing_to_load

    @property
    def delay(self) -> str | None:
        """Why the provider is not starting a node that was asked for."""
        return next((node.delay for node in self.nodes_with("requested") if node.delay), None)

    def live_members(self) -> list[str]:
        """The members that are still in the job."""
        return [node for node in self.members if self.nodes[node].status == "admitted"]

    def live_donors(self) -> list[str]:
        """The nodes without ranks whose snapshots the next generation may read."""
        present = {node.id for node in self.nodes_with("joined", "admitted")}
        return sorted(self.progress.donors.intersection(present).difference(self.members))

    def is_needed_as_donor(self, node: str) -> bool:
        """Whether the node may have the only copy of shards that the next generation must read."""
        at_risk = self.layout.sharded and not self.generation.saved
        return at_risk and node in (*self.progress.donors, *self.members)

    def ranks_of(self, node: str) -> range:
        first = self.members.index(node) * self.generation.procs_per_node
        return range(first, first + self.generation.procs_per_node)

    def node_of(self, rank: int) -> str:
        return self.members[rank // self.generation.procs_per_node]

    def is_new_step(self, step: int) -> bool:
        """Whether the step is beyond both the job's highest and the one in which it crashed."""
        crash = self.incidents.crash
        return step > max(self.progress.step, (crash and crash.crash_step) or 0)
