"""Whole jobs on a real control plane, with the example's rights."""

import json
import shutil
import signal

import pytest

from elasticity import AT_ONCE, NEVER
from harness import ENDLESS, nodes_with, wait_for
from kube.kubelet import can_isolate

PATIENT = {"heartbeat_timeout": 60}
needs_namespaces = pytest.mark.skipif(not can_isolate(), reason="unshare is not allowed here")


def active(status):
    return [node["id"] for node in nodes_with(status, "active")]


def notices(job):
    return "\n".join(job.values("notice", "reason"))


def assert_no_machine_is_blamed(cluster):
    assert not any(machine["spec"].get("unschedulable") for machine in cluster.all("Node"))
    assert "preferredDuring" not in json.dumps([pod["spec"] for pod in cluster.pods().values()])


@pytest.mark.extended
def test_a_preemption_shrinks_the_job_and_the_bits_are_the_same(cluster, kubelet, site):
    cluster.add_machines("a", "b", "c")
    elastic = {"min_nodes": 2, "max_nodes": 3, **NEVER}
    fields = {"nodes": 3, "elastic": elastic, "recovery": PATIENT, "provider": cluster.provider()}
    job = site.trainer(ENDLESS, **fields).start()
    before = nodes_with(job.until_training(), "active")
    assert cluster.priorities() == {"node-1": 0, "node-2": 0, "node-3": -1}
    cluster.occupy("other")
    after = nodes_with(job.until_size(2, resizes=1), "active")
    assert after == before[:2]
    wait_for(lambda: cluster.get("Pod", "other")["spec"].get("nodeName") == before[2]["machine"])
    wait_for(lambda: "node-4" in job.values("node_delayed", "node"))
    wait_for(lambda: "was preempted" in notices(job))
    assert_no_machine_is_blamed(cluster)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert (job.sizes(), job.events("diagnosed")) == ([(3, 2)], [])
    assert "That is a hostPath" in notices(job)
    cluster.assert_all_given_back()


@pytest.mark.extended
def test_the_minimum_keeps_its_priority_through_a_deletion_and_a_shrink(cluster, kubelet, site):
    cluster.add_machines("a", "b", "c")
    elastic = {"min_nodes": 1, "max_nodes": 2, **AT_ONCE}
    home = {"volumeMounts": [{"name": "home", "mountPath": str(site.home)}]}
    volumes = {"volumes": [{"name": "home", "hostPath": {"path": str(site.home)}}]}
    fields = {"nodes": 2, "elastic": elastic, "provider": cluster.provider(home, volumes)}
    fields["recovery"] = PATIENT
    job = site.trainer(ENDLESS, **fields).start()
    job.until_training()
    assert "deleted the pod" in site.regrow("fault", "job", "kill-node", "--node", "node-1").stdout
    job.until(lambda now: now["state"] == "training" and active(now) == ["node-2", "node-3"])
    assert cluster.priorities() == {"node-2": -1, "node-3": 0}
    assert_no_machine_is_blamed(cluster)
    site.regrow("scale", "job", 1)
    job.until(lambda now: now["state"] == "training" and active(now) == ["node-4"])
    wait_for(lambda: cluster.priorities() == {"node-4": 0})
    job.until_more_steps(3)
    job.finish()
    job.assert_undisturbed_result()
    cluster.assert_all_given_back()


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        pytest.param("not-ready", "which is NotReady", marks=pytest.mark.soak),
        pytest.param("label", "marked UnschedulablePendingReboot", marks=pytest.mark.soak),
        pytest.param("eviction", "was evicted", marks=pytest.mark.extended),
    ],
)
def test_a_node_that_is_warned_of_hands_over_with_no_step_lost(
    cluster, kubelet, site, trouble, said
):
    cluster.add_machines("a", "b", "c")
    job = site.trainer(ENDLESS, nodes=2, recovery=PATIENT, provider=cluster.provider()).start()
    machine = nodes_with(job.until_training(), "active")[0]["machine"]
    if trouble == "not-ready":
        cluster.set_not_ready(machine)
    elif trouble == "label":
        cluster.label(machine, "UnschedulablePendingReboot")
    else:
        cluster.evict("node-1")
    job.until(lambda now: now["state"] == "training" and "node-3" in active(now))
    job.until_more_steps(3)
    assert_no_machine_is_blamed(cluster)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert said in notices(job) + str(job.values("node_warned", "reason"))
    cluster.assert_all_given_back()


