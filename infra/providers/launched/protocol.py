"""The messages between the launchers and the rendezvous server.

A launcher of another release is refused by name, so `Proof`, `JoinRequest` and `ExitRequest` keep
their JSON.
"""

import logging
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from regrow.core.common.model import Model
from regrow.core.job import events as ev
from regrow.core.job.narrate import narrate
from regrow.core.protocol.messages import ControllerEndpoint

HANDSHAKE_SECONDS = 30.0
# torchrun exits with 1 for whatever ends a job early, a signal included.
EXIT_CODES = {"succeeded": 0, "failed": 1, "stopped": 1, "refused": 2}
# A port scan would otherwise print a traceback on the user's terminal.
QUIET = logging.getLogger("regrow.launch")
QUIET.addHandler(logging.NullHandler())
QUIET.propagate = False


class ServerAddress(Model):
    """Where a rendezvous server listens, if it is not at the endpoint."""

    address: str
    port: int  # on one machine, the end of the socket's name


class Proof(Model):
    """Shows that the sender holds the launch secret."""

    kind: Literal["proof"] = "proof"
    nonce: str = Field(default="", max_length=128)
    digest: str = Field(pattern=r"^[0-9a-f]*$")


class JoinRequest(Model):
    """A launcher's first message after it has authenticated."""

    kind: Literal["arrival"] = "arrival"
    machine: str
    node_rank: int | None
    is_host: bool
    terms: dict[str, str]  # that all nodes must share, by the name that a user knows
    node: str | None = None  # whose agent it runs, from an earlier server


class Candidacy(Model):
    """The job that a launcher has joined, and its position among those that could take it over."""

    kind: Literal["candidacy"] = "candidacy"
    home: str
    job: str
    run_id: str
    epoch: int
    term: int
    order: tuple[int, ...]


class StartAgent(Model):
    """Tells a launcher to start an agent as this node."""

    kind: Literal["start_agent"] = "start_agent"
    node: str
    controller: ControllerEndpoint
    folder: str | None  # of the job's nodes, if they are all on this machine


class AgentStarting(Model):
    """A launcher's acknowledgement of `StartAgent`."""

    kind: Literal["agent_starting"] = "agent_starting"


class StopAgent(Model):
    """Tells a launcher to end its agent."""

    kind: Literal["stop_agent"] = "stop_agent"


class AgentStopped(Model):
    """The node's agent has ended, and its launcher can start another."""

    kind: Literal["agent_stopped"] = "agent_stopped"


class ExitRequest(Model):
    """Tells a launcher to exit, and why."""

    kind: Literal["farewell"] = "farewell"
    code: int  # for the launcher to exit with
    reason: str


def exit_request_after(job: str, ended: ev.JobEnded) -> ExitRequest:
    """Build the exit request for a job that has ended."""
    return ExitRequest(code=EXIT_CODES[ended.outcome], reason=f"{job} {narrate(ended)}")


FROM_SERVER: TypeAdapter[Proof | Candidacy | StartAgent | StopAgent | ExitRequest] = TypeAdapter(
    Annotated[Proof | Candidacy | StartAgent | StopAgent | ExitRequest, Field(discriminator="kind")]
)
FROM_PARTICIPANT: TypeAdapter[AgentStarting | AgentStopped] = TypeAdapter(
    Annotated[AgentStarting | AgentStopped, Field(discriminator="kind")]
)
