"""Whole jobs on moto's server. Each instance is booted by running its user data here."""

import base64
import json
import shutil
import signal
import sys
import time

import pytest

from elasticity import NEVER
from harness import ENDLESS, example_job, nodes_with, read_lines, wait_for
from mock_aws import BUCKET


def assert_all_given_back(aws):
    assert not aws.ec2.instances()
    assert not aws.client("ssm").describe_parameters()["Parameters"]
    assert not aws.keys("regrow/control/tickets")


@pytest.mark.extended
def test_a_terminated_instance_is_replaced_and_the_weights_match(aws, site):
    job = site.trainer(ENDLESS, nodes=2, **aws.provider()).start()
    first, second = nodes_with(job.until_training(), "active")
    aws.ec2.terminate(first["machine"])
    after = nodes_with(job.until_training(generation=2), "active")
    assert [node["id"] for node in after] == ["node-2", "node-3"]
    assert (after[0]["machine"], after[0]["worker_pids"]) == (
        second["machine"],
        second["worker_pids"],
    )
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    assert len(aws.made("RunInstances")) == 3
    assert job.status()["checkpoint"].startswith("s3://team-bucket/regrow/checkpoints/job/step-")
    assert_all_given_back(aws)


@pytest.mark.extended
def test_a_launch_that_ec2_refuses_is_bad_input(aws, site):
    aws.fail("RunInstances", "InvalidGroup.NotFound")
    assert (
        "RunInstances failed with InvalidGroup"
        in site.trainer({}, **aws.provider()).run(code=2).stderr
    )
    assert_all_given_back(aws)


WHAT_A_NODE_HAS = """
import json, os, pathlib, subprocess, torch, regrow

@regrow.resilient
def main(run):
    print("the secret is", os.environ["HF_TOKEN"])
    (run.output_dir / "seen.json").write_text(json.dumps({
        "files": sorted(str(path) for path in pathlib.Path().rglob("*") if path.is_file()),
        "order": pathlib.Path(os.environ["REGROW_NODE_ROOT"], "order").read_text().split(),
        "regrow": regrow.__file__,
        "key_length": len(os.environ["HF_TOKEN"]),
        "tool": subprocess.check_output("./tool.sh", text=True),
    }))
main()
"""


def example_on_one_node(aws):
    """The manual's job file, with the stack that it names, and the mock's image and Python."""
    group = aws.client("ec2").create_security_group(GroupName="g", Description="g")["GroupId"]
    network = {"Subnets": aws.ec2.subnets[0], "NodeSecurityGroup": group}
    aws.create_stack({"Bucket": BUCKET, "NodeInstanceProfile": aws.ec2.profile, **network})
    example = example_job("ec2") | {"python": sys.executable, "nodes": 1, "spares": 0}
    example["provider"] |= {"ami": aws.ec2.ami, "status_interval": 0.3}
    return example


