"""The hyperpod provider, against moto's S3 and SSM and a mock of the HyperPod API."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from failing_probes import doubtful_details, inject_probe_faults
from harness import ENDLESS, Site, nodes_with, wait_for
from regrow.core.common.errors import BadInput
from regrow.infra.providers.aws import hyperpod
from regrow.infra.providers.base import ProviderError

pytestmark = pytest.mark.extended


def to_create(aws, config=None, **keys):
    Path("cluster.json").write_text(json.dumps(config or aws.hyperpod.config()))
    return aws.provider("hyperpod", cluster_config="file://../cluster.json", **keys)


def existing(aws, count, **keys):
    aws.hyperpod.CreateCluster(**aws.hyperpod.config(count, **keys))
    return aws.provider("hyperpod", cluster="pod")


def launch(job, count, first=1):
    return list(job.provider.acquire([f"node-{first + n}" for n in range(count)], job.endpoint))


def replaced(aws):
    return [call.params["NodeIds"] for call in aws.made("BatchReplaceClusterNodes")]


def test_a_job_heals_on_a_cluster_that_it_creates_and_then_deletes(aws, site):
    fields = to_create(aws, aws.hyperpod.config(NodeRecovery="None"))
    job = site.trainer(ENDLESS, nodes=2, **fields).start()
    first, second = nodes_with(job.until_training(), "active")
    assert (aws.machines.root(first["machine"]) / "own-script").read_text() == "own\n"
    aws.machines.halt(first["machine"])
    after = nodes_with(job.until_training(generation=2), "active")
    assert after[0]["worker_pids"] == second["worker_pids"]
    job.finish()
    job.assert_undisturbed_result()
    assert replaced(aws) == [[first["machine"]]]
    assert aws.hyperpod.cluster is None


@pytest.mark.soak
def test_probes_with_no_answer_after_agent_start_have_no_node_rebooted_or_replaced(aws, site):
    env = inject_probe_faults(site.folder / "project", "nothing error", "hang no-gpu")
    fields = to_create(aws, aws.hyperpod.config(NodeRecovery="None"))
    job = site.trainer({}, nodes=2, env=env, **fields)
    job.run()
    job.assert_undisturbed_result()
    for said in ("code 0 and no result", "not ready", "did not finish", "sees no GPU"):
        assert said in doubtful_details(job.events("node_checked"))
    assert job.values("node_requested", "node") == ["node-1", "node-2"]
    assert not aws.made("BatchRebootClusterNodes")
    assert not replaced(aws)


@pytest.mark.soak
def test_jobs_take_turns_on_a_cluster_that_runs_the_printed_script(aws, site):
    fields = aws.provider("hyperpod", cluster="pod")
    job = site.trainer(ENDLESS, recovery={"heartbeat_timeout": 1}, **fields)
    script = site.regrow("lifecycle", "job.yaml").stdout
    aws.hyperpod.CreateCluster(**aws.hyperpod.config(script=script, NodeRecovery="None"))
    [only] = nodes_with(job.start().until_training(), "active")
    wait_for(lambda: job.events("checkpoint_saved"))
    aws.machines.signal(only["machine"], signal.SIGSTOP)
    [back] = nodes_with(job.until_training(generation=2), "active")
    assert (back["id"], len(aws.made("BatchRebootClusterNodes"))) == ("node-1", 1)
    assert "asked HyperPod to replace" in site.regrow("fault", "job", "kill-node").stdout
    job.until_training(generation=3)
    job.finish()
    job.assert_undisturbed_result()
    other = site.trainer({}, "other", **fields)
    other.run()
    other.assert_undisturbed_result()
    assert len(aws.hyperpod.nodes) == 1
    aws.machines.close()


def test_the_configuration_is_passed_on_with_room_for_the_job_and_regrow_s_script(
    aws, new_controller
):
    config = aws.hyperpod.config(Tags=[{"Key": "team", "Value": "vision"}])
    plan = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/spring"
    config["InstanceGroups"][0]["TrainingPlanArn"], aws.hyperpod.plan_ends = plan, 2208988800
    job = new_controller(nodes=2, spares=1, **to_create(aws, config))
    aws.fail("CreateCluster", "InternalFailure", 500, times=1, after=True)
    aws.hyperpod.status = "Creating"
    assert "not answering" in launch(job, 1)[0].reason
    assert launch(job, 1)[0].reason == "the cluster pod is Creating"
    [group] = aws.hyperpod.cluster["InstanceGroups"]
    assert (group["InstanceCount"], group["TrainingPlanArn"]) == (3, plan)
    assert {"Key": "team", "Value": "vision"} in aws.hyperpod.cluster["Tags"]
    assert [Path(key).name for key in aws.keys("regrow/control/lifecycle")] == [
        "on_create.sh",
        "regrow_lifecycle.sh",
    ]
    assert job.provider.poll_status().end.detail.endswith(
        "Training Plan spring at 2039-12-31 23:30 UTC"
    )
    aws.hyperpod.status = "Failed"
    with pytest.raises(ProviderError, match="the cluster pod has failed"):
        launch(job, 1)
    busy = aws.fail("DeleteCluster", "ConflictException", times=2)
    job.close()
    assert (aws.hyperpod.cluster, busy.hits) == (None, 2)


@pytest.mark.parametrize("whose", ["the user's", "another job's", "kept"])
def test_only_a_cluster_that_the_job_created_is_deleted(aws, new_controller, whose):
    if whose == "the user's":
        existing(aws, 1)
    elif whose == "another job's":
        launch(new_controller(name="other", **to_create(aws)), 1)
    job = new_controller(**to_create(aws, keep_cluster=whose == "kept"))
    wait_for(lambda: launch(job, 1)[0].kind == "node_launched")
    job.close()
    assert aws.hyperpod.cluster
    assert not aws.made("DeleteCluster")


def test_nodes_are_added_replaced_and_deleted_within_the_batch_limits(aws, new_controller):
    job = new_controller(**existing(aws, 2, NodeProvisioningMode="Continuous", NodeRecovery="None"))
    theirs = {node["NodeLogicalId"] for node in aws.hyperpod.nodes.values()}
    aws.hyperpod.refusals["workers"] = ["InvalidInstanceGroupStatus"]
    assert (
        "would not add nodes to workers (InvalidInstanceGroupStatus" in launch(job, 62)[-1].reason
    )
    aws.fail("BatchAddClusterNodes", "InternalFailure", 500, times=1, after=True)
    wait_for(lambda: not launch(job, 62))
    assert len(aws.hyperpod.nodes) == len(job.provider.running()) == 62

    busy, unlucky = list(aws.hyperpod.nodes)[:2]
    aws.hyperpod.refusals |= {busy: ["InstanceIdInUse"], unlucky: ["InternalServerError"]}
    job.provider.replace([f"node-{n}" for n in range(1, 31)])
    notes = [note for _ in range(2) for note in job.provider.poll_status().notes]
    assert [len(batch) for batch in replaced(aws)] == [25, 5, 1]
    assert replaced(aws)[-1] == [unlucky]
    assert f"{busy} is bad, and HyperPod refused: InstanceIdInUse" in notes

    stuck = list(aws.hyperpod.nodes)[5]
    aws.hyperpod.refusals[stuck] = ["InvalidNodeStatus"]
    with pytest.raises(ProviderError, match="stays: InvalidNodeStatus"):
        job.provider.close()
    job.provider.close()
    assert {node["NodeLogicalId"] for node in aws.hyperpod.nodes.values()} == theirs


def test_with_automatic_recovery_no_second_repair_is_asked_for(aws, new_controller, monkeypatch):
    job = new_controller(
        **existing(aws, 2, NodeRecovery="Automatic", NodeProvisioningMode="Continuous")
    )
    noticed, overlooked = (one.machine for one in launch(job, 2))
    aws.hyperpod.set_status(noticed, "Failure")
    assert [finding.node for finding in job.provider.poll_status().findings] == ["node-1"]
    assert not job.provider.reboot("node-2")
    job.provider.replace(["node-1", "node-2"])
    aws.write(f"regrow/ready/pod/{overlooked}", b"")
    assert "starting or repairing" in launch(job, 1, first=3)[0].reason
    assert not [call for call in aws.calls if call.name.startswith("Batch")]
    aws.hyperpod.swap(noticed)
    assert launch(job, 1, first=3)[0].machine not in (noticed, overlooked)
    monkeypatch.setattr(hyperpod, "AUTOMATIC_SECONDS", 0)
    for _ in range(2):
        job.provider.poll_status()
    assert replaced(aws) == [[overlooked]]


def test_two_jobs_never_take_one_node_and_each_says_why_it_waits(aws, new_controller):
    fields = existing(aws, 2)
    first, second = new_controller(**fields), new_controller(name="second", **fields)
    [mine] = launch(first, 1)
    aws.write(f"regrow/ready/pod/{mine.machine}", b"")
    got, short = launch(second, 2)
    assert got.machine != mine.machine
    assert short.reason == "workers cannot grow, and 2 of its 2 nodes are taken"
    second.close()
    assert "regrow lifecycle" in launch(first, 1, first=2)[0].reason
    assert aws.keys("regrow/control/tickets") == [
        f"regrow/control/tickets/hyperpod/pod/{mine.machine}"
    ]


def test_what_cannot_work_is_refused(aws, new_controller, tmp_path):
    with pytest.raises(BadInput, match="there is no cluster pod"):
        new_controller(**aws.provider("hyperpod", cluster="pod"))
    config = aws.hyperpod.config()
    config["InstanceGroups"][0]["LifeCycleConfig"]["OnCreate"] = "absent.sh"
    with pytest.raises(BadInput, match=r"has no absent\.sh"):
        new_controller(**to_create(aws, config))
    with pytest.raises(BadInput, match="one of pod's: workers"):
        new_controller(**to_create(aws, instance_group="worker"))
    Path("cluster.json").write_text('{"InstanceGroup": []}')
    assert (
        'Unknown parameter in input: "InstanceGroup"'
        in Site(tmp_path).regrow("validate", "job.yaml", code=2).stderr
    )
    with pytest.raises(BadInput, match="nodes is 3, and the group workers of pod has 2"):
        new_controller(nodes=3, **existing(aws, 2))
    assert not aws.made("CreateCluster")


def test_a_bootstrap_of_an_earlier_release_is_named_as_the_cause(aws, new_controller):
    job = new_controller(**aws.provider())
    launch(job, 1)
    staging = job.provider.staging
    missing = subprocess.run([sys.executable, "-m", "regrow.moved.node"], capture_output=True)
    log = staging.node_config("node-1", job.endpoint).log
    staging.account.client("s3").put_object(Bucket=staging.bucket, Key=log, Body=missing.stderr)
    assert "the script that `regrow lifecycle` prints now" in job.provider.why_gone("node-1")
