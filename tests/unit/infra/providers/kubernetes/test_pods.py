"""Pods as they are built and read, and what is refused before any server is called."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from regrow.core.common.errors import BadInput
from regrow.core.providers import kubernetes_health, kubernetes_pods, kubernetes_volumes
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import lookup

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CLAIM = {"persistentVolumeClaim": {"claimName": "fsx"}}


def provider(container=None, pod=None, **keys):
    spec = {"containers": [{"name": "main", "image": "i", **(container or {})}], **(pod or {})}
    return {"kind": "kubernetes", "template": {"spec": spec}, **keys}


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    """Of a server that is not there."""
    context = {"cluster": "c", "user": "u", "namespace": "team"}
    config = {
        "current-context": "own",
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "u", "user": {"token": "hunter2"}}],
        "contexts": [{"name": "own", "context": context}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'absent'}{os.pathsep}{path}")
    return path


def test_only_the_named_container_becomes_the_agent(load):
    probe = {"httpGet": {"port": 8080}}
    sidecar = {"name": "logs", "command": ["tail"], "livenessProbe": probe}
    trainer = {"name": "trainer", "command": ["hyperpodrun"], "args": ["x"], "env": None}
    trainer |= {"livenessProbe": probe, "startupProbe": probe, "ports": [{"containerPort": 8080}]}
    pod = {"containers": [sidecar, trainer], "restartPolicy": "OnFailure"}
    spec = load(provider=provider(pod=pod, container=None) | {"container": "trainer"})
    before = spec.model_dump_json()
    built = kubernetes_pods.build(spec, "p", {}, "s", kubernetes_pods.Scheduling())["spec"]
    assert built["containers"][0] == sidecar
    assert not {"args", "livenessProbe", "startupProbe", "ports"} & built["containers"][1].keys()
    assert built["containers"][1]["command"][-1] == "regrow.infra.providers.kubernetes.node"
    assert (built["restartPolicy"], built["terminationGracePeriodSeconds"]) == ("Never", 630)
    assert spec.model_dump_json() == before


def test_a_barred_machine_fits_none_of_the_templates_own_terms(load):
    zones = [{"key": "zone", "operator": "In", "values": [zone]} for zone in "ab"]
    terms = {"nodeSelectorTerms": [{"matchExpressions": [zone]} for zone in zones]}
    spec = load(provider=provider(pod={"affinity": {"nodeAffinity": {REQUIRED: terms}}}))
    built = kubernetes_pods.build(
        spec, "p", {}, "s", kubernetes_pods.Scheduling(excluded=frozenset({"bad"}))
    )
    found = built["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert [term["matchExpressions"][0] for term in found] == zones
    assert [term["matchFields"][0]["values"] for term in found] == [["bad"], ["bad"]]


def test_jobs_with_like_names_get_different_valid_ones():
    names = ["a-b", "a_b", "A-b", "a.b", "模型", "_", "x" * 63, "x" * 62, "a--b"]
    slugs = set(map(kubernetes_pods.slug, names))
    assert len(slugs) == len(names)
    assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,47}[a-z0-9])?", slug) for slug in slugs)


@pytest.mark.parametrize(
    ("volume", "mount", "path", "storage", "result"),
    [
        (CLAIM, {}, None, "shared", "/fsx/regrow/job/checkpoints"),
        (CLAIM, {}, "/fsx/a", "shared", "/fsx/a"),
        (CLAIM, {}, "/fsx2/a", "container", "/fsx2/a"),
        (CLAIM, {}, "s3://bucket/a", "s3", "s3://bucket/a"),
        (CLAIM, {"readOnly": True}, None, "container", "home/jobs/job/checkpoints"),
        (CLAIM, {"subPathExpr": "$(POD)"}, "/fsx/a", "pod", "/fsx/a"),
        ({"emptyDir": {}}, {}, "/fsx/a", "pod", "/fsx/a"),
        ({"hostPath": {"path": "/mnt"}}, {}, "/fsx/a", "host", "/fsx/a"),
        ({"hostPath": {"path": "/mnt"}}, {}, None, "container", "home/jobs/job/checkpoints"),
    ],
)
def test_where_checkpoints_go_and_whether_they_last(
    kubeconfig, load, volume, mount, path, storage, result
):
    mounts = {"volumeMounts": [{"name": "v", "mountPath": "/fsx/", **mount}]}
    own = provider(mounts, {"volumes": [{"name": "v", **volume}]})
    spec = lookup.with_defaults(load(provider=own, checkpoints={"path": path}))
    assert spec.checkpoints.path.endswith(result)
    assert kubernetes_volumes.storage_of(spec) == storage
    assert kubernetes_volumes.is_durable(spec) == (storage not in ("pod", "container"))
    assert lookup.with_defaults(spec) == spec


@pytest.mark.parametrize(
    "text",
    [
        "spec: {hostIPC: true, containers: [{name: a}]}",
        "---\r\nkind: Pod\r\nspec: {hostIPC: true, containers: [{name: a}]}\r\n",
        '{"kind": "PodTemplate", "template": {"spec": {"hostIPC": true, "containers": [{}]}}}',
    ],
)
def test_a_template_file_and_the_context_become_part_of_the_job(kubeconfig, load, text):
    Path("pod.yaml").write_text(text)
    own = lookup.with_defaults(load(provider={"kind": "kubernetes", "template_file": "pod.yaml"}))
    own = own.provider
    assert own.template["spec"]["hostIPC"] is True
    assert (own.template_file, own.context, own.namespace) == (None, "own", "team")


@pytest.mark.parametrize("text", ["", "- a", "template: 1", "kind: Job\nspec: {template: {}}"])
def test_a_file_with_no_pod_in_it_is_refused(kubeconfig, load, text):
    Path("pod.yaml").write_text(text)
    with pytest.raises(BadInput, match=r"pod\.yaml needs a list of containers"):
        open_job(load(provider={"kind": "kubernetes", "template_file": "pod.yaml"}))


def test_a_missing_library_cluster_or_server_is_explained(kubeconfig, load, monkeypatch):
    spec = load(provider=provider())
    with pytest.raises(BadInput, match=r"127\.0\.0\.1:1 does not answer.* Check the network"):
        open_job(spec)
    kubeconfig.write_text("users: [token: hunter2")
    with pytest.raises(BadInput, match="it is not a kubeconfig") as caught:
        open_job(spec)
    assert "hunter2" not in str(caught.value)
    kubeconfig.unlink()
    with pytest.raises(BadInput, match="there is no kubeconfig at"):
        open_job(spec)
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(BadInput, match=r"pip install 'regrow\[kubernetes\]'"):
        open_job(spec)


def state(name, **states):
    return {"name": name, "state": states}


@pytest.mark.parametrize(
    ("status", "said"),
    [
        ({"phase": "Pending"}, None),
        ({"containerStatuses": [state("main", waiting={"reason": "ErrImagePull"})]}, None),
        ({"containerStatuses": [state("logs", terminated={"exitCode": 1})]}, None),
        (
            {
                "phase": "Running",  # for its sidecar
                "containerStatuses": [
                    state("main", terminated={"exitCode": 137, "reason": "OOMKilled"})
                ],
            },
            "exited with code 137 (OOMKilled)",
        ),
        ({"phase": "Failed", "reason": "Evicted"}, "was evicted by the kubelet"),
        (
            {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no\nGPU"},
            "has failed (UnexpectedAdmissionError: no GPU)",
        ),
        (
            {"initContainerStatuses": [state("a", waiting={"reason": "ImagePullBackOff"})]},
            "cannot start (ImagePullBackOff)",
        ),
    ],
)
def test_what_a_kubelet_reports_is_read(status, said):
    assert (
        kubernetes_health.why_ended({"metadata": {}, "status": status}, "main", exists=True) == said
    )


def test_a_pod_that_kueue_holds_back_says_so():
    pod = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
    assert (
        kubernetes_health.why_pending(pod)
        == "its pod waits to be admitted (kueue.x-k8s.io/admission)"
    )
