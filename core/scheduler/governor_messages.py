"""The messages between a submitted job and its governor.

Each carries its sender's whole state, so the latest one is enough after a restart.
"""

from regrow.core.common.model import Model
from regrow.core.config.spec import JobSpec
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.recovery.node_pool import RemovalReason
from regrow.core.scheduler.allocations import ReclaimNotice


class JobRegistration(Model):
    """A job's first message: what a pool node needs to start the job's agent."""

    dial: ControllerEndpoint  # where the job's agents connect
    spec: JobSpec  # the version for its nodes
    code: str | None = None  # an archive in S3, for nodes that share no disk


class Demand(Model):
    """The nodes that a job wants from the governor."""

    most: int  # the size that the job now aims for
    sizes: list[int] = []  # if its script can take only some of those in its job file
    nodes: list[str] = []  # by the job's own node ids
    faulty: dict[str, RemovalReason] = {}  # released nodes that it found faulty
    closed: bool = False


class Supply(Model):
    """The nodes that the governor has given a job, and those that it wants back."""

    bindings: dict[str, str] = {}  # the pool node for each of the job's nodes
    machines: dict[str, str] = {}
    gone: dict[str, str] = {}  # with the reason
    recalls: dict[str, ReclaimNotice] = {}
    cleaning: bool = False  # the agent of a released node may still run
    suspension: ReclaimNotice | None = None
    shortage: str = "the cluster has yet to grant it"
