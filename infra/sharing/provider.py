"""The provider of a submitted job. Its machines are the nodes that the governor grants it."""

import contextlib
import socket
import threading
from collections.abc import Sequence

from pydantic import ValidationError

from regrow.core import events as ev
from regrow.core import json_lines
from regrow.core.messages import Dial
from regrow.core.sharing.leases import Demand, Introduction, Supply
from regrow.core.spec import JobSpec
from regrow.core.survey import Finding, Survey
from regrow.infra.providers.base import Grievances, Launch
from regrow.infra.sharing import desk

_RECONNECT_SECONDS = 0.2
_ANSWER_SECONDS = 0.3
_CLOSE_SECONDS = 10.0
_NO_GOVERNOR = "the cluster's governor is not running"


class PooledProvider:
    """Sends the governor a job's demand for nodes, and reports the supply that it gets."""

    poll_seconds = 0.05

    def __init__(
        self, spec: JobSpec, controller_host: str, code: str | None, removal_reasons: Grievances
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

    def aim_for(self, most: int) -> None:
        """Tell the governor how many nodes the job could use."""
        self._update_demand(most=most)

    def acquire(self, nodes: Sequence[str], controller: Dial) -> list[Launch]:
        with self._changed:
            if self._demand.closed:
                return []
            if not self._connecting:
                self._connecting = True
                introduction = Introduction(dial=controller, spec=self._spec, code=self._code)
                threading.Thread(
                    target=self._stay_connected, args=[introduction], daemon=True
                ).start()
            if new := [node for node in nodes if node not in self._asked]:
                self._asked.update(new)
                self._update_demand(nodes=self._demand.nodes + new)
                self._changed.wait_for(lambda: self.supply.seats.keys() >= {*new}, _ANSWER_SECONDS)
            waiting = [one for one in nodes if one in self._demand.nodes]
            return [self._launch_event(node) for node in waiting if node not in self._launched]

    def _launch_event(self, node: str) -> Launch:
        supply = self.supply
        if node not in supply.seats and node not in supply.gone:
            return ev.NodeDelayed(node=node, reason=supply.shortage if self._link else _NO_GOVERNOR)
        self._launched.add(node)
        detail = f"on the cluster's {supply.seats.get(node, 'node')}"
        return ev.NodeLaunched(node=node, machine=supply.machines.get(node, ""), detail=detail)

    def running(self) -> set[str]:
        return self._launched.intersection(self._demand.nodes) - self.supply.gone.keys()

    def why_gone(self, node: str) -> str:
        return self.supply.gone.get(node, "it was given back")

    def poll_status(self) -> Survey:
        # Not only the launched nodes, as one may join before its launch is seen.
        supply, mine = self.supply, set(self._demand.nodes)
        findings = [Finding(node, "gone", why) for node, why in supply.gone.items()]
        findings += [
            Finding(node, "release", recall.reason, recall.deadline)
            for node, recall in supply.recalls.items()
        ]
        return Survey([finding for finding in findings if finding.node in mine])

    def reboot(self, node: str) -> bool:
        return False  # the pool sees to its own machines

    def replace(self, nodes: Sequence[str]) -> None:
        with self._changed:
            found = self._demand.faulty | {node: self._removal_reasons(node) for node in nodes}
            bound = {node: found[node] for node in found if node in self.supply.seats}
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
                lambda: not (self._link and (self.supply.seats or self.supply.clearing)),
                _CLOSE_SECONDS,
            )

    def _update_demand(self, **changes: object) -> None:
        with self._changed:
            before, self._demand = self._demand, self._demand.model_copy(update=changes)
            if self._link and self._demand != before:
                with contextlib.suppress(OSError):  # it is sent again on the next connection
                    desk.send(self._link, self._demand)

    def _stay_connected(self, introduction: Introduction) -> None:
        while not self._demand.closed:
            with contextlib.suppress(OSError, ValidationError), desk.connect() as link:
                self._exchange(link, introduction)
            with self._changed:
                self._link = None
                self._changed.notify_all()
                self._changed.wait(_RECONNECT_SECONDS)

    def _exchange(self, link: socket.socket, introduction: Introduction) -> None:
        with self._changed:
            desk.send(link, introduction)
            desk.send(link, self._demand)
            self._link = link
        with link.makefile("rb") as lines:
            for supply in json_lines.decode_all(Supply, lines):
                with self._changed:
                    self.supply = supply
                    self._changed.notify_all()
