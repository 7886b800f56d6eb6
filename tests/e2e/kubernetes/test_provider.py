"""The provider against a real control plane. With no kubelet, pods are placed and never start."""

import base64
import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import provider_contract
from harness import wait_for
from kube.cluster import GPU, HEALTH
from kube.control_plane import free_ports
from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.infra.controller import nodes
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import lookup
from regrow.infra.providers.base import ProviderError

pytestmark = pytest.mark.extended
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HYPERPOD = {HEALTH: "Schedulable"}


def ask(job, *names):
    for name in names:
        if name not in job.state.nodes:
            job.record(ev.NodeRequested(node=name, reason="a test"))
    for news in job.provider.acquire(names, job.endpoint):
        job.record(news)
    return [job.state.nodes[name] for name in names]


def place(job, *names):
    wait_for(lambda: all(node.machine for node in ask(job, *names)), "the scheduler")
    return [job.state.nodes[name].machine for name in names]


def delay(job, name, words):
    wait_for(lambda: words in (ask(job, name)[0].delay or ""), f"{name} to wait for {words}")
    return job.state.nodes[name].delay


def lose(job, node, how, repair=None):
    job.record(ev.NodeLost(node=node, how=how, reason="has a fault", repair=repair))
    nodes.release(job)


def finding(job, node, despite=()):
    def look():
        with suppress(*despite):
            return next(
                (one for one in job.provider.poll_status().findings if one.node == node), None
            )

    return wait_for(look, f"a finding about {node}")


def test_the_provider_keeps_the_contract(cluster, kubelet, new_controller):
    cluster.add_machines("a", "b", "c")
    job = new_controller(nodes=2, recovery={"heartbeat_timeout": 60})
    provider_contract.assert_kept(job)
    cluster.assert_all_given_back()
    assert not job.folder.unreleased.exists()


def test_it_adopts_pods_even_if_it_is_refused_at_first(cluster, kubelet, load):
    @contextmanager
    def outage():
        [binding] = cluster.all("RoleBinding")
        cluster.delete("RoleBinding", name := binding["metadata"]["name"])
        cluster.until_allowed("list", "pods", allowed=False)
        yield
        cluster.create("RoleBinding", binding | {"metadata": {"name": name}})
        cluster.until_allowed("list", "pods")

    cluster.add_machines("a", "b", "c", "d")
    spec = load(nodes=2, recovery={"heartbeat_timeout": 60}, provider=cluster.provider())
    provider_contract.leave_nodes(spec)
    [lease] = cluster.all("Lease")
    with provider_contract.successor_of(spec, outage) as job:
        assert job.provider.running() == provider_contract.LEFT
        wait_for(lambda: cluster.all("Lease")[0]["spec"] != lease["spec"], "a renewal")
        provider_contract.assert_adopted(job, lambda: len(cluster.all("Pod")))
    cluster.assert_all_given_back()


def test_pods_are_labelled_kept_apart_and_owned_and_only_the_secret_has_the_token(
    cluster, new_controller
):
    cluster.add_machines("a", "b")
    queue = {"kueue.x-k8s.io/queue-name": "team"}
    provider = cluster.provider({"resources": {}}, labels=queue, annotations={"note": "1"})
    job = new_controller(name="My_Jöb", nodes=2, spares=1, provider=provider)
    assert sorted(place(job, "node-1", "node-2")) == ["a", "b"]
    assert "anti-affinity" in delay(job, "node-3", "no machine")
    assert cluster.priorities() == {"node-1": 0, "node-2": 0, "node-3": -1}
    [secret], [lease], pods = cluster.all("Secret"), cluster.all("Lease"), cluster.pods().values()
    assert base64.b64decode(secret["data"]["REGROW_POD_TOKEN"]).decode() == job.endpoint.token
    assert job.endpoint.token not in json.dumps([lease, *pods]) + job.folder.spec.read_text()
    for thing in [secret, *pods]:
        assert thing["metadata"]["ownerReferences"][0]["uid"] == lease["metadata"]["uid"]
        assert thing["metadata"]["labels"]["regrow/run"] == job.state.started.run_id
    for pod in pods:
        assert queue.items() <= pod["metadata"]["labels"].items()
        assert pod["metadata"]["annotations"] == {"note": "1"}


