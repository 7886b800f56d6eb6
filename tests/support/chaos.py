"""Random faults in one running job. Each is real, and the job is told of none."""

import contextlib
import json
import math
import os
import random
import signal
import time
from collections import Counter
from typing import NamedTuple

import psutil

from harness import PATIENCE_SECONDS
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.job.status import role_of
from regrow.infra.jobs import drills, resizing
from regrow.infra.state import journal, live_progress
from regrow.infra.state.home import JobFolder, replace_file
from regrow.infra.system import processes

SIZES, USUAL_SIZE = (2, 3, 4), 3
# Those that wait for no timeout come most often.
_WEIGHTS = {
    **{"kill-worker": 7, "kill-node": 7, "in-a-recovery": 7, "in-a-resize": 4, "notice": 4},
    **{"gpu-error": 3, "two-nodes": 3, "spare": 3},
    **{"freeze-worker": 2, "freeze-node": 2, "hang": 2, "cut-node": 1},
}
# The most of each. A fourth node with wrong numbers in an hour would stay, by design.
_RARE = {"nan": 3, "flip-bits": 3, "slow-node": 2}
# These come near the ends of the plan, so that processes can grow old in between.
_UPHEAVALS = {"controller": 4, "all-nodes": 4}
KINDS = (*_WEIGHTS, *_RARE, *_UPHEAVALS)
_FAULTS_FOR_THE_MOST = 200
_CAUSES = {
    "cut-node": "partition",
    "gpu-error": "xid_79",
    "nan": "nonfinite",
    "flip-bits": "corruption",
    "slow-node": "straggler",
}
_SUDDEN = ("kill-worker", "kill-node") * 3 + ("notice", "notice", "freeze-worker", "freeze-node")
_MOMENTS = (None, "nodes_placed", "generation_started", "state_restored")
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "notice": signal.SIGTERM}
_POLL_SECONDS = 0.005
_TAIL_EVENTS = 40


class Turn(NamedTuple):
    kind: str
    spared: int | None  # the node rank that no fault is aimed at
    resize: bool  # before the fault
    patient: bool  # the last fault's node is replaced first


