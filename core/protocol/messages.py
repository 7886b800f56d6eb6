"""The JSON messages between the controller, the agents and the workers. None is stored."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter

from regrow.core.common.model import Model
from regrow.core.config.elastic_spec import SizeOverrides
from regrow.core.config.spec import CheckpointSpec, JobSpec
from regrow.core.job import events as ev
from regrow.core.protocol.vitals import RankVitals, WatchdogReport
from regrow.core.reproducibility.inputs import FileUse

MAX_MESSAGE_BYTES = 32 * 2**20
# Names the inherited socket over which a worker reaches its agent, as "descriptor:inode".
WORKER_LINK_VARIABLE = "REGROW_WORKER_LINK"
# An agent and an unprotected script signal a resize to each other by files: "<this>.<flag>".
MAILBOX_VARIABLE = "REGROW_MAILBOX"
Flag = Literal["listening", "guarded", "raised", "seen", "signals"]
# Set if the job has state that will be restored.
RESUMING_VARIABLE = "REGROW_RESUMING"
# A folder on the node's own disk that outlives its workers.
CACHE_VARIABLE = "REGROW_CACHE"
# Every worker that uses the training API adds to this key of its generation's store.
ARRIVED_KEY = "regrow/arrived"
# The plan's `first_batch` as "nodes:samples", for a script whose batch may follow its size.
FIRST_BATCH_VARIABLE = "REGROW_FIRST_BATCH"
# A file by which `regrow fault` has a node's first worker misbehave.
DRILL_VARIABLE = "REGROW_DRILL"
DRILL_FILE = "drill"
# IP_MINTTL, with which the kernel silently drops a socket's packets. It needs no privileges.
DROP_PACKETS_OPTION = (0, 21, 255)

EncodedValues = dict[str, Any]


class Address(Model):
    """A host and a TCP port."""

    host: str
    port: int


class ControllerEndpoint(Model):
    """How an agent reaches its controller. The fields are stored in node configs."""

    url: str
    certificate: str
    token: str = Field(repr=False)
    epoch: int
    post: str | None = None  # the leader record's file, which names a controller that takes over


class SnapshotAddress(Address):
    """Where an agent serves its node's snapshots."""

    node: str


class RetrainingOptions(Model):
    """What a job is told when it is one of a retraining's."""

    data_path: str | None = None
    init_from: str | None = None  # a model's folder, whose weights a new job starts from
    export: bool = False  # leave the final weights in the output folder
    score_only: bool = False  # evaluate `init_from`, and train nothing
    last_step: int | None = None  # where that model's own loop was left with `break`


class RendezvousPlan(Model):
    """How a generation's workers find each other."""

    store: Address
    nodes: int
    procs_per_node: int
    attempt: int  # generations before this one, in this run
    max_restarts: int
    after_pause: bool = False  # the last generation paused, so none of its workers is still running


class RestorePlan(Model):
    """Where a generation may find its training state, and which copies of it count."""

    start_from: str | None = None
    recorded_step: int = 0
    began_fresh: bool = False
    snapshot_addresses: list[SnapshotAddress] = []  # by node rank; added by the agent
    snapshot_key: str = Field(default="", repr=False)  # added by the agent
    donors: list[SnapshotAddress] = []  # nodes that have just given up their ranks
    trusted_from: int = 0  # the first generation whose snapshots count


class CheckpointPlan(Model):
    """Where a generation saves checkpoints, and what it needs to choose their interval."""

    spec: CheckpointSpec
    upload_to: str | None = None  # the S3 prefix to which the agent copies `spec.path`
    final_save_seconds: float = 0.0  # for which the save at the job's end is retried
    disks_persist: bool = False  # the nodes' own disks outlive the job
    latest_step: int = 0
    latest_time: float | None = None  # None if the job has no checkpoint
    latest_seconds: float | None = None  # what it took to save
    run_began: float = 0.0
    incidents: int = 0  # in this run


class ChecksPlan(Model):
    """How a generation checks its own numbers and speed."""

    dispute: ev.Dispute | None = None
    skipped_steps: list[int] = []
    audit_budget: float = 0.0
    shared_machine: bool = False  # so time spent waiting for a CPU is not a node's own