def test_a_deleted_lease_takes_the_pods_along_and_the_job_gets_new_ones(
    cluster, kubelet, new_controller
):
    cluster.add_machines("a")
    job = new_controller(provider=cluster.provider({"image": "missing"}))
    place(job, "node-1")
    wait_for(lambda: not job.provider.running())
    assert "cannot start (ImagePullBackOff: Back-off pulling" in job.provider.why_gone("node-1")
    cluster.delete("Lease", "regrow-job")
    cluster.assert_all_given_back()
    assert place(job, "node-2") == ["a"]
    assert len(cluster.all("Secret")) == 1


def test_a_quota_is_named_and_the_pod_comes_once_it_is_raised(cluster, new_controller):
    cluster.add_machines("a", "b")
    cluster.limit_gpus(1)
    job = new_controller(elastic={"min_nodes": 1, "max_nodes": 2})
    place(job, "node-1")
    said = delay(job, "node-2", "ResourceQuota")
    assert "exceeded quota: gpus" in said
    assert f"limited: requests.{GPU}=1" in said
    cluster.limit_gpus(2)
    place(job, "node-2")


def test_a_waiting_pod_takes_over_the_priority_of_a_lost_one(cluster, new_controller):
    cluster.add_machines("a", "b")
    cluster.create("PriorityClass", {"metadata": {"name": "high"}, "value": 100})
    provider = cluster.provider(priority_class="high", low_priority_labels={"tier": "low"})
    job = new_controller(elastic={"min_nodes": 1, "max_nodes": 3}, provider=provider)
    place(job, "node-1", "node-2")
    delay(job, "node-3", "no machine")
    assert cluster.priorities() == {"node-1": 100, "node-2": -1, "node-3": -1}
    lose(job, "node-1", "link_dropped")
    wait_for(lambda: ask(job, "node-3") and cluster.priorities()["node-3"] == 100)
    tiers = {node: pod["metadata"]["labels"].get("tier") for node, pod in cluster.pods().items()}
    assert (tiers["node-2"], tiers["node-3"]) == ("low", None)


def test_what_the_cluster_says_becomes_findings(cluster, new_controller):
    cluster.add_machines(*"abcde", labels=HYPERPOD)
    job = new_controller(nodes=5)
    machines = place(job, *(f"node-{number}" for number in range(1, 6)))
    assert not job.provider.poll_status().findings
    cluster.set_not_ready(machines[0])
    cluster.label(machines[1], "Unschedulable")
    cluster.label(machines[2], "UnschedulablePendingReplacement")
    cluster.evict("node-4")
    cluster.delete("Pod", cluster.name_of("node-5"), gracePeriodSeconds=0)
    wait_for(lambda: finding(job, "node-5").verdict == "gone")
    found = [finding(job, f"node-{number}") for number in range(1, 6)]
    assert [(one.verdict, one.deadline is not None) for one in found] == [
        *[("release", False)] * 2,
        *[("release", True)] * 2,
        ("gone", False),
    ]
    said = ["NotReady", "Unschedulable", "PendingReplacement", "was evicted", "was deleted"]
    assert all(one.detail.endswith(words) for one, words in zip(found, said, strict=True))


@pytest.mark.parametrize("unclear", ["silent", "never_joined"])
def test_a_machine_is_blamed_only_as_far_as_the_evidence_goes(cluster, new_controller, unclear):
    cluster.add_machines(*"abcd")
    job = new_controller(nodes=3)
    evicted, doubtful, faulty = place(job, "node-1", "node-2", "node-3")
    cluster.evict("node-1")
    for node, how in [("node-1", "link_dropped"), ("node-2", unclear), ("node-3", "faulty")]:
        lose(job, node, how)
        cluster.delete("Pod", cluster.name_of(node), gracePeriodSeconds=0)
    cordoned = [one for one in cluster.all("Node") if one["spec"].get("unschedulable")]
    assert [one["metadata"]["name"] for one in cordoned] == [faulty]
    assert cordoned[0]["metadata"]["annotations"]["regrow/reason"] == "job job: node-3 has a fault"
    first, second, third = (place(job, f"node-{number}")[0] for number in (4, 5, 6))
    assert evicted in (first, second)
    assert third == doubtful
    [preferred] = cluster.pods()["node-6"]["spec"]["affinity"]["nodeAffinity"][PREFERRED]
    assert [field["values"] for field in preferred["preference"]["matchFields"]] == [[doubtful]]


