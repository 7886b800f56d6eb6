"""The events that a journal holds. An observation says what was seen; a decision also says why.

Kinds and field names are stored and documented, so they never change.
"""

from typing import Literal

from regrow.core.common.actions import Action
from regrow.core.common.model import Model

JOURNAL_FORMAT = 4
SUSPENDED = "suspended"  # begins the reason of a stop after which the job is still queued

Outcome = Literal["succeeded", "failed", "refused", "stopped"]
Repair = Literal["reboot", "replace", "release"]
ProbeResult = Literal["passed", "failed", "doubtful"]
Tier = Literal["new", "in-process", "memory", "storage"]
Cause = Literal[
    "hardware",
    "log_rule",
    "node_lost",
    "node_silent",
    "worker_killed",
    "out_of_memory",
    "script_error",
    "connection_error",
    "bad_input",
    "state_lost",
    "node_isolated",
    "hang",
    "nonfinite",
    "corruption",
]


class Event(Model):
    """One line of a job's journal."""

    time: float = 0.0  # seconds since the Unix epoch, set by the controller as it records


class Decision(Event):
    """An event that gives its reason, in words for the user."""

    reason: str


class Reported(Event):
    """An event that an agent may send.

    It is numbered, so that a new controller gets only those that it lacks.
    """

    origin: tuple[str, int] | None = None  # the node, and the number


class GenerationEvent(Event):
    """An event that counts only in the generation that it names."""

    generation: int


class ProgressSample(Model):
    """The last step that a generation has completed, and when."""

    generation: int
    step: int
    time: float  # at which that step ended
    stall_seconds: float = 0.0  # for snapshots and checkpoints, in this generation so far


class WithProgress(Event):
    """An event that carries the latest progress sample, as steps are not journaled."""

    tally: ProgressSample | None = None


class JobStarted(Decision, WithProgress):
    """A run of the job begins."""

    kind: Literal["job_started"] = "job_started"
    format: int = JOURNAL_FORMAT
    name: str
    run_id: str
    epoch: int
    command: list[str]
    workdir: str
    nodes: int
    spares: int
    checkpoints: str
    start_from: str | None = None
    step: int = 0  # how far earlier runs got
    fresh: bool = False
    node_hour_price: float | None = None


class TakenOver(Decision):
    """A new controller continues the run, with the nodes that it has."""

    kind: Literal["taken_over"] = "taken_over"
    format: int = JOURNAL_FORMAT
    term: int  # how many controllers the run has had before this one


class FlowLinked(Event):
    """The address of the Prefect flow run that controls the job."""

    kind: Literal["flow_linked"] = "flow_linked"
    url: str


class NodeRequested(Decision):
    """The controller names a new node, before it asks the provider for it."""

    kind: Literal["node_requested"] = "node_requested"
    node: str


class NodeDelayed(Decision):
    """The provider has no machine for a requested node yet, and is asked again."""

    kind: Literal["node_delayed"] = "node_delayed"
    node: str


class NodeLaunched(Event):
    """The provider has started a machine for a node."""

    kind: Literal["node_launched"] = "node_launched"
    node: str
    machine: str  # the provider's name for it, if it has one
    detail: str = ""


class NodeRecalled(Event):
    """The recent faults of a node's machine, in any job under this home."""

    kind: Literal["node_recalled"] = "node_recalled"
    node: str
    reboots: int
    hangs: list[str]  # the location of each
    last: str


class NodeJoined(Reported):
    """A node's agent has connected. What the node reported before no longer counts."""

    kind: Literal["node_joined"] = "node_joined"
    node: str
    host: str
    pid: int
    life: str = ""  # the agent's incarnation: new each time that it starts


class Probe(Model):
    """The result of one health check of a node."""

    name: str
    passed: bool
    detail: str
    doubtful: bool = False  # it gave no answer, which says nothing against the node
    bandwidth: float | None = None  # bytes a second, with the peer

    @property
    def result(self) -> ProbeResult:
        return "doubtful" if self.doubtful else "passed" if self.passed else "failed"


