"""Logs a job's curve to one MLflow run, through every recovery, stop and resume."""

import re
import zlib
from collections.abc import Sequence
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Metric, Run

from regrow.core.config.spec import JobSpec
from regrow.core.job.events import JobStarted
from regrow.infra.metrics.gauges import Gauges
from regrow.infra.state import curve

_MAX_BATCH = 1000
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


class MLflow:
    """The MLflow tracker. MLflow cannot delete steps, so each `--from` rollback gets a new run."""

    name = "mlflow"

    def __init__(self, spec: JobSpec, started: JobStarted, gauges: Gauges) -> None:
        self._uri, self._started, self._gauges = spec.metrics.mlflow, started, gauges
        self._experiment_name = spec.metrics.mlflow_experiment or spec.name
        self._open: dict[int, str] = {}  # by history, the id of each run that has been written to
        self._ended = False
        self.place = f"{self._uri} {self._experiment_name} {started.run_id}"

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient(self._uri)

    @cached_property
    def _experiment(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment_name)
        return str(
            found.experiment_id if found else self._client.create_experiment(self._experiment_name)
        )

    def write(self, points: Sequence[curve.CurvePoint], *, rolled_back: bool) -> None:
        """Log points. A batch sent again after an error adds nothing, as its times are the same."""
        if (history := points[0].history) not in self._open:
            self._open[history] = self._open_run(points[0])
        metrics = [
            Metric(_key(name), value, round(point.time * 1000), point.step)
            for point in points
            for name, value in point.logged.items()
        ]
        self._ended = False
        for at in range(0, len(metrics), _MAX_BATCH):
            batch = metrics[at : at + _MAX_BATCH]
            self._client.log_batch(self._open[history], batch, synchronous=True)

    def caught_up(self, history: int) -> None:
        """Set the MLflow run's final status once the job has ended."""
        if self._ended or not (status := _STATUSES.get(self._gauges.state())):
            return
        if run := self._runs().get(history):
            self._client.set_terminated(run.info.run_id, status)
        self._ended = True

    def _runs(self) -> dict[int, Run]:
        """Find the job's runs by tag, so that a lost reply or bookmark creates no second one."""
        ours = f"tags.regrow_run = '{self._started.run_id}'"
        runs = self._client.search_runs([self._experiment], ours)
        return {int(run.data.tags["regrow_history"]): run for run in runs}

    def _open_run(self, first: curve.CurvePoint) -> str:
        runs, started = self._runs(), self._started
        for history, run in runs.items():
            if history != first.history and run.info.status == "RUNNING":
                self._client.set_terminated(run.info.run_id, "KILLED")
        if found := runs.get(first.history):
            self._client.update_run(found.info.run_id, status="RUNNING")
            return str(found.info.run_id)
        tags = {"regrow_run": started.run_id, "regrow_history": str(first.history)}
        name = f"{started.name} from step {first.step}" if first.history else started.name
        made = self._client.create_run(self._experiment, round(first.time * 1000), tags, name)
        return str(made.info.run_id)


def _key(name: str) -> str:
    """Return a distinct key that MLflow accepts. One refused name would fail the whole batch."""
    words = [word for word in re.sub(r"[^\w./ -]", "_", name)[:240].split("/") if word.strip(".")]
    key = "/".join(words).lstrip(".") or "_"
    return key if key == name else f"{key}-{zlib.crc32(ascii(name).encode()) % 65536:04x}"
