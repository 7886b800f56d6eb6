"""Finds hung ranks, stragglers and network partitions. Only its conclusions are journaled."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from regrow.core.common.units import count, format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.health import hangs, partitions, stragglers
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.protocol.vitals import RankVitals
from regrow.infra.controller.link_prober import LinkProber

_FRESH_SECONDS = 2.0
_CHECK_SECONDS = 0.2
_CPU_SHARE = 0.02  # of a core, however many ranks there are
_REPLY_SECONDS = 2.0


class HealthMonitor:
    """Keeps each node's latest health report and judges them together, in the server's thread."""

    def __init__(
        self, spec: JobSpec, call: Callable[[str, msg.Command], Future[msg.Reply]]
    ) -> None:
        self.probe_addresses: dict[str, msg.Address] = {}
        self._spec = spec
        self._call = call
        self._prober = LinkProber(call)
        self._reports: dict[str, tuple[float, msg.Vitals]] = {}
        self._unheard: set[str] = set()
        self._next_check = self._next_round = self._round_ends = 0.0
        self._round_of = 0
        self._peers_tried: dict[str, list[str]] = {}
        self._replies: dict[str, Future[msg.Reply]] = {}

    def add_report(self, node: str, report: msg.Vitals) -> None:
        """Keep a node's latest health report."""
        self._reports[node] = time.monotonic(), report

    def forget(self, node: str) -> None:
        """Drop a node's health report."""
        self._reports.pop(node, None)

    def check(self, state: JobState, step_seconds: float) -> list[ev.Event]:
        """Return events for any hang, straggler, partition or broken NCCL link found by now."""
        if found := self._end_round(state) or self._prober.poll(state):
            return found
        if (now := time.monotonic()) < self._next_check:
            return []
        began, ranks = time.thread_time(), self._ranks(state, now)
        due = not self._replies and now > self._next_round
        if due and partitions.is_stuck(state, self._spec, ranks, step_seconds):
            self._begin_round(state, now + min((one.stalled for one in ranks), default=0) / 10)
        paces = {one.rank: one.watchdog.pace for one in ranks if one.watchdog and one.watchdog.pace}
        event = hangs.judge(state, self._spec, ranks, step_seconds)
        event = event or stragglers.judge(state, self._spec, paces, step_seconds)
        self._next_check = now + max(_CHECK_SECONDS, (time.thread_time() - began) / _CPU_SHARE)
        return [event] if event else []

    def connectivity_notices(
        self, state: JobState, unheard: Mapping[str, float]
    ) -> list[ev.Notice]:
        """Return notices of nodes that only their peers' steps show to be alive, or are back."""
        limit = 1.5 * self._spec.recovery.heartbeat_timeout
        before, self._unheard = (
            self._unheard,
            {n for n, seconds in unheard.items() if seconds > limit},
        )
        gone, back = sorted(self._unheard - before), sorted((before - self._unheard) & {*unheard})
        reasons = []
        if gone:
            waited = format_seconds(unheard[gone[0]])
            reasons.append(
                f"{gone[0]} has not reached the controller for {waited}, but steps go on, so it "
                f"stays for as long as they do{_others(gone)}"
            )
        if back:
            reasons.append(f"{back[0]} is in touch again{_others(back)}")
        return [ev.Notice(reason=reason) for reason in reasons]

    def _ranks(self, state: JobState, now: float) -> list[RankVitals]:
        """Return the ranks' reports, or none if a node's is stale, as that one may be at fault."""
        generation, ranks = state.generation, []
        over = generation.finished
        if not (generation.dismissed and over):  # after that, they are past the function
            over |= generation.returned
        for node in state.members if state.running else ():
            if over and over.issuperset(state.ranks_of(node)):
                continue
            received, report = self._reports.get(node, (0.0, None))
            if (
                not report
                or report.generation != generation.number
                or now > received + _FRESH_SECONDS
            ):
                return []
            ranks += [one for one in report.ranks if one.rank not in over]
        return ranks

    def _begin_round(self, state: JobState, next_round: float) -> None:
        """Have the nodes try to connect to each other, to find a network partition."""
        nodes = [
            one.id
            for one in state.nodes_with("joined", "admitted")
            if one.id in self.probe_addresses
        ]
        seconds = partitions.probe_seconds(self._spec)
        self._peers_tried, self._round_of = (
            partitions.peers_to_probe(nodes),
            state.generation.number,
        )
        self._round_ends = time.monotonic() + seconds + _REPLY_SECONDS
        self._next_round = next_round + seconds
        for node, peers in self._peers_tried.items():
            command = msg.ProbePeers(
                peers={peer: self.probe_addresses[peer] for peer in peers}, seconds=seconds
            )
            self._replies[node] = self._call(node, command)

    def _end_round(self, state: JobState) -> list[ev.Event]:
        done = {node: one for node, one in self._replies.items() if one.done()}
        if not self._replies or (
            len(done) < len(self._replies) and time.monotonic() < self._round_ends
        ):
            return []
        self._replies = {}
        replies = {node: one.result() for node, one in done.items() if not one.exception()}
        reached = {node: reply.reached for node, reply in replies.items() if not reply.error}
        ranks = self._ranks(state, time.monotonic())
        if self._round_of != state.generation.number or not partitions.is_stuck(
            state, self._spec, ranks, 0
        ):
            return []
        return partitions.judge(state, self._spec, self._peers_tried, reached)


def _others(nodes: list[str]) -> str:
    return f". The same goes for {count(len(nodes) - 1, 'other node')}" if nodes[1:] else ""