class NodeChecked(Event):
    """A node has run its health checks with a peer."""

    kind: Literal["node_checked"] = "node_checked"
    node: str
    peer: str
    probes: list[Probe]
    platform: str = ""  # all that decides the bits of a result
    gpus: int = 0

    def probes_with(self, result: ProbeResult) -> list[Probe]:
        return [probe for probe in self.probes if probe.result == result]


class NodeAdmitted(Decision):
    """A node has passed its checks, and may be given ranks."""

    kind: Literal["node_admitted"] = "node_admitted"
    node: str


class SpareWarming(Decision):
    """A spare is told to load the script ahead of time."""

    kind: Literal["spare_warming"] = "spare_warming"
    node: str


class ScriptLoaded(Reported):
    """A node's workers have reached the `@regrow.resilient` function, or a protected loop."""

    kind: Literal["script_loaded"] = "script_loaded"
    node: str
    pids: list[int]
    seconds: float
    protected: bool = False


class WarmingFailed(Reported):
    """A spare could not load the script ahead of time."""

    kind: Literal["warming_failed"] = "warming_failed"
    node: str
    error: str
    try_again: bool = False  # the worker was killed, which says nothing about the script


class NodeWarned(Decision):
    """The provider says that a node's machine is failing, or that it will be taken away."""

    kind: Literal["node_warned"] = "node_warned"
    node: str
    repair: Repair
    deadline: float | None = None  # when it is taken away, if that is known
    signalled: bool = False  # by SIGTERM, whose sender does not say how long it will wait


class SignalSeen(Reported):
    """A health signal: a line of the kernel's log or of a failed worker's output, or an NVML
    reading.
    """

    kind: Literal["signal_seen"] = "signal_seen"
    node: str = ""
    generation: int  # the last that the node took part in
    cause: str
    action: Action
    device: str = ""
    evidence: str
    sure: bool  # that the node cannot train on or, for `fail`, that no retry would help


class Suspected(Decision):
    """A rank is a straggler. Only moving it to another node can show whether its node is slow."""

    kind: Literal["suspected"] = "suspected"
    node: str
    rank: int


class Cleared(Decision):
    """A suspicion ends, and no node is evicted for it."""

    kind: Literal["cleared"] = "cleared"
    cause: Literal["straggler", "nonfinite", "corruption"]
    slowness: float | None = None  # of a rank that is slow on any node


class TimeoutLengthened(Decision):
    """The hang timeout is raised for a location at which the script is known to pause."""

    kind: Literal["timeout_lengthened"] = "timeout_lengthened"
    place: str
    seconds: float


class WitnessWanted(Decision):
    """One more node is needed as a tiebreaker, to tell which of two is cut off."""

    kind: Literal["witness_wanted"] = "witness_wanted"


class LinksProbed(GenerationEvent, Decision):
    """NCCL has blocked every rank, and probes between the nodes have shown none to be at fault."""

    kind: Literal["links_probed"] = "links_probed"


class NodeRetired(Decision):
    """A node leaves the job by plan, with no rank and no state that only it holds."""

    kind: Literal["node_retired"] = "node_retired"
    node: str


class NodeLost(Decision):
    """A node is out of the job because of a fault."""

    kind: Literal["node_lost"] = "node_lost"
    node: str
    # `retired` is found only in journals of format 1.
    how: Literal[
        "link_dropped",
        "silent",
        "isolated",
        "never_joined",
        "failed_check",
        "gone",
        "faulty",
        "retired",
    ]
    silent_seconds: float = 0.0
    cause: str | None = None  # the signal or the fault that has shown it to be faulty
    repair: Repair | None = None
    kept: bool = False  # it may only have stalled, so its machine stays for a while


class NodeGivenUp(Decision):
    """A silent node that was kept has not come back in time."""

    kind: Literal["node_given_up"] = "node_given_up"
    node: str


class NodeRebooted(Event):
    """A node's machine is being rebooted, and is expected back under the same name."""

    kind: Literal["node_rebooted"] = "node_rebooted"
    node: str


class NodeReleased(Event):
    """A node has been returned to its provider."""

    kind: Literal["node_released"] = "node_released"
    node: str


class NodesPlaced(Decision):
    """The nodes of the next generation are chosen: `members[i]` has node rank `i`."""

    kind: Literal["nodes_placed"] = "nodes_placed"
    members: list[str]


