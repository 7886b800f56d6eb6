"""Journals whose every time is chosen by a test. The decisions in them are the controller's own."""

import math
import random

from regrow.core.config.spec import JobSpec
from regrow.core.goodput.ledger import LedgerBuilder
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.core.recovery import decisions, node_pool
from regrow.infra.state import curve, journal
from regrow.infra.state.home import JobFolder

BEGAN = 1_800_000_000.0
DAY = 86400


class ScriptedJob:
    def __init__(self, nodes, spares=0, *, name="job", price=None, **fields):
        self.spec = JobSpec(name=name, command=["t.py"], nodes=nodes, spares=spares, **fields)
        self.now, self.journal, self.state, self.points = BEGAN, [], JobState(), []
        self.step, self.sample, self.price = 0, None, price
        self.start()

    def start(self):
        facts = self.spec.model_dump(include={"name", "command", "nodes", "spares"})
        facts |= {"run_id": "id", "workdir": "", "checkpoints": "", "node_hour_price": self.price}
        self.record(
            ev.JobStarted(**facts, epoch=self.state.run_epoch + 1, step=self.step, reason="")
        )
        return self

    def record(self, event):
        stamp = {
            "time": self.now,
            **({"tally": self.sample} if isinstance(event, ev.WithProgress) else {}),
        }
        if isinstance(event, ev.GenerationEnded | ev.JobEnded):
            stamp["step"] = max(self.state.progress.step, self.step)
        self.journal.append(event.model_copy(update=stamp))
        self.state = apply(self.state, self.journal[-1])
        return self

    def wait(self, seconds):
        self.now += seconds
        return self

    def decide(self):
        while event := decisions.decide(self.state, self.spec, self.now):
            self.record(event)
        for node in node_pool.to_release(self.state):
            self.record(ev.NodeReleased(node=node))
        return self

    def boot(self, seconds):
        """Asks for the nodes that are missing, which are ready so much later."""
        requests = node_pool.requests(self.state, self.spec, self.now)
        for request in requests:
            self.record(request)
        self.wait(seconds)
        for node in [request.node for request in requests]:
            self.record(ev.NodeJoined(node=node, host="", pid=1))
            self.record(ev.NodeChecked(node=node, peer=node, probes=[]))
            self.record(ev.NodeAdmitted(node=node, reason="passed"))
            self.record(ev.ScriptLoaded(node=node, pids=[], seconds=0))
        return self.decide()

    def restore(self, seconds, rung="in-process", step=None):
        self.wait(seconds)
        self.step = self.step if step is None else step
        number = self.state.generation.number
        return self.record(
            ev.StateRestored(generation=number, step=self.step, rung=rung, reason=f"from {rung}")
        )

    def train(self, steps, each=1.0, stall=0.0):
        """Each step takes `each` seconds, and then stalls for `stall`."""
        number = self.state.generation.number
        for _ in range(steps):
            self.step, self.now = self.step + 1, self.now + each + stall
            same = self.sample and self.sample.generation == number
            stalled = stall + (self.sample.stall_seconds if same else 0)
            self.sample = ev.ProgressSample(
                generation=number, step=self.step, time=self.now, stall_seconds=stalled
            )
            if self.state.phase == "resuming" and self.state.is_new_step(self.step):
                self.record(ev.StepsFlowing(generation=number, step=self.step)).decide()
        return self

    def lose(self, node, silent=0.0):
        lost = ev.NodeLost(node=node, how="silent", silent_seconds=silent, reason="fell silent")
        return self.wait(silent).record(lost).decide()

    def crash(self, node, error, traceback=""):
        facts = {"node": node, "rank": self.state.members.index(node), "traceback": traceback}
        number = self.state.generation.number
        self.record(ev.WorkerFailed(generation=number, how="error", error=error, **facts))
        return self.decide().wait(1).decide()

    def end(self, outcome="succeeded", reason="every worker finished"):
        return self.record(ev.JobEnded(outcome=outcome, reason=reason))

    def ledger(self, **options):
        return LedgerBuilder(self.journal).build(**options).ledger

    def write(self):
        """As the job's folder under the test's home."""
        folder = JobFolder(self.spec.name)
        folder.path.mkdir(parents=True)
        writer = journal.JournalWriter(folder.journal, 0)
        for event in self.journal:
            writer.append(event)
        writer.close()
        lines = ['{"format":1}', *(point.model_dump_json() for point in self.points)]
        folder.curve.write_text("\n".join(lines) + "\n")
        return folder


def month_on(nodes, incidents):
    """With a point of the curve for every minute, and a long traceback in every fifth incident."""
    job, dice = ScriptedJob(nodes, 2, name="month", price=98.32), random.Random(0)
    job.boot(600).restore(120, "new")
    for number in range(incidents + 1):
        for _ in range(round(30 * DAY / (incidents + 1) / 60 * dice.uniform(0.1, 1.9))):
            job.train(1, 59, 1)
            logged = {"loss": 2 + 9 / math.sqrt(job.step) + dice.gauss(0, 0.02), "lr": 1 / job.step}
            rate = dice.gauss(4000, 50)
            job.points.append(
                curve.CurvePoint(
                    time=job.now, step=job.step, logged=logged, samples_per_second=rate
                )
            )
        if number == incidents:
            break
        node = dice.choice(job.state.members)
        if number % 5:
            job.wait(20).lose(node, silent=3)
        else:
            lines = [f'  File "<layer {dice.random()}>", line {n}, in forward' for n in range(200)]
            job.wait(20).crash(node, "ValueError: a bad batch", "\n".join(lines))
        job.restore(30).train(1, 59, 1).boot(0)
    return job.end()
