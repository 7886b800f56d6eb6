"""Has the nodes probe NCCL when a diagnosis waits for that, and collects what they find."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future

from regrow.core.health import nccl_links
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import diagnosis


class LinkProber:
    """Runs NCCL probes between neighbouring nodes, to find which one is cut off."""

    def __init__(self, call: Callable[[str, msg.Command], Future[msg.Reply]]) -> None:
        self._call = call
        self._generation, self._begin_at = 0, 0.0
        self._earlier: nccl_links.Results | None = None
        self._opening: Future[msg.Reply] | None = None
        self._replies: dict[str, Future[msg.Reply]] = {}

    def poll(self, state: JobState) -> list[ev.Event]:
        """Advance the probes and return their verdict.

        It never blocks, as the server's thread calls it.
        """
        if not diagnosis.awaits_link_probes(state) or nccl_links.awaits_tiebreaker(state):
            return []
        if self._generation != state.generation.number:
            self._generation, self._opening, self._earlier = state.generation.number, None, None
            # The report of a killed worker often comes just after the errors of its peers.
            self._begin_at = time.monotonic() + diagnosis.SETTLE_SECONDS
        if time.monotonic() < self._begin_at:
            return []
        if not self._opening:
            opening = msg.OpenStore(purpose=f"links {uuid.uuid4().hex}")
            self._opening, self._replies = self._call(state.members[0], opening), {}
        if not all(reply.done() for reply in (self._opening, *self._replies.values())):
            return []
        if not self._replies and (store := _answer(self._opening).store):
            self._begin(state, store)
            return []
        self._opening = None
        found = {node: _probes(self._replies.get(node)) for node in self._replies or state.members}
        earlier, self._earlier = self._earlier, found
        return nccl_links.judge(state, found, earlier)

    def _begin(self, state: JobState, store: msg.Address) -> None:
        for node, peers in nccl_links.neighbours(nccl_links.ring_of(state)).items():
            command = msg.ProbeLinks(
                store=store,
                peers=peers,
                gpus=min(state.generation.procs_per_node, state.membership.gpus_per_node or 1),
                halt=node in state.members and not state.adapter.reentrant,
            )
            self._replies[node] = self._call(node, command)


def _answer(reply: Future[msg.Reply]) -> msg.Reply:
    return msg.Reply() if reply.exception() else reply.result()


def _probes(reply: Future[msg.Reply] | None) -> dict[str, ev.Probe]:
    findings = _answer(reply).probe_results if reply else None
    return {probe.name: probe for probe in findings.probes} if findings else {}