class Waiting(Decision):
    """The job cannot start its next generation yet."""

    kind: Literal["waiting"] = "waiting"


class ScaleRequested(Decision):
    """`regrow scale` has asked for a size."""

    kind: Literal["scale_requested"] = "scale_requested"
    nodes: int


class GrowthHeld(Decision):
    """An elastic job does not grow for now."""

    kind: Literal["growth_held"] = "growth_held"


class ResizePlanned(Decision):
    """All ranks are to leave the loop at one step. A swap of nodes is a resize to the same size."""

    kind: Literal["resize_planned"] = "resize_planned"
    nodes: int  # at most
    asked: bool = False  # by `regrow scale`
    pause: bool = False  # the job is only being paused, so it counts as no resize


class ResizeCancelled(Decision):
    """A planned resize will not take place."""

    kind: Literal["resize_cancelled"] = "resize_cancelled"


class RanksPaused(GenerationEvent, WithProgress):
    """All ranks have left the loop for a resize or a pause."""

    kind: Literal["ranks_paused"] = "ranks_paused"
    step: int | None  # None for an unprotected script, whose workers have exited


class SaveRequested(Decision):
    """A checkpoint must be saved before the job goes on, waits or ends."""

    kind: Literal["save_requested"] = "save_requested"


class Resized(Decision):
    """The job trains at its new size. The last two fields are None if an incident counts them."""

    kind: Literal["resized"] = "resized"
    before: int
    nodes: int
    asked: bool = False
    step: int | None = None  # the last one before it
    seconds: float | None = None  # from that step's end to the next one's
    steps_redone: int | None = None


class GenerationStarted(Decision):
    """The placed nodes are told to form a process group and train."""

    kind: Literal["generation_started"] = "generation_started"
    generation: int
    procs_per_node: int


class WorkersStarted(GenerationEvent, Reported):
    """A node's workers have been given their ranks."""

    kind: Literal["workers_started"] = "workers_started"
    node: str
    pids: list[int]
    reports_steps: bool


class StateRestored(GenerationEvent, Decision, Reported):
    """A generation has found its training state. `rung` is the stored key for its tier."""

    kind: Literal["state_restored"] = "state_restored"
    step: int
    rung: Tier
    batch: tuple[int, int] | None = None  # the script's own global_batch and micro_batch
    sharded: bool = False
    own_loop: bool = False  # through `regrow.storage_reader`
    ranks_per_batch: int = 1  # under tensor parallelism, several work on each micro-batch


class StepsBegan(GenerationEvent, Decision):
    """An unprotected script has made this generation's first step, as its optimizer shows."""

    kind: Literal["steps_began"] = "steps_began"
    step: int  # from which it went on
    reached: int  # the highest before that, in this run
    samples: int = 0  # of rank 0 in that first step, if they were counted


class SizePinned(Decision, Reported):
    """The job is limited to the sizes that keep the batch of a script that has its own loop."""

    kind: Literal["size_pinned"] = "size_pinned"
    nodes: int  # the only such size, or 0 if there are others
    divides: int = 0  # if set, they are the divisors of this number of nodes
    declared: bool = False  # by a protected worker, which overrules what the source suggests


class StepsFlowing(GenerationEvent, WithProgress):
    """A generation has completed a new step. This ends start-up, or an incident."""

    kind: Literal["steps_flowing"] = "steps_flowing"
    step: int | None  # None where the script reports no steps, or had none left to do


class WorkerFailed(GenerationEvent, Reported):
    """A worker raised, ended badly or hangs, or the ranks have found a step's numbers wrong."""

    kind: Literal["worker_failed"] = "worker_failed"
    node: str = ""
    rank: int = -1
    how: Literal[
        "error",
        "import_error",
        "bad_input",
        "state_lost",
        "exit",
        "signal",
        "oom",
        "log_rule",
        "hang",
        "nonfinite",
        "corruption",
        "diverged",
    ]
    error: str
    traceback: str = ""  # or the end of its output
    step: int | None = None  # the step that it was in
    ranks: list[int] = []  # all that hang, or that may have made the wrong numbers
    silent_seconds: float = 0.0  # since a rank that hangs last made progress
    place: str = ""  # the location: the same for two hangs at one point of the script
    steady: bool = False  # each of these ranks gave the same answer twice
    gpu: bool = False  # it is their GPUs that hang or, with no `ranks`, NCCL between all of them


