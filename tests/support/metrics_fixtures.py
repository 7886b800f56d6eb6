"""MLflow's own server, behind a front that can refuse, hang or lose a reply."""

import contextlib
import logging
import os
import resource
import threading
from pathlib import Path

import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
logging.getLogger("werkzeug").setLevel(logging.ERROR)


class Tracking:
    def __init__(self, app):
        from mlflow import MlflowClient

        self.mode, self.troubled, self.lost = "up", 0, []
        self._app, self._changed = app, threading.Condition()
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.client = MlflowClient(self.url)

    def set(self, mode):
        with self._changed:
            self.mode = mode
            self._changed.notify_all()

    def runs(self, experiment):
        found = self.client.get_experiment_by_name(experiment)
        return self.client.search_runs([found.experiment_id], order_by=["start_time"])

    def series(self, run, name):
        history = self.client.get_metric_history(run.info.run_id, name)
        return sorted((one.step, one.value) for one in history)

    def _serve(self, environ, start_response):
        with self._changed:
            mode = self.mode
            self.troubled += mode != "up"
            self._changed.wait_for(lambda: self.mode != "hanging")
        if mode in ("down", "hanging"):  # as a careless proxy does, it repeats the credentials
            reply = Response(f"no: {environ.get('HTTP_AUTHORIZATION')}", 403)
        else:
            reply = Response.from_app(self._app, environ, buffered=True)
        path = environ["PATH_INFO"]
        if mode == "losing replies" and path.endswith(("runs/create", "runs/log-batch")):
            self.lost.append(path.rpartition("/")[2])
            reply = Response("lost", 400)
        return reply(environ, start_response)


@pytest.fixture(scope="session")
def mlflow_app(tmp_path_factory):
    from mlflow.server import app, handlers

    folder = tmp_path_factory.mktemp("mlflow")
    handlers._get_tracking_store(f"sqlite:///{folder}/mlflow.db", str(folder))
    return app


@pytest.fixture
def tracking(mlflow_app):
    tracking = Tracking(mlflow_app)
    threading.Thread(target=tracking.server.serve_forever, args=[0.05], daemon=True).start()
    yield tracking
    tracking.set("up")
    tracking.server.shutdown()
    tracking.server.server_close()


@pytest.fixture
def read_board():
    """The one run under a folder, through the loader behind TensorBoard's pages."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    def read(folder):
        (run,) = Path(folder).iterdir()
        loaded = EventAccumulator(str(run), tensor_size_guidance={"scalars": 0}).Reload()
        return {
            tag: [(one.step, make_ndarray(one.tensor_proto).item()) for one in loaded.Tensors(tag)]
            for tag in loaded.Tags()["tensors"]
        }

    return read


@pytest.fixture
def files_limited_to(monkeypatch):
    """The kernel takes a part of a write and refuses the next, as on a full disk."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or an import could leave half a .pyc

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
