"""Simulated agents, all in this process, each with the real link to a real controller.

They answer every command at once, and report steps and vitals as often as real ones do. Lines on
stdin start and kill them, and lines on stdout say when all members have a generation's plan.
"""

import asyncio
import gc
import json
import os
import resource
import sys
import time

from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.protocol.vitals import RankVitals, StepTiming, WatchdogReport
from regrow.infra.agent.common.settings import AgentSettings
from regrow.infra.agent.link.controller_client import ControllerClient

RANKS = 8
_PACE = StepTiming(batches=1, batch_seconds=0.9, other_seconds=0.1, best_seconds=1)
_FINDINGS = msg.ProbeResults(
    probes=[ev.Probe(name="compute", passed=True, detail="")], platform="simulated", gpus=RANKS
)


class Swarm:
    def __init__(self) -> None:
        self.agents: dict[str, Agent] = {}
        self.generation, self.step = 0, 0
        self.assigned: set[str] = set()
        self.stepping = False

    def note_assigned(self, node: str, plan: msg.GenerationPlan) -> None:
        if plan.generation > self.generation:
            self.generation, self.assigned = plan.generation, set()
        self.assigned.add(node)
        if len(self.assigned) == plan.rendezvous.nodes:
            print(json.dumps({"generation": plan.generation, "time": time.time()}), flush=True)
            self.stepping = True

    async def obey(self) -> None:
        lines = asyncio.StreamReader(limit=2**24)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), sys.stdin
        )
        async for line in lines:
            request = json.loads(line)
            for node in request.get("start", ()):
                self.agents[node] = Agent(self, node, ControllerEndpoint(**request["controller"]))
                await asyncio.sleep(request["seconds_apart"])
            if request.get("kill"):
                self.stepping = False
                print(json.dumps({"killed": time.time()}), flush=True)
            for node in [*request.get("kill", ()), *request.get("release", ())]:
                if agent := self.agents.pop(node, None):
                    agent.die()
                    await asyncio.sleep(request.get("seconds_apart", 0))


class Agent:
    def __init__(self, swarm: Swarm, node: str, controller: ControllerEndpoint) -> None:
        self._swarm, self._node = swarm, node
        controller = controller.model_copy(update={"post": None})
        settings = AgentSettings(
            node=node, host="127.0.0.1", controller=controller, scratch="", kernel_log=""
        )
        self._client = ControllerClient(settings, self._answer)
        self._client.snapshot_address = msg.SnapshotAddress(node=node, host="127.0.0.1", port=1)
        self._assignment: msg.Assign | None = None
        self._restored_in = 0
        self._tasks = [
            asyncio.create_task(one) for one in (self._client.stay_connected(), self._run())
        ]

    def die(self) -> None:
        if self._client._connection:
            self._client._connection.transport.abort()
        for task in self._tasks:
            task.cancel()

    def _answer(self, call: msg.Call) -> None:
        send, reply, pids = self._client.send, msg.Reply(id=call.id), [*range(RANKS)]
        match command := call.command:
            case msg.Welcome():
                self._client.heartbeat_seconds = command.heartbeat_seconds
            case msg.OpenStore():
                reply = msg.Reply(id=call.id, store=msg.Address(host="127.0.0.1", port=1))
            case msg.Check():
                reply = msg.Reply(id=call.id, probe_results=_FINDINGS)
            case msg.Warm():
                send(ev.ScriptLoaded(node="", pids=pids, seconds=0))
            case msg.Assign():
                if not self._assignment:
                    send(ev.ScriptLoaded(node="", pids=pids, seconds=0))
                self._assignment, generation = command, command.plan.generation
                send(
                    ev.WorkersStarted(generation=generation, node="", pids=pids, reports_steps=True)
                )
                self._swarm.note_assigned(self._node, command.plan)
        if msg.wants_reply(command):
            send(reply)

    async def _run(self) -> None:
        """A step takes a second, and each node tells of its ranks once in that time."""
        swarm, send = self._swarm, self._client.send
        while True:
            await asyncio.sleep(1)
            if not (place := self._assignment):
                continue
            generation = place.plan.generation
            if place.node_rank == 0 and swarm.stepping and generation == swarm.generation:
                if self._restored_in < generation:
                    self._restored_in = generation
                    how = {"rung": "in-process", "reason": "simulated"}
                    send(ev.StateRestored(generation=generation, step=swarm.step, **how))
                swarm.step += 1
                send(msg.StepProgress(generation=generation, step=swarm.step, samples_per_step=1))
            watchdog = WatchdogReport(
                progress=swarm.step, done=swarm.step, looping=True, pace=_PACE
            )
            first = place.node_rank * RANKS
            ranks = [RankVitals(rank=first + local, watchdog=watchdog) for local in range(RANKS)]
            send(msg.Vitals(generation=generation, ranks=ranks))


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.disable()  # real agents do not pause together
    asyncio.new_event_loop().run_until_complete(Swarm().obey())
    os._exit(0)