class WorkerReturned(GenerationEvent, Reported):
    """A rank has returned from its `@regrow.resilient` function."""

    kind: Literal["worker_returned"] = "worker_returned"
    rank: int


class WorkersDismissed(Decision):
    """Every rank has returned, so the workers may run the rest of the script and exit."""

    kind: Literal["workers_dismissed"] = "workers_dismissed"


class WorkerFinished(GenerationEvent, Reported):
    """A worker has exited with code 0."""

    kind: Literal["worker_finished"] = "worker_finished"
    rank: int
    guarded: bool = False  # no SIGTERM can have made it exit
    terminated: bool = False  # a handler of SIGTERM has run on its node


class GenerationEnded(Decision, WithProgress):
    """A fault has ended the generation, and its surviving workers are interrupted."""

    kind: Literal["generation_ended"] = "generation_ended"
    generation: int
    step: int = 0


class Dispute(Model):
    """A step with wrong numbers that is run again on other nodes, to tell whether a node or the job
    is at fault.
    """

    cause: Literal["nonfinite", "corruption"]
    step: int
    since: float
    suspects: list[str]  # none, while nothing points to a node
    ranks: list[int]
    rounds: int = 1
    steady: bool = False


class Diagnosed(Decision):
    """The cause of a fault, and what is done about it."""

    kind: Literal["diagnosed"] = "diagnosed"
    cause: Cause
    action: Literal["restart", "reboot", "replace", "fail"]
    node: str | None = None  # where the fault was, unless it is the job's own
    rank: int | None = None
    counted: bool = False  # against `max_restarts`
    crash_step: int | None = None
    dispute: Dispute | None = None
    waived_step: int | None = None  # its wrong numbers are the job's own, so it goes on
    evidence: str = ""


class Recovered(Decision):
    """An incident is over. The event has the time that each of its phases took."""

    kind: Literal["recovered"] = "recovered"
    incident: int
    detect_seconds: float
    replace_seconds: float
    resume_seconds: float
    steps_redone: int | None


class CheckpointSaved(WithProgress, Reported):
    """A checkpoint has been committed."""

    kind: Literal["checkpoint_saved"] = "checkpoint_saved"
    step: int
    path: str
    seconds: float
    stall_seconds: float | None = None  # of those, the time for which it held the steps up
    auto_seconds: float | None = None  # until the next one, with `every: auto`


class CheckpointFailed(Reported):
    """A checkpoint could not be saved."""

    kind: Literal["checkpoint_failed"] = "checkpoint_failed"
    step: int
    error: str
    stage: Literal["retrying", "given_up"] | None = None  # only of a final save
    kept_in: str | None = None  # the fallback location that has it


class CheckpointSkipped(Decision, Reported):
    """A checkpoint was not restored from, for the reason given."""

    kind: Literal["checkpoint_skipped"] = "checkpoint_skipped"
    path: str


class Notice(Decision, Reported):
    """A message for the user, which changes nothing."""

    kind: Literal["notice"] = "notice"


class PauseRequested(Decision):
    """The job is to save and wait, keeping its nodes."""

    kind: Literal["pause_requested"] = "pause_requested"
    until: float | None = None


class PauseEnded(Decision):
    """A paused job may go on."""

    kind: Literal["pause_ended"] = "pause_ended"


class StopRequested(Decision, Reported):
    """The job is to save and end or, with `force`, to end at once."""

    kind: Literal["stop_requested"] = "stop_requested"
    force: bool = False


class JobEnded(Decision, WithProgress):
    """The run is over."""

    kind: Literal["job_ended"] = "job_ended"
    outcome: Outcome
    step: int = 0


# What a worker or an agent may report. Only the controller makes the other events.
AgentReport = (
    ScriptLoaded
    | WarmingFailed
    | WorkersStarted
    | StateRestored
    | SizePinned
    | SignalSeen
    | WorkerFailed
    | WorkerReturned
    | WorkerFinished
    | CheckpointSaved
    | CheckpointFailed
    | CheckpointSkipped
    | Notice
    | StopRequested
)
