import os
import sys
from pathlib import Path

import pytest

from harness import Site
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import open_job
from regrow.infra.state.home import take_lock
from slurm.cluster import Cluster, why_unavailable
from slurm.fixtures import load as load


@pytest.fixture(scope="session")
def _cluster():
    if why := why_unavailable():
        pytest.skip(why)
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _api_in_cluster(_cluster, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("prefect"))
    (site.home / "locks").mkdir(parents=True)
    with site, take_lock(site.home / "locks" / ".serve", 5):
        with _cluster.entered():
            api = site.regrow("ui").stdout.strip().removesuffix("/v2/runs") + "/api"
        yield api


@pytest.fixture
def cluster(_cluster, monkeypatch):
    """The test runs in the cluster's network namespace, as on a login node."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", _cluster.env["SLURM_CONF"])
    monkeypatch.setenv("TMPDIR", str(_cluster.folder / "tmp"))  # a dead node cannot clean up
    monkeypatch.setenv("PATH", f"{_cluster.folder}/bin:{Path(sys.executable).parent}", prepend=":")
    with _cluster.entered():
        yield _cluster
        _cluster.reset()


@pytest.fixture
def site(cluster, _api_in_cluster, tmp_path):
    with Site(tmp_path, _api_in_cluster) as site:
        try:
            yield site
        finally:
            cluster.reset()


@pytest.fixture
def new_controller(cluster, load, tmp_path):
    """A controller with no flow."""
    jobs = []

    def new_controller(provider=None, **fields):
        fields.setdefault("recovery", {"heartbeat_timeout": 60})
        jobs.append(Controller(open_job(load(provider, **fields))))
        return jobs[-1]

    yield new_controller
    cluster.start_slurmctld()
    for job in jobs:
        job.close()
    cluster.reset()
    Site(tmp_path).assert_nothing_left()