class GenerationPlan(Model):
    """All that the workers of one generation are told."""

    job: str
    run_id: str
    run_epoch: int
    generation: int
    output_dir: str
    fetched_to: str | None = None  # where the controller puts `output_dir`, if that is mirrored
    retraining: RetrainingOptions = RetrainingOptions()
    overrides: SizeOverrides = SizeOverrides()
    protected: bool = False  # an earlier generation's workers have attached as a protected loop
    # In an elastic job: its first size, and rank 0's samples in a step there. Zeros until known.
    first_batch: tuple[int, int] | None = None
    rendezvous: RendezvousPlan
    restore: RestorePlan = RestorePlan()
    checkpoint: CheckpointPlan
    checks: ChecksPlan = ChecksPlan()

    def with_restore(self, **changes: object) -> Self:
        """A copy with these fields of `restore` changed."""
        return self.model_copy(update={"restore": self.restore.model_copy(update=changes)})


# Commands, from the controller to an agent. The agent passes some on to its workers.


class Welcome(Model):
    """The first command on a connection: the job's settings for this agent."""

    kind: Literal["welcome"] = "welcome"
    heartbeat_seconds: float
    rejoin_seconds: float
    orphan_seconds: float
    grace_seconds: float  # how long it stays after SIGTERM, for its ranks to move
    secrets: dict[str, str] = Field(repr=False)
    env_secrets: list[str] = []  # those from `env`, which the agent's own S3 client sees too
    start_from: str | None = None
    init_from: str | None = None
    output_store: str | None = None  # where a remote node's output folder is mirrored
    last_report: int | None = None  # after a takeover: the number of the last report in the journal
    code: str | None = Field(default=None, repr=False)  # the run's, unless this node is to pack it
    run: str = ""  # tells this run from every other, of any job
    inputs: str = ""  # as in `Assign`, for a spare that loads the script before it has a rank
    log_level: str | None = None  # the controller's `REGROW_LOG_LEVEL`


class InputsUsed(Model):
    """From an agent: the code and files that its workers have read."""

    kind: Literal["inputs_used"] = "inputs_used"
    uses: list[FileUse] = []
    code: str | None = Field(default=None, repr=False)


class SyncReports(Model):
    """Asks for a reply that follows all the reports that the node replays after a takeover."""

    kind: Literal["sync_reports"] = "sync_reports"


class OpenStore(Model):
    """Serve a new c10d store, and reply with its address."""

    kind: Literal["open_store"] = "open_store"
    purpose: str


class Check(Model):
    """Run the health checks, with these ranks in a collective of two."""

    kind: Literal["check"] = "check"
    store: Address
    ranks: list[int]
    self_test: bool
    nccl: bool = False  # too, if both have GPUs
    several_nodes: bool = True  # the job may have, so that it needs a network
    again: bool = False  # the first check did not settle it, so the bandwidth is measured longer


class Warm(Model):
    """Start workers that load the script and wait for ranks."""

    kind: Literal["warm"] = "warm"
    nodes: int
    procs_per_node: int


class Assign(Model):
    """Give the node's workers their ranks in a new generation."""

    kind: Literal["assign"] = "assign"
    plan: GenerationPlan
    node_rank: int
    # The snapshot addresses that have changed since the node's last `Assign`, one a line. Sending
    # all to all, as objects, would block the controller of a thousand nodes for seconds.
    new_snapshot_addresses: str = ""
    inputs: str = ""  # what the run has read so far, as JSON


class Join(Model):
    """From an agent to a worker: take this rank in a new generation."""

    kind: Literal["join"] = "join"
    plan: GenerationPlan
    rank: int
    environment: dict[str, str]


class Interrupt(Model):
    """End a generation: survivors leave their function, and keep their state."""

    kind: Literal["interrupt"] = "interrupt"
    generation: int
    kill: list[int] = []  # ranks that hang


class ProbePeers(Model):
    """Try to connect to these nodes' agents, and reply with those that answered in time."""

    kind: Literal["probe_peers"] = "probe_peers"
    peers: dict[str, Address]
    seconds: float


class ProbeLinks(Model):
    """All-reduce over NCCL among the node's GPUs, and from each to the same GPU on these peers.

    The reply waits until the workers have left the generation, as one whose GPU hangs says so then.
    """

    kind: Literal["probe_links"] = "probe_links"
    store: Address
    peers: list[str]
    gpus: int
    halt: bool  # the workers have their own loop, and would keep their GPUs


class Pause(Model):
    """Leave the loop at a step that all ranks agree on."""

    kind: Literal["pause"] = "pause"
    final: bool = True  # the job is stopping
    flush: bool = True  # also finish the checkpoint that is being written


