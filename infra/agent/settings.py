"""What an agent is started with. It arrives over a socket, never on a command line."""

from pydantic import Field

from regrow.core.model import Model


class Dial(Model):
    url: str
    certificate: str
    token: str = Field(repr=False)
    epoch: int


class Settings(Model):
    node: str
    host: str  # where peers reach this node
    dial: Dial
    scratch: str
    slot: int = 0  # among the nodes that share a machine
