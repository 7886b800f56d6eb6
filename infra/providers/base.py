"""What Regrow needs from whoever has the machines."""

from typing import Protocol

from regrow.infra.agent.settings import Dial


class ProviderError(Exception):
    """A request that may succeed if it is made again."""


class Provider(Protocol):
    """Every method is safe to repeat, and to call from any thread."""

    controller_host: str
    """The address at which its nodes reach the controller."""

    def acquire(self, node: str, dial: Dial) -> None:
        """Start a machine whose agent dials in under this name, unless that was done before."""

    def running(self) -> set[str]:
        """The acquired nodes that are still there."""

    def log_of(self, node: str) -> str:
        """Where a user can read why a node did not start."""

    def release(self, node: str) -> None:
        """Give the machine back. On return, nothing of the job runs on it."""

    def close(self) -> None:
        """Release every node, and acquire no more."""