class AskIfListening(Model):
    """Ask whether an unprotected script would save on a `SaveAndExit`."""

    kind: Literal["ask_if_listening"] = "ask_if_listening"


class SaveAndExit(Model):
    """Have an unprotected script save and exit."""

    kind: Literal["save_and_exit"] = "save_and_exit"


class Retire(Model):
    """Leave the job: end the node's workers, and finish its uploads."""

    kind: Literal["retire"] = "retire"


class Save(Model):
    """Have one rank save the state that it holds as a checkpoint."""

    kind: Literal["save"] = "save"
    rank: int
    saved_step: int = 0
    final: bool = True  # the job is ending, so the state is held while the store fails
    retry: bool = True  # or else each location is tried once
    own_loop: bool = False  # so the agent does it, from the snapshots
    snapshot_addresses: list[SnapshotAddress] | None = (
        None  # that can still be reached, if the controller is there
    )


class Dismiss(Model):
    """Let the workers run the rest of the script and exit."""

    kind: Literal["dismiss"] = "dismiss"


class Halt(Model):
    """End the workers: SIGTERM, and SIGKILL after the grace period."""

    kind: Literal["halt"] = "halt"
    grace_seconds: float
    final: bool = False  # the job is ending
    save_first: bool = False  # its ranks are all there, so a script that listens can still save


class StartJobAgent(Model):
    """To a node of a shared cluster's pool: run this job's agent, and reply when it has ended."""

    kind: Literal["start_job_agent"] = "start_job_agent"
    binding: str
    node: str
    controller: ControllerEndpoint
    spec: JobSpec
    code: str | None
    folder: str | None  # of the job's nodes, if they are on its controller's machine


class StopJobAgent(Model):
    """End the job's agent on a pool node with all that it has started, and delete its files."""

    kind: Literal["stop_job_agent"] = "stop_job_agent"
    save_seconds: float = 0.0


class StoreReply(Model):
    """An agent's answer to a worker's `StoreRequest`."""

    kind: Literal["store_reply"] = "store_reply"
    id: int = 0
    steps: list[int] = []
    location: str = ""
    error: str | None = None


class ChildPayload(Model):
    """The input or the result of an agent's child process that is not a worker."""

    kind: Literal["child_payload"] = "child_payload"
    key: str = Field(default="", repr=False)
    text: str


Command = (
    Welcome
    | SyncReports
    | OpenStore
    | Check
    | Warm
    | Assign
    | Interrupt
    | ProbePeers
    | ProbeLinks
    | Pause
    | AskIfListening
    | SaveAndExit
    | Save
    | Dismiss
    | Halt
    | Retire
    | StartJobAgent
    | StopJobAgent
)
WorkerCommand = Join | Interrupt | Pause | Save | Dismiss | Halt | StoreReply | ChildPayload


def wants_reply(command: Command) -> bool:
    """Whether the agent replies. Replies to an `Interrupt` would delay the next generation."""
    return not isinstance(command, Interrupt)


class Call(Model):
    """A command, with the numbers by which an agent fences out older controllers."""

    id: int
    run_epoch: int
    term: int = 0
    command: Command = Field(discriminator="kind")


# From a worker to its agent, and from an agent to the controller.


class Hello(Model):
    """An agent's first message on a connection."""

    kind: Literal["hello"] = "hello"
    node: str = Field(pattern=r"^[\w.-]{1,128}$")
    host: str
    pid: int
    run_epoch: int
    term: int = 0  # the highest that it has seen
    incarnation: str = ""  # new each time that an agent starts
    reports: int = 0  # how many it has made
    reachability_address: Address | None = None  # where other nodes can see whether they reach it
    snapshot_address: SnapshotAddress | None = None


class Heartbeat(Model):
    """Shows that an agent is alive."""

    kind: Literal["heartbeat"] = "heartbeat"


class Vitals(Model):
    """A node's periodic report on its ranks, from which hangs and stragglers are detected."""

    kind: Literal["vitals"] = "vitals"
    generation: int
    ranks: list[RankVitals]


class PreemptionNotice(Model):
    """The node has received a preemption notice."""

    kind: Literal["preemption_notice"] = "preemption_notice"
    detail: str  # follows the node's name in a sentence
    deadline: float | None = None
    signalled: bool = False


