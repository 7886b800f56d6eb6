import gc
import os
import signal

import pytest
from hypothesis import settings

# Before torch is imported, so that this process rounds as the workers do.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
os.environ["DO_NOT_TRACK"] = "1"
os.environ["PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY"] = "false"
os.environ["KUBECONFIG"] = os.devnull
for name in ("PREFECT_API_URL", "KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID"):
    os.environ.pop(name, None)
# No test may find a real account. One that does not start the mock reaches a closed port.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:1")
os.environ.update(AWS_MAX_ATTEMPTS="1", MOTO_EC2_LOAD_DEFAULT_AMIS="false")

pytest.register_assert_rewrite("cursors", "disturbed", "harness", "mock_aws", "provider_contract")

from harness import Site  # noqa: E402
from regrow.infra.state.home import serve_lock, take_lock  # noqa: E402

settings.register_profile("untimed", deadline=None, database=None)
settings.load_profile("untimed")


@pytest.fixture(autouse=True)
def _own_folder_and_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGROW_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """One real server for the tests that do not need one of their own."""
    with Site(tmp_path_factory.mktemp("prefect")) as site:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("REGROW_HOME", str(site.home))
            (lock := serve_lock()).parent.mkdir(parents=True)
        api = site.regrow("ui").stdout.strip().removesuffix("/v2/runs") + "/api"
        # The tests' jobs have other homes, so it would take itself for idle after 15 minutes.
        with take_lock(lock, 5):
            yield api


@pytest.fixture
def site(tmp_path, prefect_api):
    with Site(tmp_path, prefect_api) as site:
        yield site


@pytest.fixture
def bare_site(tmp_path):
    """With no PREFECT_API_URL, as a new user has it."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """Name it before `site`, which copies the environment. Regrow acts with the host's rights."""
    from mock_aws import MockAws

    with MockAws(tmp_path) as aws:
        for name, value in aws.environment("host").items():
            monkeypatch.setenv(name, value)
        yield aws


def pytest_configure():
    """A shell starts background jobs with SIGINT ignored, and every child would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Or each full collection would go through torch, transformers and MLflow."""
    gc.freeze()