@needs_namespaces
@pytest.mark.extended
def test_a_controller_in_the_cluster_orphans_nothing_and_another_home_resumes(
    cluster, volume, kubelet, site
):
    cluster.add_machines("a", "b")
    job = site.trainer(ENDLESS, recovery=PATIENT, provider=cluster.on_the_volume())
    shutil.copy(site.folder / "job.yaml", volume)
    shutil.copytree(site.folder / "project", volume / "project")
    [manifest] = cluster.example("controller.yaml")
    manifest["spec"]["backoffLimit"] = 0
    manifest["spec"]["template"]["spec"]["containers"][0]["env"] += [
        {"name": "PREFECT_API_URL", "value": site.env["PREFECT_API_URL"]}
    ]
    cluster.create("Job", manifest)
    wait_for(lambda: len(job.notes("samples")) > 3, "steps")
    [controller] = [name for name in kubelet.containers if name.startswith("train-controller")]
    assert cluster.all("Lease")[0]["metadata"]["ownerReferences"][0]["name"] == controller
    kubelet.containers[controller].process.children()[0].send_signal(signal.SIGKILL)
    step = job.notes("samples")[-1]["step"]
    wait_for(lambda: job.notes("samples")[-1]["step"] > step + 3, "steps with no controller")
    cluster.delete("Job", "train-controller")  # and with its pod the Lease, so none can take over
    cluster.assert_all_given_back()
    saved = max((store := volume / "home/jobs/job/checkpoints").glob("step-*"))
    assert int(saved.name[5:]) == job.notes("samples")[-1]["step"]

    path = str(cluster.folder / "shared" / store.relative_to(volume))
    fields = {"checkpoints": {"path": path}, "provider": cluster.example_provider()}
    shutil.copy(volume / "project/trainer.py", volume)  # the example's workingDir
    job = site.trainer(ENDLESS, recovery=PATIENT, **fields).start()
    job.until_training(step=int(saved.name[5:]) + 3)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert not job.events("taken_over")
    assert not job.events("checkpoint_failed")
    assert max(store.glob("step-*")) > saved
    assert not list((cluster.folder / "shared").iterdir())


WHAT_A_POD_HAS = """
import json, os, torch, regrow

@regrow.resilient
def main(run):
    model = torch.nn.Linear(1, 1)
    data = run.data(torch.ones(4, 1), global_batch=2, micro_batch=2)
    optimizer = torch.optim.SGD(model.parameters())
    made = []
    for step in run.steps(4, data=data, model=model, optimizer=optimizer):
        made.append(step.number)
        for x in step.micro_batches():
            step.backward(model(x).sum())
    seen = {"made": made, "folder": os.getcwd(), "set_up": os.environ.get("SET_UP")}
    seen["left"] = [name for name in os.environ if name.endswith(("POD_TOKEN", "POD_TICKET"))]
    (run.output_dir / "seen.json").write_text(json.dumps(seen))
main()
"""


@needs_namespaces
@pytest.mark.soak
def test_fresh_and_from_work_on_a_volume_that_the_controller_cannot_see(cluster, volume, site):
    cluster.add_machines("a")
    (volume / "train.py").write_text(WHAT_A_POD_HAS)
    provider, shared = cluster.on_the_volume(), cluster.folder / "shared"
    provider["template"]["spec"]["containers"][0]["workingDir"] = str(shared)
    fields = {"setup": "SET_UP=yes", "recovery": PATIENT, "provider": provider}
    job = site.job(["train.py"], checkpoints={"every": "2 steps"}, **fields)
    for flags, made in [([], [1, 2, 3, 4]), (["--from", 2], [3, 4]), (["--fresh"], [1, 2, 3, 4])]:
        job.run(*flags)
        output = volume / (job.folder / "output").readlink().relative_to(shared)
        seen = json.loads((output / "seen.json").read_text())
        assert seen == {"made": made, "folder": str(shared), "set_up": "yes", "left": []}
    path = {"path": str(shared / "regrow/job/checkpoints")}
    site.job(["train.py"], "other", checkpoints=path, **fields).run(code=1)
    assert "holds checkpoints of the job job" in site.regrow("events", "other").stdout