class LogRuleTimeout(Model):
    """None of the node's ranks has matched a log rule within its `start_within`."""

    kind: Literal["log_rule_timeout"] = "log_rule_timeout"
    generation: int
    rule: str


class ProbeResults(Model):
    """The results of a node's health checks."""

    kind: Literal["probe_results"] = "probe_results"
    probes: list[ev.Probe]
    platform: str = ""
    gpus: int = 0


class Reply(Model):
    """An agent's answer to the `Call` with the same id."""

    kind: Literal["reply"] = "reply"
    id: int = 0
    error: str | None = None
    store: Address | None = None
    probe_results: ProbeResults | None = None
    held: dict[int, int] = {}  # rank -> the step whose state it holds
    reached: list[str] = []
    listening: bool = False


class Output(Model):
    """Lines that a node's workers have printed."""

    kind: Literal["output"] = "output"
    lines: list[tuple[int | None, str]]  # a spare's worker has no rank


class StepProgress(Model):
    """A completed step, with its loss and metrics."""

    kind: Literal["progress"] = "progress"
    generation: int
    step: int
    total: int | None = None
    samples_per_step: int = 0
    loss: float | None = None
    metrics: dict[str, float] = {}  # the latest of each
    logged: dict[str, float] = {}  # those of this very step, with its loss
    stall_seconds: float | None = None  # in this generation; only as a step ends


class StepsSeen(Model):
    """The optimizer steps on rank 0 of an own loop. A fingerprint is a hash of a few weights."""

    kind: Literal["steps_seen"] = "steps_seen"
    generation: int = 0  # added by the agent
    made: int  # by this worker
    fingerprints: list[int] = []  # after the last few of those,
    pending: int = 0  # but for so many, whose weights have yet to come from the GPU
    first_fingerprint: int = 0  # this and the rest, before its first step
    optimizer_step: int | None = None
    has_optimizer_state: bool = False
    samples: int = 0


class LatestProgress(Model):
    """After a takeover, from a node that has had rank 0: the last step that it reported."""

    kind: Literal["latest_progress"] = "latest_progress"
    progress: StepProgress
    age_seconds: float


class Idle(Model):
    """The worker is outside the user's function and waits for commands."""

    kind: Literal["idle"] = "idle"
    commands_done: int  # an `Interrupt` is not counted
    held_step: int | None


class Attached(Model):
    """The worker's own loop is protected from here on, so it will hand over its state."""

    kind: Literal["attached"] = "attached"


class HandedOver(Model):
    """A protected worker has put what it holds in its node's snapshot store."""

    kind: Literal["handed_over"] = "handed_over"
    step: int | None
    exiting: bool = False  # by itself. Otherwise it waits to be killed


class StoreRequest(Model):
    """A worker's request about S3.

    Only the agent talks to S3, so that an upload outlives the worker.
    """

    kind: Literal["store_request"] = "store_request"
    id: int = 0
    action: Literal["list", "fetch", "set_aside", "flush"]
    url: str = ""
    retry: bool = True  # wait for a store that is away


_LAZY = ConfigDict(defer_build=True)
_BY_KIND = Field(discriminator="kind")
_Steps = StepProgress | StepsSeen
NodeMessage = (
    Heartbeat
    | Vitals
    | PreemptionNotice
    | LogRuleTimeout
    | Reply
    | Output
    | _Steps
    | LatestProgress
    | ev.AgentReport
) | InputsUsed
_Life = Idle | Attached | HandedOver
WorkerMessage = (
    _Life | WatchdogReport | ProbeResults | _Steps | StoreRequest | ChildPayload | ev.AgentReport
)

FROM_NODE: TypeAdapter[NodeMessage] = TypeAdapter(Annotated[NodeMessage, _BY_KIND], config=_LAZY)
FROM_WORKER: TypeAdapter[WorkerMessage] = TypeAdapter(
    Annotated[WorkerMessage, _BY_KIND], config=_LAZY
)
TO_WORKER: TypeAdapter[WorkerCommand] = TypeAdapter(
    Annotated[WorkerCommand, _BY_KIND], config=_LAZY
)


def build_schemas() -> None:
    """Build every model's schema now, so that no recovery has to."""
    pending = [Model]
    while pending:
        model = pending.pop()
        model.model_rebuild()
        pending += model.__subclasses__()
    for adapter in (FROM_NODE, FROM_WORKER, TO_WORKER):
        adapter.rebuild()