@pytest.mark.parametrize(("repair", "cordons"), [("auto", 2), ("exclude", 0)])
def test_a_job_cordons_only_so_many_machines(cluster, new_controller, repair, cordons):
    cluster.add_machines(*"abcd")
    job = new_controller(nodes=3, provider=cluster.provider() | {"repair": repair})
    faulty = place(job, "node-1", "node-2", "node-3")
    for node in ("node-1", "node-2", "node-3"):
        lose(job, node, "faulty")
        cluster.delete("Pod", cluster.name_of(node), gracePeriodSeconds=0)
    assert sum(bool(one["spec"].get("unschedulable")) for one in cluster.all("Node")) == cordons
    assert place(job, "node-4")[0] not in faulty
    delay(job, "node-5", "the scheduler has no machine")


def test_hyperpod_is_asked_for_one_reboot_and_then_for_a_replacement(cluster, new_controller):
    cluster.add_machines("a", labels=HYPERPOD)
    job = new_controller()
    for node, label in [("node-1", "Reboot"), ("node-2", "Replacement")]:
        cluster.label("a", "Schedulable")
        place(job, node)
        wait_for(lambda: not job.provider.poll_status().findings)
        lose(job, node, "faulty", "reboot")
        cluster.delete("Pod", cluster.name_of(node), gracePeriodSeconds=0)
        machine = cluster.get("Node", "a")
        assert machine["metadata"]["labels"][HEALTH] == f"UnschedulablePending{label}"
        assert not machine["spec"].get("unschedulable")
    delay(job, "node-3", "no machine")


def test_with_no_right_to_nodes_a_faulty_machine_is_kept_out_of_the_job(cluster, new_controller):
    for verb, name in [("watch", "regrow-watch-nodes"), ("patch", "regrow-mark-nodes")]:
        cluster.delete("ClusterRoleBinding", name)
        cluster.until_allowed(verb, "nodes", allowed=False)
    cluster.add_machines("a")
    job, notes = new_controller(spares=1), []
    place(job, "node-1")
    delay(job, "node-2", "no machine")
    lose(job, "node-1", "faulty")
    cluster.delete("Pod", cluster.name_of("node-1"), gracePeriodSeconds=0)
    delay(job, "node-2", "node affinity")
    assert not cluster.get("Node", "a")["spec"].get("unschedulable")
    wait_for(lambda: notes.extend(job.provider.poll_status().notes) or "go unseen" in str(notes))
    assert "this run keeps off a, but could not mark it" in str(notes)
    cluster.add_machines("b")
    assert place(job, "node-2") == ["b"]


def test_what_happened_while_a_watch_expired_is_found(cluster, new_controller):
    plane, [port] = cluster.plane, free_ports(1)
    server = plane.start_server(port)  # a second one, which only Regrow uses
    try:
        plane.kubeconfig(cluster.kubeconfig, cluster.token, cluster.namespace, port)
        cluster.add_machines("a", "b", "c")
        job = new_controller(nodes=3)
        _, second, _ = place(job, "node-1", "node-2", "node-3")
        version = plane.admin.get(cluster.path("Pod")).json()["metadata"]["resourceVersion"]
        server.kill()
        server.wait()
        assert "does not answer" in delay(job, "node-4", "could not be created")
        assert job.provider.running() == {"node-1", "node-2", "node-3"}
        cluster.delete("Pod", cluster.name_of("node-1"), gracePeriodSeconds=0)
        cluster.set_not_ready(second)
        server = plane.start_server(port)
        with plane.client(port) as client:
            query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 30}
            assert client.get(cluster.path("Pod"), params=query).json()["object"]["code"] == 410
        wait_for(lambda: job.provider.running() == {"node-3"})
        cluster.evict("node-3")
        assert finding(job, "node-3", despite=[ProviderError]).signalled  # until the watch is open
        cluster.delete("Pod", cluster.name_of("node-3"), gracePeriodSeconds=0)
        job.close()
    finally:
        server.kill()
        server.wait()