@pytest.mark.extended
def test_checkpoints_and_output_go_through_s3(aws, cluster, kubelet, site):
    cluster.add_machines("a")
    role = [{"name": name, "value": value} for name, value in aws.environment("node").items()]
    provider = cluster.provider({"env": role})
    fields = {"checkpoints": {"path": "s3://team-bucket/job"}, "provider": provider}
    job = site.script(WHAT_A_POD_HAS, recovery=PATIENT, **fields)
    job.run()
    assert json.loads((job.folder / "output/seen.json").read_text())["made"] == [1, 2, 3, 4]
    assert aws.keys("job/step-00000004")
    assert aws.keys("job/output")


@pytest.mark.soak
def test_the_pods_of_a_killed_controller_save_and_go_on_regrow_stop(cluster, kubelet, site):
    cluster.add_machines("a", "b")
    job = site.trainer(ENDLESS, nodes=2, recovery=PATIENT, provider=cluster.provider()).start()
    job.until_training()
    job.process.kill()
    job.wait(-signal.SIGKILL)
    site.regrow("stop", "job")
    cluster.assert_all_given_back()
    assert not (job.folder / "unreleased.json").exists()
    saved = job.checkpoints()[-1]
    job.start().until(lambda now: now["state"] == "training" and now["step"] > saved + 3)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()


@pytest.mark.soak
def test_a_quota_caps_growth_until_it_is_raised(cluster, kubelet, site):
    cluster.add_machines("a", "b")
    cluster.limit_gpus(1)
    elastic = {"min_nodes": 1, "max_nodes": 2, **AT_ONCE}
    job = site.trainer(ENDLESS, elastic=elastic, recovery=PATIENT, provider=cluster.provider())
    job.start().until_event("node_delayed")
    assert "ResourceQuota allows no further pod" in site.regrow("events", "job").stdout
    assert active(job.until_more_steps()) == ["node-1"]
    cluster.limit_gpus(2)
    job.until_size(2, resizes=1)
    job.finish()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_pod_that_cannot_join_says_why(cluster, kubelet, site):
    cluster.add_machines("a")
    job = site.script("", setup="echo no such package; exit 7", provider=cluster.provider())
    job.run(code=1)
    [reason] = job.values("job_ended", "reason")
    assert "its pod on a exited with code 1 (Error: no such package; regrow: `setup`" in reason
    cluster.assert_all_given_back()


@pytest.mark.soak
def test_a_spare_stands_in_for_a_killed_container_whose_machine_is_only_avoided(
    cluster, kubelet, site
):
    cluster.add_machines("a", "b", "c", "d")
    job = site.trainer(ENDLESS, nodes=2, spares=1, recovery=PATIENT, provider=cluster.provider())
    machine = nodes_with(job.start().until_training(spares=1), "active")[0]["machine"]
    kubelet.containers[cluster.name_of("node-1")].kill()
    status = job.until_training(spares=1, generation=2)
    assert active(status) == ["node-2", "node-3"]
    assert nodes_with(status, "spare")[0]["machine"] != machine
    assert cluster.priorities() == {"node-2": 0, "node-3": -1, "node-4": 0}
    assert not cluster.get("Node", machine)["spec"].get("unschedulable")
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("state_restored", "rung") == ["new", "in-process"]


@pytest.mark.extended
def test_a_container_that_keeps_running_out_of_memory_fails_the_job(cluster, kubelet, site):
    cluster.add_machines("a")
    kubelet.reason_for_failures = "OOMKilled"
    provider = cluster.provider({"resources": {"limits": {"memory": "1Mi"}}})
    fields = {"provider": provider, "recovery": {**PATIENT, "max_restarts": 1}}
    job = site.script("import os\nos.kill(0, 9)", **fields)
    assert "ran out of memory, with a limit of 1Mi" in job.run(code=1).stderr
    assert job.values("diagnosed", "cause").count("node_lost") in (2, 3)
    cluster.assert_all_given_back()
