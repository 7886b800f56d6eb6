"""Feeds each of a job's sinks from a thread of its own, so that none waits for another."""

import base64
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Protocol

from regrow.core.common.errors import BadInput
from regrow.core.common.text import Redactor, one_line
from regrow.core.config.metrics_spec import TRACKERS
from regrow.core.config.spec import JobSpec
from regrow.infra.metrics.feed import TrackerFeed
from regrow.infra.metrics.gauges import Gauges
from regrow.infra.state.home import JobFolder

_RETRY_SECONDS = 5.0
_MAX_OUTAGES_REPORTED = 5  # or a sink that comes and goes would fill the journal
_CREDENTIALS = (
    *("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("DATABRICKS_TOKEN", "DATABRICKS_CLIENT_SECRET"),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
# The rest of a job's `env` is meant for its nodes, and could break this Python.
_TRACKER_SETTINGS = ("MLFLOW_", "DATABRICKS_")
# MLflow would report its use to its makers, and retry a server that is down for minutes.
_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_importing = threading.Lock()  # the libraries share modules that import each other


class Sink(Protocol):
    """A destination for metrics, whose `send` is called every `seconds_between`."""

    seconds_between: float

    def send(self) -> None: ...


def feed(
    folder: JobFolder, names: list[str], stopping: threading.Event, notify: Callable[[str], None]
) -> bool:
    """Feed the sinks until `stopping` is set, and once more. Return whether trackers got it all."""
    spec, gauges = JobSpec.model_validate_json(folder.spec.read_bytes()), Gauges(folder)
    own = {name: value for name, value in spec.env.items() if name.startswith(_TRACKER_SETTINGS)}
    os.environ.update(_MLFLOW | dict(os.environ) | own)
    with contextlib.suppress(OSError):
        os.chdir(spec.workdir)  # where sqlite:///mlflow.db is
    secrets = [os.environ.get(name, "") for name in (*spec.secrets, *_CREDENTIALS)]
    redact = Redactor([*secrets, _mlflow_basic_auth()])

    def keep(name: str) -> bool:
        @cache
        def sink() -> Sink:
            with _importing:
                return _open(name, spec, folder, gauges)

        return _send_until_stopped(
            name, sink, stopping, lambda text: notify(one_line(redact(text), 400))
        )

    logging.disable()  # the libraries would log each retry, with whatever the server has said
    try:
        with ThreadPoolExecutor(len(names)) as threads:
            return all(threads.map(keep, names))
    finally:
        logging.disable(logging.NOTSET)


def _mlflow_basic_auth() -> str:
    """Return MLflow's password as an HTTP header has it, which an error reply may echo."""
    user, password = (os.getenv(f"MLFLOW_TRACKING_{one}", "") for one in ("USERNAME", "PASSWORD"))
    return base64.b64encode(os.fsencode(f"{user}:{password}")).decode() if password else ""


def _send_until_stopped(
    name: str, sink: Callable[[], Sink], stopping: threading.Event, notify: Callable[[str], None]
) -> bool:
    failing = over = False
    outages = 0
    while not over:
        over, pause = stopping.is_set(), _RETRY_SECONDS
        try:
            sink().send()
        except Exception as error:  # noqa: BLE001 - reported, and tried again
            outages += not failing
            if not failing and outages <= _MAX_OUTAGES_REPORTED:
                kind = "" if isinstance(error, BadInput) else f"{type(error).__name__}: "
                notify(f"metrics.{name} fails: {kind}{error}")
            failing = True
        else:
            if failing and outages <= _MAX_OUTAGES_REPORTED:
                more = ". Further outages are not reported" * (outages == _MAX_OUTAGES_REPORTED)
                notify(f"metrics.{name} works again{more}")
            failing, pause = False, sink().seconds_between
        stopping.wait(pause)
    return not (failing and name in TRACKERS)


def _open(name: str, spec: JobSpec, folder: JobFolder, gauges: Gauges) -> Sink:
    """Create a sink. Its library is imported only for a job that uses it."""
    if name == "prometheus":
        from regrow.infra.metrics.prometheus import Prometheus

        return Prometheus(str(spec.metrics.prometheus), spec.name, gauges)
    if name == "cloudwatch":
        from regrow.infra.metrics.cloudwatch import CloudWatch

        return CloudWatch(spec, gauges)
    if name == "tensorboard":
        from regrow.infra.metrics.to_tensorboard import TensorBoard

        return TrackerFeed(folder, TensorBoard(str(spec.metrics.tensorboard), gauges.started()))
    from regrow.infra.metrics.to_mlflow import MLflow

    return TrackerFeed(folder, MLflow(spec, gauges.started(), gauges))
