"""Machines, which outlive any controller, and one controller's unreliable client for them."""

import math

from regrow.core.health.provider_status import NodeFinding, ProviderStatus
from regrow.core.job import events as ev
from regrow.infra.providers.base import ProviderError
from simulation.agent import Agent
from simulation.clock import sleep


class Cloud:
    def __init__(self, world):
        self._world = world
        self.machines = {}  # those that run, each with its agent
        self.started, self.warnings = set(), {}
        self.orphans = set()  # started by a request that its controller's successor has overtaken
        self.errors = []  # for the next calls
        self.full_until, self.next_is_bad = 0.0, False
        self.room = math.inf  # for so many machines

    def start(self, node, endpoint):
        self.started.add(node)
        self.machines[node] = Agent(self._world, node, endpoint, healthy=not self.next_is_bad)
        self._world.fired["bad machine"] += self.next_is_bad
        self.next_is_bad = False

    def reboot(self, node):
        if old := self.machines.get(node):
            old.die()
            self.warnings.pop(node, None)
            self.machines[node] = Agent(self._world, node, old.endpoint, healthy=old.healthy)
        return bool(old)

    def end(self, node):
        if agent := self.machines.pop(node, None):
            agent.die()

    def end_all(self):
        for node in list(self.machines):
            self.end(node)


class Provider:
    """It gives back only the nodes that it has been told of, so that a forgotten one shows."""

    controller_host, poll_seconds = "controller", 0.5

    def __init__(self, process):
        self._process, self._world, self._cloud = process, process.world, process.world.cloud
        self._held, self._closed = {}, False

    def _request(self, name, work, *args):
        world, errors = self._world, self._cloud.errors
        sleep(world.random.random() * 0.2)
        error = errors.pop() if errors else None
        self._process.fault_point("before a request")
        answer = None if error == "fails" else work(*args)
        self._process.fault_point("after a request")
        sleep(world.random.random() * 0.2)
        if error:
            world.fired[f"{name} {error}"] += 1
            raise ProviderError(f"{name} {error}")
        return answer

    def adopt(self, machines, _endpoint):
        self._held |= machines

    def acquire(self, nodes, endpoint):
        return self._request("acquire", self._start, nodes, endpoint) if nodes else []

    def _start(self, nodes, endpoint):
        news, cloud = [], self._cloud
        for node in [] if self._closed else nodes:
            self._held[node] = node
            is_full = self._world.clock.now < cloud.full_until or len(cloud.machines) >= cloud.room
            if node not in cloud.started and is_full:
                self._world.fired["no capacity"] += 1
                news.append(ev.NodeDelayed(node=node, reason="no capacity"))
                continue
            if node not in cloud.started:
                cloud.start(node, endpoint)
                cloud.orphans |= {node} if self._process.journal.superseded else set()
            news.append(ev.NodeLaunched(node=node, machine=node))
        return news

    def running(self):
        return self._held.keys() & self._cloud.machines.keys()

    def why_gone(self, _node):
        return "it has ended"

    def poll_status(self):
        cloud = self._cloud
        held = [node for node in self._held if node in cloud.started]
        verdicts = {n: cloud.warnings.get(n) if n in cloud.machines else "gone" for n in held}
        return ProviderStatus(
            [NodeFinding(node, one, one) for node, one in verdicts.items() if one]
        )

    def reboot(self, node):
        return bool(self._world.spec.remote) and self._request("reboot", self._cloud.reboot, node)

    def release(self, nodes):
        if nodes:
            self._request("release", self._end, nodes)

    replace = release

    def _end(self, nodes):
        for node in nodes:
            self._cloud.end(node)
            self._held.pop(node, None)

    def close(self):
        self._closed = True
        self.release(list(self._held))
