"""A job's current metrics, for Prometheus and CloudWatch."""

import threading
from collections.abc import Iterator
from typing import NamedTuple, get_args

from regrow.core.goodput.ledger import GoodputReport
from regrow.core.job.events import Cause, JobStarted
from regrow.core.job.status import Role, State, role_of, state_of
from regrow.infra.analysis.goodput_reader import GoodputReader
from regrow.infra.state import live_progress
from regrow.infra.state.home import JobFolder

DESCRIPTIONS = {
    "state": "1 for the state that the job is in",
    "step": "The last step that has ended",
    "steps_planned": "The step at which the loop ends",
    "loss": "The last step's loss",
    "logged": "The latest value of each name given to step.log",
    "samples_per_second": "Throughput, or 0 while no steps flow",
    "world_size": "The number of ranks",
    "nodes": "Nodes by role",
    "checkpoint_step": "The step of the newest checkpoint",
    "goodput_ratio": "The share of the wall time that went to kept steps",
    "time_seconds": "Wall time by part of the ledger",
    "node_seconds": "Node time by part of the ledger",
    "cost_dollars": "Cost by part of the ledger, at node_hour_price",
    "recovery_seconds": "Percentiles of each phase of a recovery",
    "incidents_total": "Incidents by cause",
    "resizes_total": "Changes of size, and planned moves",
}


class Gauge(NamedTuple):
    """The current value of one metric."""

    name: str
    value: float
    labels: dict[str, str] = {}


class Gauges:
    """Reads a job's current metrics and state from its files. It is thread-safe."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._reader = GoodputReader(folder)
        self._lock = threading.Lock()

    def read(self) -> list[Gauge]:
        """Return every gauge's current value."""
        with self._lock:
            account = self._reader.read_report()
        return [*_step_gauges(account, live_progress.read(self._folder)), *_goodput_gauges(account)]

    def state(self) -> State:
        with self._lock:
            return state_of(self._reader.read_state(), controlled=self._folder.running)

    def started(self) -> JobStarted:
        """Return the event that started the job's latest run."""
        with self._lock:
            started = self._reader.read_state().started
        assert started
        return started


def _step_gauges(account: GoodputReport, latest: live_progress.LiveProgress) -> Iterator[Gauge]:
    ledger, state = account.ledger, account.state
    for name in get_args(State):
        yield Gauge("state", name == ledger.state, {"state": name})
    yield Gauge("step", ledger.step)
    if latest.total is not None:
        yield Gauge("steps_planned", latest.total)
    if latest.loss is not None:
        yield Gauge("loss", latest.loss)
    for name, value in latest.metrics.items():
        yield Gauge("logged", value, {"name": name})
    if latest.samples_per_second is not None:
        yield Gauge("samples_per_second", latest.samples_per_second * (ledger.state == "training"))
    yield Gauge("world_size", state.world_size)
    roles = [role_of(state, node) for node in state.nodes.values()]
    for role in get_args(Role):
        yield Gauge("nodes", roles.count(role), {"role": role})
    yield Gauge(
        "checkpoint_step", state.progress.checkpoint.step if state.progress.checkpoint else 0
    )


def _goodput_gauges(account: GoodputReport) -> Iterator[Gauge]:
    ledger = account.ledger
    yield Gauge("goodput_ratio", ledger.goodput)
    for part, seconds in ledger.seconds.items():
        yield Gauge("time_seconds", seconds, {"part": part})
        yield Gauge("node_seconds", ledger.node_hours[part] * 3600, {"part": part})
        if ledger.cost:
            yield Gauge("cost_dollars", ledger.cost[part], {"part": part})
    for phase, percentiles in ledger.phase_seconds.items():
        for name, seconds in percentiles.items():
            yield Gauge("recovery_seconds", seconds, {"phase": phase, "percentile": name})
    # Not before its diagnosis, as a counter that falls is taken for one that was reset.
    causes = [one.cause for one in ledger.incidents]
    for cause in get_args(Cause):  # from 0, or `increase()` would miss the first
        yield Gauge("incidents_total", causes.count(cause), {"cause": cause})
    yield Gauge("resizes_total", ledger.resizes)