def test_pods_are_watched_once_that_is_no_longer_refused(cluster, new_controller):
    def allow(rules):
        cluster.delete("Role", name := role["metadata"]["name"])
        cluster.create("Role", role | {"metadata": {"name": name}, "rules": rules})

    def refusal():
        try:
            job.provider.poll_status()
        except ProviderError as error:
            return str(error)

    [role] = cluster.all("Role")
    allow([rule | {"verbs": sorted({*rule["verbs"]} - {"watch"})} for rule in role["rules"]])
    cluster.until_allowed("watch", "pods", allowed=False)
    cluster.until_allowed("create", "pods")
    cluster.add_machines("a")
    job = new_controller()
    place(job, "node-1")
    assert "cannot watch" in wait_for(refusal)
    allow(role["rules"])
    cluster.until_allowed("watch", "pods")
    cluster.evict("node-1")
    assert finding(job, "node-1", despite=[ProviderError]).signalled
    cluster.delete("Pod", cluster.name_of("node-1"), gracePeriodSeconds=0)


def test_machines_are_watched_once_that_is_no_longer_refused(cluster, new_controller):
    binding = cluster.get("ClusterRoleBinding", name := "regrow-watch-nodes")
    cluster.delete("ClusterRoleBinding", name)
    cluster.until_allowed("watch", "nodes", allowed=False)
    cluster.add_machines("a")
    job = new_controller()
    place(job, "node-1")
    wait_for(lambda: "go unseen" in str(job.provider.poll_status().notes))
    cluster.create("ClusterRoleBinding", binding | {"metadata": {"name": name}})
    cluster.set_not_ready("a")
    assert "NotReady" in finding(job, "node-1").detail


def test_a_job_that_another_controller_runs_is_left_alone(cluster, new_controller, monkeypatch):
    cluster.add_machines("a")
    job = new_controller()
    place(job, "node-1")
    with monkeypatch.context() as patch:
        patch.setenv("REGROW_HOME", str(cluster.folder / "other"))
        with pytest.raises(BadInput, match="the job job is being run by"):
            open_job(job.spec)
    assert "deletionTimestamp" not in cluster.pods()["node-1"]["metadata"]
    assert "deleted the pod job-node-1-" in lookup.remote_provider(job.spec).kill("a")
    assert not cluster.pods()


@pytest.mark.parametrize(
    ("container", "keys", "said"),
    [
        ({"imagePulPolicy": "Always"}, {}, r'unknown field "spec.containers\[0\].imagePulPolicy"'),
        ({"env": [{"name": "A", "value": 1}]}, {}, "number into .*value of type string"),
        ({"env": {"A": "1"}}, {}, "a list stands where a mapping belongs, or the reverse"),
        ({}, {"labels": {"team": "a b"}}, "metadata.labels: Invalid value"),
        ({}, {"namespace": "default"}, "cannot create resource .* Grant that right"),
        ({}, {"context": "other"}, "cannot be used: .*name other"),
        ({}, {"priority_class": "absent"}, "no PriorityClass with name absent"),
        ({}, {"low_priority_class": "absent"}, "no PriorityClass with name absent"),
        ({}, dict.fromkeys(["priority_class", "low_priority_class"], "regrow-low"), "not below"),
        ({}, {"controller_host": "192.0.2.1"}, "is not an IPv4 address of this machine"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(cluster, load, container, keys, said):
    with pytest.raises(BadInput, match=said):
        open_job(load(provider=cluster.provider(container, **keys)))
    cluster.assert_all_given_back()
    assert not Path(os.environ["REGROW_HOME"], "jobs").exists()


def test_the_example_job_is_accepted_also_with_no_low_class(cluster, load):
    [example] = cluster.example("job.yaml")
    assert lookup.preflight(lookup.with_defaults(load(**example))).provider.low_priority_class
    cluster.delete("PriorityClass", "regrow-low")
    wait_for(
        lambda: (
            not lookup.preflight(lookup.with_defaults(load(**example))).provider.low_priority_class
        )
    )
