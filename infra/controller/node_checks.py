"""Runs the health checks of the nodes that have joined, in parallel, and records their results."""

import math
import time
import uuid
from concurrent.futures import Future

from regrow.core.health import admission, grading
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import scaling
from regrow.infra.controller.controller import Controller

_POLL_SECONDS = 0.25
# A job's first nodes have only each other to be compared with, so the quickest wait this long.
_PEER_WAIT_SECONDS = 5.0
# A job that has enough nodes to start waits this long for the checks of its spares.
_SPARE_WAIT_SECONDS = 10.0
_LARGE_BATCH = 4


class NodeChecker:
    """Checks new nodes in pairs, and admits or rejects each."""

    def __init__(self, job: Controller) -> None:
        self._job = job
        self._running: list[_PairCheck] = []
        self.seen: dict[str, None] = {}  # the nodes that it has begun to check
        self._unjudged: dict[str, float] = {}  # since when

    def run(self) -> None:
        """Check nodes until none is waiting, or the job can start without those that are."""
        job, leave_at = self._job, math.inf
        blocks_start = not self._can_start(job.state)
        while not job.state.closing:
            for check in self._running:
                self._unjudged |= dict.fromkeys(check.advance(), time.monotonic())
            self._running = [check for check in self._running if check.busy]
            self._judge()
            state = job.state
            # One task checks a large batch of new nodes, however far apart they arrive.
            batch = (state.members or state.waiting) and len(
                state.nodes_with("requested")
            ) >= _LARGE_BATCH
            if not (self._any_candidate() or batch or admission.pairs_to_check(state)):
                return
            if blocks_start and self._can_start(state):
                if time.monotonic() > leave_at:
                    return  # the rest are checked again, during training
                leave_at = min(leave_at, time.monotonic() + _SPARE_WAIT_SECONDS)
            busy = set(self._unjudged).union(*(check.busy for check in self._running))
            pairs = admission.pairs_due(state, busy, time.time())
            for pair in pairs:
                self._running.append(check := _PairCheck(job, pair))
                self.seen |= dict.fromkeys(node for node in pair if node in check.candidates)
            self._wait(state)

    def _wait(self, seen: JobState) -> None:
        def has_changed(state: JobState) -> bool:
            return state is not seen or any(check.has_reply for check in self._running)

        self._job.wait_for(has_changed, _POLL_SECONDS)

    def _can_start(self, state: JobState) -> bool:
        enough = len(state.usable_nodes()) >= scaling.next_size(state, self._job.spec)
        return enough and not state.members

    def _any_candidate(self) -> bool:
        return any(check.busy & check.candidates for check in self._running)

    def _judge(self) -> None:
        job = self._job
        waited = time.monotonic() - min(self._unjudged.values(), default=math.inf)
        if (
            job.state.nodes_with("admitted")
            or not self._any_candidate()
            or waited > _PEER_WAIT_SECONDS
        ):
            self._unjudged.clear()
            while job.decide(lambda state: admission.judge_checks(state, job.spec)):
                pass


class _PairCheck:
    """One pair's check. Each node's result counts as it arrives, however long the other takes."""

    def __init__(self, job: Controller, pair: admission.NodePair) -> None:
        self._job = job
        self._pair = pair
        self._before = {node: job.state.nodes[node] for node in pair}
        self.candidates = {node for node, seen in self._before.items() if seen.status == "joined"}
        # One may have come back with the workers of an old generation.
        for node in sorted(self.candidates):
            job.call(node, msg.Halt(grace_seconds=0))
        self._opening = job.call(pair.node, msg.OpenStore(purpose=f"check {uuid.uuid4().hex}"))
        self._replies: dict[str, Future[msg.Reply]] = {pair.node: self._opening}

    @property
    def busy(self) -> set[str]:
        return set(self._pair if self._opening in self._replies.values() else self._replies)

    @property
    def has_reply(self) -> bool:
        return any(reply.done() for reply in self._replies.values())

    def advance(self) -> list[str]:
        """Take the next step, and return the nodes whose results have just arrived."""
        done = {node: reply for node, reply in self._replies.items() if reply.done()}
        if any(reply.exception() for reply in done.values()):
            self._replies.clear()  # one was lost. The other gets a new peer, and is not blamed
            return []
        if self._opening in done.values() and (store := self._opening.result().store):
            self._begin(store)
            return []
        for node, reply in done.items():
            del self._replies[node]
            if node in self.candidates:
                self._record(node, reply.result())
        return [node for node in done if node in self.candidates]

    def _begin(self, store: msg.Address) -> None:
        job, pair = self._job, self._pair
        for node in self._before:
            command = msg.Check(
                store=store,
                ranks=[rank for rank, holder in enumerate(pair) if holder == node],
                self_test=node in self.candidates,
                nccl=admission.tries_nccl(job.state, job.spec, pair) and not {*pair} & {*job.lent},
                several_nodes=scaling.sizes(job.spec)[-1] > 1,
                again=any(seen.checks for seen in self._before.values()),
            )
            self._replies[node] = job.call(node, command)

    def _record(self, node: str, reply: msg.Reply) -> None:
        job, pair = self._job, self._pair
        nothing = grading.doubtful("agent", reply.error or "gave no findings")
        found = reply.probe_results or msg.ProbeResults(probes=[nothing])
        checked = ev.NodeChecked(
            node=node,
            peer=pair.peer if node == pair.node else pair.node,
            probes=found.probes,
            platform=found.platform,
            gpus=found.gpus,
        )

        def unless_outdated(state: JobState) -> ev.Event | None:
            is_current = state.nodes[node] == self._before[node]
            return admission.graded(state, job.spec, checked) if is_current else None

        job.decide(lambda state: admission.plugin_warning(state, checked))
        job.decide(unless_outdated)
