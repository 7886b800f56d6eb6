"""Runs a node's health probes in forked children, each with a time limit."""

import asyncio
import contextlib
import itertools
import logging
import shutil
import signal
from collections.abc import Coroutine
from typing import Any, Literal

from regrow.core.common.text import Redactor
from regrow.core.common.units import format_seconds
from regrow.core.config.check_spec import CheckSpec
from regrow.core.health import grading, nccl_links
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.agent.probes import machine_probes
from regrow.infra.agent.probes.link_probes import BYTES, COLLECTIVE_SECONDS, PairProbe
from regrow.infra.agent.probes.nccl_probes import RENDEZVOUS_SECONDS, NcclProbe
from regrow.infra.agent.probes.program_probes import DcgmProbe
from regrow.infra.agent.workers.child_main import ChildSpec
from regrow.infra.agent.workers.fork_server import ForkServer

NODE_VARIABLE = "REGROW_NODE"
# On top of the time that a probe is meant to take. Opening CUDA on eight GPUs is slow.
_SLACK_SECONDS = 90.0
_LINK_LIMITS = {"collective": 2 * COLLECTIVE_SECONDS, "nccl": 8 * COLLECTIVE_SECONDS}
_MEASURE_SECONDS, _REMEASURE_SECONDS = 0.03, 1.0
_OWN_NCCL_SECONDS = 2 * COLLECTIVE_SECONDS
# After a fault the workers get this long to free their GPUs, and the probes take little of them.
_FREEING_SECONDS = 3.0
_AFTER_FAULT_BYTES = 8 * 2**20
_LOG = logging.getLogger(__name__)