@pytest.mark.extended
def test_a_folder_becomes_a_running_node_and_no_secret_travels_with_it(aws, site):
    project = site.folder / "project"
    (project / "data").mkdir(parents=True)
    for name, text in {
        "train.py": WHAT_A_NODE_HAS,
        ".gitignore": "data/\n*.sh\n!tool.sh",
        "data/big.bin": "",
        "requirements.txt": "# no index is within reach",
        "tool.sh": "#!/bin/sh\necho $GREETING",
        "boot.sh": "echo lifecycle >>$REGROW_NODE_ROOT/order\r\n",
    }.items():
        (project / name).write_text(text)
    (project / "tool.sh").chmod(0o755)
    site.env["HF_TOKEN"] = "correct-horse-battery"
    example = example_on_one_node(aws)
    example["setup"] += "\necho setup >>$REGROW_NODE_ROOT/order"
    example["provider"]["lifecycle_script"] = "boot.sh"
    job = site.job(**example, workdir="project", env={"GREETING": "it's $(here)"})
    assert "the secret is ***" in job.run().stdout
    seen = json.loads((job.folder / "output/seen.json").read_text())
    assert seen.pop("regrow").startswith(str(site.folder / "machines"))
    assert seen == {
        "files": [".gitignore", "requirements.txt", "tool.sh", "train.py"],
        "order": ["lifecycle", "setup"],
        "key_length": 21,
        "tool": "it's $(here)\n",
    }
    [stored], [launch] = aws.made("PutParameter"), aws.made("RunInstances")
    assert stored.params["Type"] == "SecureString"
    assert launch.params["NetworkInterface.1.InterfaceType"] == "efa"
    disks = [path for name in ("machines", "home") for path in (site.folder / name).rglob("*")]
    texts = [base64.b64decode(launch.params["UserData"]), *map(aws.read, aws.keys())]
    for text in texts + [path.read_bytes() for path in disks if path.is_file()]:
        assert stored.params["Value"].encode() not in text
        assert b"correct-horse" not in text
    assert_all_given_back(aws)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("broken", "said"),
    [
        ("setup", "`setup` exited with code 7 after 'no such mount'"),
        pytest.param(
            "lifecycle",
            "provider.lifecycle_script exited with code 7: no such mount",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_a_node_that_cannot_start_says_why(aws, site, broken, said):
    failing = "echo no such mount; exit 7"
    (site.folder / "boot.sh").write_text(failing if broken == "lifecycle" else "")
    fields = aws.provider(lifecycle_script="../boot.sh")
    job = site.trainer({}, setup=failing, **fields)
    assert said in job.run(code=1).stderr
    assert "no such mount" in (job.folder / "nodes/node-1.log").read_text()
    assert_all_given_back(aws)


@pytest.mark.soak
def test_warnings_cost_no_step_and_silent_status_calls_cost_nothing(aws, site):
    def ride_out_silence(notices):
        silence = aws.fail("DescribeInstanceStatus", "RequestTimeout", 504)
        wait_for(lambda: silence.hits >= 15)
        silence.end()
        assert sum("status is unknown" in one for one in job.values("notice", "reason")) == notices

    job = site.trainer(ENDLESS, nodes=2, spares=1, **aws.provider()).start()
    first, second = nodes_with(job.until_training(spares=1), "active")
    ride_out_silence(1)
    assert not job.events("generation_ended")

    aws.ec2.impair(first["machine"], "instance")
    [back] = nodes_with(job.until_training(spares=1, generation=2), "spare")
    assert (back["id"], back["machine"]) == (first["id"], first["machine"])
    assert (len(aws.made("RebootInstances")), len(aws.made("RunInstances"))) == (1, 3)
    ride_out_silence(2)

    aws.ec2.schedule(second["machine"], "instance-retirement")
    job.until_training(spares=1, generation=3)
    wait_for(lambda: aws.ec2.instances("terminated") == [second["machine"]])
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("resized", "steps_redone") == [0, 0]
    assert "instance-retirement at 2030-01-02 03:04 UTC" in job.terminal()
    assert_all_given_back(aws)


@pytest.mark.extended
def test_spot_notices_drain_a_node_before_its_deadline(aws, site):
    fields = {"nodes": 3, "elastic": {"min_nodes": 2, **NEVER}, **aws.provider(spot=True)}
    job = site.trainer(ENDLESS, **fields).start()
    first, second, _ = nodes_with(job.until_training(), "active")
    aws.metadata.recommend_rebalance(second["machine"])
    job.until_size(3, resizes=1)

    aws.fail("RunInstances", "InsufficientInstanceCapacity")
    aws.metadata.interrupt(first["machine"], time.time() + 120)
    job.until_size(2, resizes=2)
    aws.ec2.terminate(first["machine"])
    job.until_size(2, resizes=2)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    rebalance, interruption = job.values("resized", "reason")
    assert rebalance == "node-2 has a Spot rebalance recommendation"
    assert interruption.startswith("node-1 has a Spot interruption notice (terminate at ")
    assert not job.events("diagnosed")
    assert_all_given_back(aws)


@pytest.mark.soak
def test_a_new_xid_has_an_instance_rebooted_and_replaced_if_it_comes_again(aws, site):
    def report_xid():
        [path] = aws.machines.root(first["machine"]).rglob("kern.log")
        with path.open("a") as log:
            print("NVRM: Xid (PCI:0000:00:1e): 119, Timeout waiting for RPC from GSP", file=log)

    old = {"setup": "echo 'NVRM: Xid (PCI:0:0:1): 79,' >kern.log"}
    fields = {"nodes": 2, "health": {"kernel_log": "kern.log"}, **old, **aws.provider()}
    job = site.trainer(ENDLESS, **fields).start()
    first = nodes_with(job.until_training(), "active")[0]
    for generation in (2, 3):
        report_xid()
        job.until_training(generation=generation)
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("signal_seen", "cause") == ["xid_119"] * 2
    assert job.values("diagnosed", "action") == ["reboot", "replace"]
    [history] = (site.home / "machines").iterdir()
    assert [entry["what"] for entry in read_lines(history)] == ["lost", "reboot", "lost"]
    assert (len(aws.made("RebootInstances")), len(aws.made("RunInstances"))) == (1, 3)
    assert_all_given_back(aws)


@pytest.mark.soak
def test_a_lone_node_hands_over_through_s3_and_a_block_s_end_stops_the_job(aws, site):
    aws.ec2.reservation = {
        "capacityReservationId": "cr-1",
        "reservationType": "capacity-block",
        "instanceType": "g5.xlarge",
        "availabilityZone": "us-east-1b",
        "state": "active",
        "endDate": "2040-01-01T11:30:00Z",
    }
    job = site.trainer(ENDLESS, **aws.provider(capacity_reservation="cr-1")).start()
    [only] = nodes_with(job.until_training(), "active")
    aws.ec2.impair(only["machine"], "system")
    job.until_training(generation=2)
    assert "Capacity Block cr-1 at 2040-01-01 11:00 UTC" in job.terminal()
    aws.ec2.reservation["endDate"] = "2020-01-01T11:30:00Z"
    job.wait(code=3)
    steps = [note["step"] for note in job.notes("samples")]
    assert steps == list(range(1, len(steps) + 1))
    assert job.values("checkpoint_saved", "step")[-1] == steps[-1]
    assert_all_given_back(aws)


@pytest.mark.extended
def test_the_next_run_takes_over_the_instances_and_replaces_one_that_went_meanwhile(aws, site):
    job = site.trainer(ENDLESS, nodes=2, **aws.provider()).start()
    first, second = nodes_with(job.until_training(), "active")
    job.process.kill()
    job.wait(code=-signal.SIGKILL)
    step = job.notes("samples")[-1]["step"]
    wait_for(lambda: job.notes("samples")[-1]["step"] > step + 3, "steps with no controller")
    aws.ec2.terminate(first["machine"])
    kept, _ = nodes_with(job.start().until_training(generation=2), "active")
    assert (kept["machine"], kept["worker_pids"]) == (second["machine"], second["worker_pids"])
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("taken_over", "term") == [1]
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    assert len(aws.made("RunInstances")) == 3
    assert_all_given_back(aws)


@pytest.mark.extended
@pytest.mark.parametrize(
    "then",
    [
        pytest.param("down", marks=pytest.mark.soak),
        "give up",
        pytest.param("run again with no home", marks=pytest.mark.soak),
    ],
)
def test_nodes_that_no_controller_takes_over_save_and_stop_costing(aws, site, then):
    limits = {"orphan_timeout": 1 if then == "give up" else "1h"}
    job = site.trainer(ENDLESS, recovery=limits, **aws.provider()).start()
    job.until_training()
    job.process.kill()
    job.wait(code=-signal.SIGKILL)
    if then == "run again with no home":
        shutil.rmtree(site.home)
        job.start().until_training()
        job.finish()
        job.assert_undisturbed_result()
        assert "after ending 1 node that had no controller" in job.terminal()
    elif then == "down":
        assert "ended 1 node" in site.regrow("down").stdout
    else:
        wait_for(lambda: not aws.ec2.instances())
        site.regrow("down")
    steps = [note["step"] for note in job.notes("samples")]
    assert steps == list(range(1, len(steps) + 1))
    assert aws.keys(f"regrow/checkpoints/job/step-{steps[-1]:08d}/commit.json")
    assert_all_given_back(aws)
