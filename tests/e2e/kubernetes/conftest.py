import os

import pytest

from kube import control_plane
from kube.cluster import Cluster
from kube.fixtures import load as load
from kube.kubelet import Kubelet
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import open_job


@pytest.fixture(autouse=True)
def _no_real_cluster(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    if not all(map(control_plane.find, control_plane.PROGRAMS)):
        pytest.skip("Kubernetes is not installed: run tests/support/kube/install.sh")
    plane = control_plane.ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def cluster(plane, tmp_path, monkeypatch):
    """Name it before `site`, which copies the environment. Regrow gets the example's rights."""
    cluster = Cluster(plane, tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    yield cluster
    cluster.clear()


@pytest.fixture
def kubelet(cluster):
    kubelet = Kubelet(cluster)
    yield kubelet
    kubelet.stop()


@pytest.fixture
def volume(cluster, kubelet):
    """The pods see it at `shared`, where the test's own processes see an empty folder."""
    kubelet.isolated = True
    (cluster.folder / "shared").mkdir()
    (kubelet.claims / "shared").mkdir(parents=True)
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    room = {"storage": "1Gi"}
    disk = {**size, "capacity": room, "hostPath": {"path": "/unused"}}
    name = cluster.namespace
    cluster.create("PersistentVolume", {"metadata": {"name": name}, "spec": disk})
    claim = {**size, "resources": {"requests": room}, "volumeName": name}
    bound = {"name": "shared", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    cluster.create("PersistentVolumeClaim", {"metadata": bound, "spec": claim})
    return kubelet.claims / "shared"


@pytest.fixture
def new_controller(cluster, load):
    """A controller with no flow."""
    jobs = []

    def new_controller(**fields):
        jobs.append(Controller(open_job(load(**{"provider": cluster.provider(), **fields}))))
        return jobs[-1]

    yield new_controller
    cluster.remove_pods()  # with no kubelet, each job would wait for them in vain
    for job in jobs:
        job.close()
