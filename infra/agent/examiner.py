"""The agent's side of a node's check: it forks the probes, and outlasts one that hangs."""

import asyncio
import contextlib
import itertools
import shutil
import signal
from collections.abc import Coroutine
from typing import Any, Literal

from regrow.core import events as ev
from regrow.core import grading, nccl_links
from regrow.core import messages as msg
from regrow.core.check_spec import CheckSpec
from regrow.core.text import Redactor
from regrow.core.units import format_seconds
from regrow.infra.agent import probes
from regrow.infra.agent.children import Template
from regrow.infra.agent.link_probes import BYTES, COLLECTIVE_SECONDS, Link
from regrow.infra.agent.nccl_probes import MEETING_SECONDS, AllReduce
from regrow.infra.agent.program_probes import Diag
from regrow.infra.agent.runner import Errand

NODE_VARIABLE = "REGROW_NODE"
# On top of the time that a probe is meant to take. Opening CUDA on eight GPUs is slow.
_SLACK_SECONDS = 90.0
_LINK_LIMITS = {"collective": 2 * COLLECTIVE_SECONDS, "nccl": 8 * COLLECTIVE_SECONDS}
_MEASURE_SECONDS, _MEASURE_AGAIN_SECONDS = 0.03, 1.0
_OWN_NCCL_SECONDS = 2 * COLLECTIVE_SECONDS
# After a fault the workers get this long to free their GPUs, and the probes take little of them.
_FREEING_SECONDS = 3.0
_AFTER_FAULT_BYTES = 8 * 2**20


