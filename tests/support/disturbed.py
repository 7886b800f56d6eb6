"""Runs a script of fixed length under torchrun, and under Regrow through faults at random moments.

The script takes its output folder as its last argument, calls `step_notes.note_step` in each step,
and has rank 0 save `result.pt` there. The faults are real, and the job is told of none.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import torch

from harness import PATIENCE_SECONDS, SCRIPTS, assert_same, nodes_with, read_lines
from regrow.infra.jobs import drills, resizing
from regrow.infra.state.home import JobFolder, replace_file

# The most steps that a script may run ahead of the one at which the next fault is aimed.
_LEAD = 2
# For a fault that takes effect only as steps are made, one more is allowed this often.
_SECONDS_A_STEP = 0.4
# No fault is aimed at this many of the last steps.
_SPARE_STEPS = 14


def torchrun(site, command, ranks=2):
    """Run a script with no fault and no Regrow."""
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    scripts = map(str, [SCRIPTS / "without_teardown.py", *command])
    words = [sys.executable, "-m", "torch.distributed.run", *flags, *scripts]
    result = subprocess.run(words, cwd=site.folder, env=site.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def under_torchrun(site, command, ranks=2):
    """Call `torchrun` with an output folder as the last argument, and return that folder."""
    (out := site.folder / "torchrun-out").mkdir()
    torchrun(site, [*command, out], ranks)
    return out


def kills(count, seed):
    """Return kills of the workers and nodes of two ranks, in a random order past the first four."""
    kinds = [("kill-node", 0), ("kill-worker", 1), ("kill-worker", 0), ("kill-node", 1)]
    rng = random.Random(seed)
    more = [kind for _ in range(count // 4) for kind in rng.sample(kinds, 4)]
    return (kinds + more)[:count]


class DisturbedJob:
    """A job that a test takes through faults. It cannot get past the step of the next one."""

    def __init__(self, site, command, *, seed=0, **fields):
        self.out = site.folder / "regrow-out"
        self.out.mkdir()
        recovery = {"max_restarts": 100} | fields.pop("recovery", {})
        self.job = site.job([*command, self.out], **{"nodes": 2, "recovery": recovery} | fields)
        self._rng = random.Random(seed)
        self._limit = self._lost = 0
        self._nodes = []

    def run(self, faults, steps):
        """Run to the end, with each fault in its own share of the script's `steps` steps.

        A fault is ("kill-worker" | "kill-node" | "hang", node rank), ("stop", None) or
        ("resize", nodes).
        """
        share = (steps - _SPARE_STEPS) / len(faults)
        self._allow(1)
        self.job.start()
        for number, (kind, value) in enumerate(faults):
            self._nodes = self._active_nodes()
            aim = max(3 + int((number + self._rng.random()) * share), self._step() + 1)
            self._allow(aim + _LEAD)
            self._until(lambda aim=aim: self._step() >= aim)
            redone, is_sudden = self._redone(), kind not in ("stop", "resize")
            getattr(self, f"_{kind.replace('-', '_')}")(value)
            self._lost += is_sudden
            assert self._redone() <= redone + is_sudden, f"{kind} at step {aim} has redone too much"
        (self.out / "limit").unlink()
        self.job.wait()
        steps_made = [note["step"] for note in self.notes()]
        assert steps_made == sorted(steps_made), "it has gone back by more than one step"
        assert len(self.job.events("recovered")) == self._lost
        assert all(one in (0, 1) for one in self.job.values("recovered", "steps_redone"))
        return self

    def notes(self):
        return read_lines(self.out / "steps.jsonl")

    def assert_result_of(self, out, *, exact=True):
        """Compare with the run that wrote to `out`."""
        results = (torch.load(one / "result.pt") for one in (self.out, out))
        assert_same(*results, exact=exact)

    def _kill_worker(self, rank):
        self._strike(lambda node: os.kill(node["worker_pids"][0], signal.SIGKILL), rank)

    def _kill_node(self, rank):
        self._strike(lambda node: os.killpg(node["pid"], signal.SIGKILL), rank)

    def _hang(self, rank):
        folder, found = JobFolder(self.job.name), len(self.job.events("diagnosed"))
        node = self._strike(lambda node: drills.inject(folder, "hang", node["id"]), rank)
        assert self.job.verdicts()[found][::2] == ("hang", node["id"])

    def _stop(self, _):
        self.job.process.terminate()
        self._step_until(lambda: self.job.process.poll() is not None, may_end=True)
        self.job.wait(code=3)
        step = self._step()
        self.job.start()
        self._allow(step + 1)
        self._until(lambda: self._step() > step)

    def _resize(self, nodes):
        count = len(self.job.events("resized"))
        resizing.request(JobFolder(self.job.name), nodes)
        self._until(lambda: len(self.job.events("resize_planned")) > count)
        self._step_until(lambda: len(self.job.events("resized")) > count)
        assert self.job.sizes()[-1][1] == nodes

    def _strike(self, strike, rank):
        time.sleep(self._rng.random() ** 2 * 0.02)
        strike(node := self._nodes[rank])
        self._step_until(lambda: len(self.job.events("recovered")) > self._lost)
        return node

    def _active_nodes(self):
        self._until(self._step)
        self._step_until(lambda: self.job.until(bool)["state"] == "training")
        status = self.job.until(bool)
        return sorted(nodes_with(status, "active"), key=lambda node: node["ranks"])

    def _step(self):
        return max((note["step"] for note in self.notes()[-8:]), default=0)

    def _redone(self):
        made = Counter(note["step"] for note in self.notes() if note["rank"] == 0)
        return made.total() - len(made)

    def _allow(self, step):
        self._limit = max(step, self._limit)
        replace_file(self.out / "limit", str(self._limit))

    def _step_until(self, condition, *, may_end=False):
        last = time.monotonic()

        def check():
            nonlocal last
            if time.monotonic() > last + _SECONDS_A_STEP:
                last = time.monotonic()
                self._allow(self._step())
            return condition()

        self._until(check, may_end=may_end, pause=0.03)

    def _until(self, condition, *, may_end=False, pause=0.002):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert may_end or self.job.process.poll() is None, self.job.terminal()
            assert time.monotonic() < deadline, self.job.terminal()
            time.sleep(pause if self._step() else 0.05)