def plan(count, seed):
    """Every kind comes at least once."""
    rng = random.Random(seed)

    def some(most):
        share = min(count / _FAULTS_FOR_THE_MOST, 1)
        return [kind for kind in most for _ in range(math.ceil(most[kind] * share))]

    upheavals, others = some(_UPHEAVALS), [*_WEIGHTS, *some(_RARE)]
    more = count - len(upheavals) - len(others)
    assert more >= 0, f"it takes {len(KINDS)} faults to have every kind"
    others += rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=more)
    rng.shuffle(others)
    ends, middle = upheavals + others[: count // 6], others[count // 6 :]
    rng.shuffle(ends)
    # Rank 0 has duties of its own, so it grows old in one half and is hit in the other.
    parts = zip([*_halves(ends), *_halves(middle)], [None, None, 0, 1], strict=True)
    first, last, *between = ([(kind, spared) for kind in part] for part, spared in parts)
    return [
        Turn(kind, spared, resize=rng.random() < 1 / 8, patient=rng.random() < 1 / 2)
        for part in (first, *between, last)
        for kind, spared in part
    ]


def _halves(items):
    return items[: len(items) // 2], items[len(items) // 2 :]


class Chaos:
    def __init__(self, job, seed):
        self.job, self.folder = job, JobFolder(job.name)
        self.state, self.events = JobState(), []
        self.fired, self.hit = Counter(), set()
        self.overlaps = Counter()  # second faults that came before steps flowed again
        self._rng = random.Random(seed)
        self._reader = journal.JournalReader(self.folder.journal)
        self._spared = None
        self._doomed = []

    def play(self, turn):
        self._spared = turn.spared
        self._until(self._is_training, "it trains")
        if turn.patient:
            self.settle()
        if turn.resize:
            self.resize(self._other_size())
        stage = {
            "in-a-recovery": self._in_a_recovery,
            "in-a-resize": self._in_a_resize,
            "two-nodes": self._two_nodes,
            "all-nodes": self._all_nodes,
            "spare": self._spare,
            "controller": self._controller,
            "notice": lambda: self._signal("notice", self._member()),
        }.get(turn.kind, lambda: self._drill(turn.kind))
        stage()
        assert self._doomed, "it has hit no process"
        self._until(lambda: not any(map(_is_alive, self._doomed)), "its victims are gone")
        self._doomed = []
        self._until_steps()
        self.fired[turn.kind] += 1

    def resize(self, size):
        if size != self._goal:
            resizing.request(self.folder, size)
            self._until(lambda: len(self.state.members) == size, f"it has {size} nodes")
            self._until_steps()

    def settle(self):
        """Until it has its size and a loaded spare, and has given all other nodes back."""

        def is_settled():
            nodes = [node for node in self.state.nodes.values() if node.status != "released"]
            roles = Counter(role_of(self.state, node) for node in nodes)
            whole = roles == {"active": self._goal, "spare": 1}
            return whole and self._is_training() and not any(node.warning for node in nodes)

        self._until(is_settled, "it has all its nodes")

    def tail(self):
        self._catch_up()
        lines = []
        for event in [one for one in self.events if one.kind != "checkpoint_saved"][-_TAIL_EVENTS:]:
            facts = event.model_dump(exclude={"time", "tally", "probes"}, exclude_defaults=True)
            ago = time.time() - event.time
            lines.append(f"{ago:6.1f} s ago  {event.kind} {json.dumps(facts):.400}")
        return "\n".join(lines)

    def _drill(self, kind):
        if kind not in ("kill-worker", "kill-node", "freeze-node"):
            self.settle()  # or its node might lose its rank before the drill has any effect
        node, since = self._member(), len(self.events)
        self._doom(node, worker_only=kind.endswith("-worker") or kind == "hang")
        drills.inject(self.folder, kind, node.id)
        if kind in _CAUSES:
            self._until_event(since, "node_lost", node=node.id, cause=_CAUSES[kind])
        elif kind in ("hang", "freeze-worker"):
            self._until_event(since, "diagnosed", node=node.id, cause="hang")

    def _two_nodes(self):
        self.settle()
        first = self._member()
        second = self._rng.choice([node for node in self._exposed() if node is not first])
        self._signal("kill-node", first)
        self._signal(self._rng.choice(["kill-node", "kill-node", "freeze-node"]), second)

    def _all_nodes(self):
        since = len(self.events)
        for node in self.state.nodes_with("joined", "admitted"):
            self._signal("kill-node", node)
        self._until_event(since, "state_restored", rung="storage")

    def _spare(self):
        self.settle()
        self._signal(self._rng.choice(["kill-worker", "kill-node"]), self.state.free_nodes()[0])

    def _in_a_recovery(self):
        since = len(self.events)
        self._signal(self._rng.choice(["kill-worker", "kill-node"]), self._member())
        self._until_event(since, "generation_ended")
        self._again("in-a-recovery", since)

    def _in_a_resize(self):
        self.settle()
        since, size = len(self.events), self._other_size()
        asked = ev.ScaleRequested(nodes=size, reason="a test asks for it")
        # As `regrow scale` does, which takes too long to return.
        replace_file(self.folder.scale_request, asked.model_dump_json())
        self._until_event(since, "resize_planned")
        self._again("in-a-resize", since)

    def _again(self, kind, since):
        if moment := self._rng.choice(_MOMENTS):
            self._until_event(since, moment)
        how = self._rng.choice(_SUDDEN)
        self._until(lambda: self._signal(how, self._member()), f"there is a process for {how}")
        self._catch_up()
        self.overlaps[kind] += not self._is_training()

    def _controller(self):
        term, when = self.state.term, self._rng.choice(["before", "after", "alone"])
        if when == "after":
            since = len(self.events)
            self._signal("kill-node", self._member())
            self._until_event(since, self._rng.choice(["generation_ended", "generation_started"]))
        self._doomed.append(psutil.Process(self.job.process.pid))
        self.job.process.kill()
        self.job.wait(code=-signal.SIGKILL)
        if when == "before":
            self._signal("kill-node", self._member())
        self.job.start()
        self._until(lambda: self.state.term == term + 1 and self.state.url, "it is taken over")

    def _signal(self, how, node):
        """False if it has no such process just now."""
        worker_only = how.endswith("-worker")
        if not (victims := node and self._doom(node, worker_only=worker_only)):
            return False
        number = _SIGNALS[how.partition("-")[0]]
        try:
            if worker_only or (how == "notice" and self._rng.random() < 1 / 2):
                os.kill(victims[0].pid, number)
            else:
                os.killpg(victims[0].pid, number)
        except ProcessLookupError:
            return False
        return True

    def _doom(self, node, *, worker_only):
        """The processes that must end, the agent first."""
        agent = processes.read_pid_file(self.folder.nodes / f"{node.id}.pid")
        victims = [agent] if agent and not worker_only else []
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in map(psutil.Process, node.worker_pids if agent else ()):
                victims += [worker] if _is_alive(worker) and agent in worker.parents() else []
        self._doomed += victims
        self.hit |= {node.id} if victims else set()
        return victims

    def _exposed(self):
        spared = () if self._spared is None else self.state.members[self._spared :][:1]
        doomed = {process.pid for process in self._doomed}
        nodes = self.state.nodes_with("admitted")
        return [node for node in nodes if node.id not in spared and node.pid not in doomed]

    def _member(self):
        members = [node for node in self._exposed() if node.id in self.state.members]
        return self._rng.choice(members) if members else None

    @property
    def _goal(self):
        return self.state.elasticity.requested_size or SIZES[-1]

    def _other_size(self):
        return self._rng.choice([size for size in SIZES if size != self._goal])

    def _is_training(self):
        state = self.state
        whole = len(state.live_members()) == len(state.members)
        return (
            state.phase == "training"
            and whole
            and not (state.incidents.current or state.elasticity.resize)
        )

    def _until_steps(self):
        """Several, as the first may have been made before the fault."""
        first = {}

        def has_stepped():
            if not self._is_training():
                return False
            step = live_progress.read(self.folder).step
            return step >= first.setdefault(self.state.generation.number, step) + 3

        self._until(has_stepped, "it makes new steps")

    def _until_event(self, since, kind, **facts):
        def fits(event):
            return event.kind == kind and all(getattr(event, k) == v for k, v in facts.items())

        self._until(lambda: any(map(fits, self.events[since:])), f"there is a {kind} {facts}")

    def _until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._catch_up()
        while not condition():
            assert self.job.process.poll() is None, f"the job ended before {what}"
            assert time.monotonic() < deadline, f"gave up waiting until {what}"
            time.sleep(_POLL_SECONDS)
            self._catch_up()

    def _catch_up(self):
        for event in self._reader.read():
            self.events.append(event)
            self.state = apply(self.state, event)


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
