"""The provider of a submitted job. Its machines are the nodes that the governor grants it."""

import contextlib
import socket
import threading
from collections.abc import Sequence

from pydantic import ValidationError

from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding, ProviderStatus
from regrow.core.job import events as ev
from regrow.core.protocol import json_lines
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.scheduler.governor_messages import Demand, JobRegistration, Supply
from regrow.infra.providers.base import LaunchEvent, RemovalReasons
from regrow.infra.providers.pooled import governor_socket

_RECONNECT_SECONDS = 0.2
_ANSWER_SECONDS = 0.3
_CLOSE_SECONDS = 10.0
_NO_GOVERNOR = "the cluster's governor is not running"


class PooledProvider:
    """Sends the governor a job's demand for nodes, and reports the supply that it gets."""

    poll_seconds = 0.05

    def __init__(
        self, spec: JobSpec, controller_host: str, code: str | None, removal_reasons: RemovalReasons
    ) -> None:
        self.controller_host = controller_host
        self.supply = Supply()
        self._spec, self._code = spec, code
        self._removal_reasons = removal_reasons
        self._demand = Demand(most=spec.nodes)
        self._asked: set[str] = set()
        self._launched: set[str] = set()
        self._link: socket.socket | None = None
        self._connecting = False
        self._changed = threading.Condition()

    def set_target(self, most: int, sizes: list[int]) -> None:
        """Tell the governor how many nodes the job could use, and which sizes, if only some."""
        self._update_demand(most=most, sizes=sizes)

    def acquire(self, nodes: Sequence[str], controller: ControllerEndpoint) -> list[LaunchEvent]:
        with self._changed:
            if self._demand.closed:
                return []
            if not self._connecting:
                self._connecting = True
                registration = JobRegistration(dial=controller, spec=self._spec, code=self._code)
                threading.Thread(
                    target=self._stay_connected, args=[registration], daemon=True
                ).start()
            if new := [node for node in nodes if node not in self._asked]:
                self._asked.update(new)
                self._update_demand(nodes=self._demand.nodes + new)
                self._changed.wait_for(
                    lambda: self.supply.bindings.keys() >= {*new}, _ANSWER_SECONDS
                )
            waiting = [one for one in nodes if one in self._demand.nodes]
            return [self._launch_event(node) for node in waiting if node not in self._launched]

    def _launch_event(self, node: str) -> LaunchEvent:
        supply = self.supply
        if node not in supply.bindings and node not in supply.gone:
            return ev.NodeDelayed(node=node, reason=supply.shortage if self._link else _NO_GOVERNOR)
        self._launched.add(node)
        detail = f"on the cluster's {supply.bindings.get(node, 'node')}"
        return ev.NodeLaunched(node=node, machine=supply.machines.get(node, ""), detail=detail)

    def running(self) -> set[str]:
        return self._launched.intersection(self._demand.nodes) - self.supply.gone.keys()

    def why_gone(self, node: str) -> str:
        return self.supply.gone.get(node, "it was given back")

    def poll_status(self) -> ProviderStatus:
        # Not only the launched nodes, as one may join before its launch is seen.
        supply, mine = self.supply, set(self._demand.nodes)
        findings = [NodeFinding(node, "gone", why) for node, why in supply.gone.items()]
        findings += [
            NodeFinding(node, "release", recall.reason, recall.deadline)
            for node, recall in supply.recalls.items()
        ]
        return ProviderStatus([finding for finding in findings if finding.node in mine])

    def reboot(self, node: str) -> bool:
        return False  # the pool sees to its own machines

    def replace(self, nodes: Sequence[str]) -> None:
        with self._changed:
            found = self._demand.faulty | {node: self._removal_reasons(node) for node in nodes}
            bound = {node: found[node] for node in found if node in self.supply.bindings}
            self._update_demand(
                faulty={node: one for node, one in bound.items() if one and one.proven}
            )
            self.release(nodes)

    def release(self, nodes: Sequence[str]) -> None:
        with self._changed:
            self._update_demand(nodes=[node for node in self._demand.nodes if node not in nodes])

    def close(self) -> None:
        """With no governor, the next one ends what is left."""
        with self._changed:
            self._update_demand(nodes=[], closed=True)
            self._changed.wait_for(
                lambda: not (self._link and (self.supply.bindings or self.supply.cleaning)),
                _CLOSE_SECONDS,
            )

    def _update_demand(self, **changes: object) -> None:
        with self._changed:
            before, self._demand = self._demand, self._demand.model_copy(update=changes)
            if self._link and self._demand != before:
                with contextlib.suppress(OSError):  # it is sent again on the next connection
                    governor_socket.send(self._link, self._demand)

    def _stay_connected(self, registration: JobRegistration) -> None:
        while not self._demand.closed:
            with contextlib.suppress(OSError, ValidationError), governor_socket.connect() as link:
                self._exchange(link, registration)
            with self._changed:
                self._link = None
                self._changed.notify_all()
                self._changed.wait(_RECONNECT_SECONDS)

    def _exchange(self, link: socket.socket, registration: JobRegistration) -> None:
        with self._changed:
            governor_socket.send(link, registration)
            governor_socket.send(link, self._demand)
            self._link = link
        with link.makefile("rb") as lines:
            for supply in json_lines.decode_all(Supply, lines):
                with self._changed:
                    self.supply = supply
                    self._changed.notify_all()