class ProbeRunner:
    """Runs each probe in a process of its own, so that one that hangs holds up no other."""

    def __init__(
        self, fork_server: ForkServer, spec: CheckSpec, node: str, scratch: str, dedicated: bool
    ) -> None:
        self.secrets: dict[str, str] = {}
        self._fork_server = fork_server
        self._spec = spec
        self._node = node
        self._machine = machine_probes.MachineProbe(spec=spec, scratch=scratch, dedicated=dedicated)
        self._current: dict[str, asyncio.Task[msg.ProbeResults]] = {}

    async def check(self, command: msg.Check) -> msg.ProbeResults:
        """Test the link to the paired node and, for a node that is joining, the machine itself."""
        return await self._run_exclusively("check", self._check(command))

    async def probe_links(self, command: msg.ProbeLinks, left: asyncio.Event) -> msg.ProbeResults:
        """Test NCCL links after a fault.

        `left` is set once the workers have left their generation.
        """
        return await self._run_exclusively("links", self._probe_links(command, left))

    def end_link_probes(self) -> None:
        """Cancel the link probes, as a new generation needs the GPUs' memory."""
        if probing := self._current.get("links"):
            probing.cancel()

    async def _run_exclusively(
        self, kind: str, probing: Coroutine[Any, Any, msg.ProbeResults]
    ) -> msg.ProbeResults:
        # The controller has given up on the last run, and the two would disturb each other.
        if last := self._current.get(kind):
            last.cancel()
        work = self._current[kind] = asyncio.create_task(probing)
        await asyncio.wait([work])
        if work.cancelled():
            return msg.ProbeResults(probes=[grading.doubtful("agent", "a later check took over")])
        found, redact = work.result(), Redactor(self.secrets.values())
        shown = [grading.for_display(probe, redact) for probe in found.probes]
        for probe in shown:
            _LOG.debug("Probe %s is %s: %s", probe.name, probe.result, probe.detail)
        return found.model_copy(update={"probes": shown})

    async def _check(self, command: msg.Check) -> msg.ProbeResults:
        links = await self._link(command, "collective")  # first, as the peer is waiting
        if command.nccl and links[0].passed:
            links += await self._link(command, "nccl")
        if not command.self_test:
            return msg.ProbeResults(probes=links)
        dedicated = self._machine.dedicated
        longest = self._spec.stress_seconds(dedicated=dedicated, gpus=1)
        own = await self._probe("compute", self._machine, longest + _SLACK_SECONDS)
        found = [*own.probes, *links]
        if dedicated and own.gpus:
            found += await self._own_nccl(command, own.gpus)
        installed = shutil.which("dcgmi") is not None
        if level := self._spec.diag_level(dedicated=dedicated, installed=installed):
            diag = DcgmProbe(level=level)
            found += (await self._probe("dcgm", diag, diag.timeout + _SLACK_SECONDS)).probes
        for probe in self._spec.probes:
            found += (await self._probe(probe.name, probe, probe.timeout + _SLACK_SECONDS)).probes
        return own.model_copy(update={"probes": found})

    async def _link(
        self, command: msg.Check, name: Literal["collective", "nccl"]
    ) -> list[ev.Probe]:
        seconds = _REMEASURE_SECONDS if command.again else _MEASURE_SECONDS
        halves = [
            PairProbe(name=name, store=command.store, rank=r, seconds=seconds)
            for r in command.ranks
        ]
        found = await asyncio.gather(
            *(self._probe(name, one, _LINK_LIMITS[name]) for one in halves)
        )
        return list(found[0].probes)

    async def _own_nccl(self, command: msg.Check, gpus: int) -> list[ev.Probe]:
        """Test NCCL with no peer, so that a replacement node in a running job is also tested."""
        first = NcclProbe(
            name="nccl-local",
            store=command.store,
            group=f"local {self._node}",
            rank=0,
            ranks=gpus,
            gpu=0,
            size=BYTES["nccl"],
            seconds=_REMEASURE_SECONDS if command.again else _MEASURE_SECONDS,
            limit=_OWN_NCCL_SECONDS,
        )
        found = await self._all_reduce(_among_own_gpus(first)) if gpus > 1 else []
        if (found and not command.several_nodes) or not self._spec.nccl_network:
            return found
        forced = {"name": "nccl-network", "group": f"network {self._node}", "over_network": True}
        second = first.model_copy(update=forced | {"needs_fabric": command.several_nodes})
        return found + await self._all_reduce(_among_own_gpus(second))

    async def _probe_links(self, command: msg.ProbeLinks, left: asyncio.Event) -> msg.ProbeResults:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(left.wait(), _FREEING_SECONDS)
        own = NcclProbe(
            name=nccl_links.OWN_GPUS,
            store=command.store,
            group=self._node,
            rank=0,
            ranks=command.gpus,
            gpu=0,
            size=_AFTER_FAULT_BYTES,
            limit=nccl_links.PROBE_SECONDS,
        )
        parts = _among_own_gpus(own) if command.gpus > 1 else []
        for peer, gpu in itertools.product(command.peers, range(command.gpus)):
            pair = sorted([self._node, peer])
            position = {"group": f"{pair} {gpu}", "rank": pair.index(self._node), "ranks": 2}
            parts.append(own.model_copy(update=position | {"name": peer, "gpu": gpu}))
        return msg.ProbeResults(probes=await self._all_reduce(parts))

    async def _all_reduce(self, parts: list[NcclProbe]) -> list[ev.Probe]:
        """Run all at once, and keep the worst result of each name."""
        found = await asyncio.gather(
            *(self._probe(one.name, one, 2 * RENDEZVOUS_SECONDS + one.limit) for one in parts)
        )
        return grading.worst_by_name([probe for one in found for probe in one.probes])

    async def _probe(
        self, name: str, spec: machine_probes.ProbeSpec, limit: float
    ) -> msg.ProbeResults:
        environment = self.secrets | {NODE_VARIABLE: self._node}
        child = self._fork_server.fork(ChildSpec(probe=spec, environment=environment))
        received: list[msg.WorkerMessage] = []
        child.on_message = received.append
        try:
            await asyncio.wait([child.exit_code], timeout=limit)
        finally:
            child.signal(signal.SIGKILL)  # not waited for: in a stuck driver it may never end
        if received and isinstance(received[0], msg.ProbeResults):
            return received[0]
        if child.exit_code.done():
            what = f"{grading.describe_exit(child.exit_code.result())} and no result"
        else:
            what = f"did not finish in {format_seconds(limit)}"
        return msg.ProbeResults(probes=[grading.doubtful(name, "\n".join([what, *child.tail]))])


def _among_own_gpus(probe: NcclProbe) -> list[NcclProbe]:
    return [probe.model_copy(update={"rank": gpu, "gpu": gpu}) for gpu in range(probe.ranks)]