class Examiner:
    """Each part of a check has a process of its own, so that one which hangs costs no other."""

    def __init__(
        self, template: Template, spec: CheckSpec, node: str, scratch: str, dedicated: bool
    ) -> None:
        self.secrets: dict[str, str] = {}
        self._template = template
        self._spec = spec
        self._node = node
        self._machine = probes.Machine(spec=spec, scratch=scratch, dedicated=dedicated)
        self._current: dict[str, asyncio.Task[msg.Findings]] = {}

    async def check(self, order: msg.Check) -> msg.Findings:
        return await self._alone("check", self._check(order))

    async def probe_links(self, order: msg.ProbeLinks, left: asyncio.Event) -> msg.Findings:
        """`left` is set once the workers have left their generation."""
        return await self._alone("links", self._probe_links(order, left))

    def end_link_probes(self) -> None:
        """A new generation needs the GPUs' memory."""
        if probing := self._current.get("links"):
            probing.cancel()

    async def _alone(self, kind: str, probing: Coroutine[Any, Any, msg.Findings]) -> msg.Findings:
        # The controller has given up on the last, and the two would spoil each other.
        if last := self._current.get(kind):
            last.cancel()
        work = self._current[kind] = asyncio.create_task(probing)
        await asyncio.wait([work])
        if work.cancelled():
            return msg.Findings(probes=[grading.doubtful("agent", "a later check took over")])
        found, redact = work.result(), Redactor(self.secrets.values())
        shown = [grading.fit_to_show(probe, redact) for probe in found.probes]
        return found.model_copy(update={"probes": shown})

    async def _check(self, order: msg.Check) -> msg.Findings:
        links = await self._link(order, "collective")  # first, as the peer is waiting
        if order.nccl and links[0].passed:
            links += await self._link(order, "nccl")
        if not order.on_trial:
            return msg.Findings(probes=links)
        dedicated = self._machine.dedicated
        longest = self._spec.stress_seconds(dedicated=dedicated, gpus=1)
        own = await self._probe("compute", self._machine, longest + _SLACK_SECONDS)
        found = [*own.probes, *links]
        if dedicated and own.gpus:
            found += await self._own_nccl(order, own.gpus)
        installed = shutil.which("dcgmi") is not None
        if level := self._spec.diag_level(dedicated=dedicated, installed=installed):
            diag = Diag(level=level)
            found += (await self._probe("dcgm", diag, diag.timeout + _SLACK_SECONDS)).probes
        for probe in self._spec.probes:
            found += (await self._probe(probe.name, probe, probe.timeout + _SLACK_SECONDS)).probes
        return own.model_copy(update={"probes": found})

    async def _link(self, order: msg.Check, name: Literal["collective", "nccl"]) -> list[ev.Probe]:
        seconds = _MEASURE_AGAIN_SECONDS if order.again else _MEASURE_SECONDS
        halves = [Link(name=name, store=order.store, rank=r, seconds=seconds) for r in order.ranks]
        found = await asyncio.gather(
            *(self._probe(name, one, _LINK_LIMITS[name]) for one in halves)
        )
        return list(found[0].probes)

    async def _own_nccl(self, order: msg.Check, gpus: int) -> list[ev.Probe]:
        """It needs no peer, so it also tries the node that replaces one in a running job."""
        first = AllReduce(
            name="nccl-local",
            store=order.store,
            group=f"local {self._node}",
            rank=0,
            ranks=gpus,
            gpu=0,
            size=BYTES["nccl"],
            seconds=_MEASURE_AGAIN_SECONDS if order.again else _MEASURE_SECONDS,
            limit=_OWN_NCCL_SECONDS,
        )
        found = await self._all_reduce(_among_own_gpus(first)) if gpus > 1 else []
        if (found and not order.several_nodes) or not self._spec.nccl_network:
            return found
        forced = {"name": "nccl-network", "group": f"network {self._node}", "over_network": True}
        second = first.model_copy(update=forced | {"needs_fabric": order.several_nodes})
        return found + await self._all_reduce(_among_own_gpus(second))

    async def _probe_links(self, order: msg.ProbeLinks, left: asyncio.Event) -> msg.Findings:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(left.wait(), _FREEING_SECONDS)
        own = AllReduce(
            name=nccl_links.OWN_GPUS,
            store=order.store,
            group=self._node,
            rank=0,
            ranks=order.gpus,
            gpu=0,
            size=_AFTER_FAULT_BYTES,
            limit=nccl_links.PROBE_SECONDS,
        )
        parts = _among_own_gpus(own) if order.gpus > 1 else []
        for peer, gpu in itertools.product(order.peers, range(order.gpus)):
            pair = sorted([self._node, peer])
            place = {"group": f"{pair} {gpu}", "rank": pair.index(self._node), "ranks": 2}
            parts.append(own.model_copy(update=place | {"name": peer, "gpu": gpu}))
        return msg.Findings(probes=await self._all_reduce(parts))

    async def _all_reduce(self, parts: list[AllReduce]) -> list[ev.Probe]:
        """All at once. Of those that share a name, the one that says the least for the node."""
        found = await asyncio.gather(
            *(self._probe(one.name, one, 2 * MEETING_SECONDS + one.limit) for one in parts)
        )
        return grading.worst_by_name([probe for one in found for probe in one.probes])

    async def _probe(self, name: str, assignment: probes.Assignment, limit: float) -> msg.Findings:
        environment = self.secrets | {NODE_VARIABLE: self._node}
        child = self._template.fork(Errand(probe=assignment, environment=environment))
        heard: list[msg.WorkerMessage] = []
        child.on_message = heard.append
        try:
            await asyncio.wait([child.exit_code], timeout=limit)
        finally:
            child.signal(signal.SIGKILL)  # not waited for: in a stuck driver it may never end
        if heard and isinstance(heard[0], msg.Findings):
            return heard[0]
        if child.exit_code.done():
            what = f"{grading.ending(child.exit_code.result())} and no result"
        else:
            what = f"did not finish in {format_seconds(limit)}"
        return msg.Findings(probes=[grading.doubtful(name, "\n".join([what, *child.tail]))])


def _among_own_gpus(probe: AllReduce) -> list[AllReduce]:
    return [probe.model_copy(update={"rank": gpu, "gpu": gpu}) for gpu in range(probe.ranks)]
