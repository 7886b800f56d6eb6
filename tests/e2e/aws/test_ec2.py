"""The ec2 provider's calls, against moto. No instance is booted."""

import base64
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Site, wait_for
from regrow.core.common.errors import BadInput
from regrow.core.health import provider_status
from regrow.core.job import events as ev
from regrow.infra.controller import nodes
from regrow.infra.jobs.status import read_status
from regrow.infra.providers import lookup
from regrow.infra.providers.aws import ec2, plugin, staging
from regrow.infra.providers.aws.node import missing_libraries
from regrow.infra.providers.base import ProviderError
from regrow.infra.system import network
from regrow.infra.system.aws_account import AwsAccount

pytestmark = pytest.mark.extended

BLOCK = {
    "capacityReservationId": "cr-1",
    "reservationType": "capacity-block",
    "instanceType": "g5.xlarge",
    "availabilityZone": "us-east-1b",
    "state": "active",
    "startDate": "2039-12-01T11:30:00Z",
    "endDate": "2040-01-01T11:30:00Z",
}


def launch(job, *names):
    return list(job.provider.acquire(names or ["node-1"], job.endpoint))


def last_request(aws):
    return aws.made("RunInstances")[-1].params


def test_every_key_reaches_the_request(aws, new_controller):
    client = aws.client("ec2")
    group = client.create_security_group(GroupName="g", Description="g")["GroupId"]
    client.create_key_pair(KeyName="mine")
    keys = {"security_groups": group, "placement_group": "near", "key_name": "mine", "disk_gb": 200}
    launch(new_controller(**aws.provider(**keys, spot=True, tags={"team": "vision"})))
    request = last_request(aws)
    assert (
        request.items()
        >= {
            "ImageId": aws.ec2.ami,
            "InstanceType": "g5.xlarge",
            "SubnetId": aws.ec2.subnets[0],
            "SecurityGroupId.1": group,
            "IamInstanceProfile.Name": "node",
            "Placement.GroupName": "near",
            "KeyName": "mine",
            "BlockDeviceMapping.1.DeviceName": "/dev/sda1",
            "BlockDeviceMapping.1.Ebs.VolumeSize": "200",
            "InstanceMarketOptions.MarketType": "spot",
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions.HttpTokens": "required",
        }.items()
    )
    tagged = {value for key, value in request.items() if key.endswith("ResourceType")}
    assert tagged == {"instance", "volume", "network-interface", "spot-instances-request"}
    [instance] = client.describe_instances()["Reservations"][0]["Instances"]
    tags = {tag["Key"]: tag["Value"] for tag in instance["Tags"]}
    assert tags.items() >= {"team": "vision", "regrow:job": "job", "regrow:node": "node-1"}.items()


def test_efa_takes_every_network_card_and_keeps_the_job_in_one_subnet(aws, new_controller):
    group = aws.client("ec2").create_security_group(GroupName="g", Description="g")["GroupId"]
    with pytest.raises(BadInput, match=r"g5\.xlarge has no EFA"):
        new_controller(**aws.provider(efa=True, security_groups=group))
    job = new_controller(
        **aws.provider(efa=True, security_groups=group, instance_type="p4d.24xlarge")
    )
    launch(job)
    request = last_request(aws)
    kinds = [value for key, value in request.items() if key.endswith("InterfaceType")]
    assert kinds == ["efa", "efa-only", "efa-only", "efa-only"]
    assert "SubnetId" not in request
    aws.fail("RunInstances", "InsufficientInstanceCapacity", 500)
    assert aws.ec2.subnets[1] not in launch(job, "node-2")[0].reason


def test_nodes_that_must_share_a_subnet_leave_one_with_room_for_only_some(aws, new_controller):
    job, (small, large) = (
        new_controller(nodes=3, **aws.provider(placement_group="near")),
        aws.ec2.subnets[:2],
    )

    def is_full(call):
        return call.params["SubnetId"] == small and len(aws.ec2.instances()) == 2

    aws.fail("RunInstances", "InsufficientInstanceCapacity", 500, when=is_full)
    machines = [one.machine for one in launch(job, "a", "b", "c", "spare")]
    assert [call.params["SubnetId"] for call in aws.made("RunInstances")] == [small] * 3 + [
        large
    ] * 4
    assert (sorted(machines), job.provider.running()) == (
        sorted(aws.ec2.instances()),
        {*"abc", "spare"},
    )


def test_an_elastic_job_takes_a_subnet_with_room_for_its_minimum(aws, new_controller):
    job = new_controller(nodes=4, elastic={"min_nodes": 2}, **aws.provider(placement_group="near"))

    def is_full(call):
        return call.params["SubnetId"] != aws.ec2.subnets[0] or len(aws.ec2.instances()) == 3

    aws.fail("RunInstances", "InsufficientInstanceCapacity", 500, when=is_full)
    launch(job, *"abcd")
    assert job.provider.running() == {*"abc"}


def test_a_type_that_no_subnet_supports_is_not_waited_for(aws, new_controller):
    aws.fail("RunInstances", "Unsupported")
    with pytest.raises(ProviderError, match="Unsupported"):
        launch(new_controller(**aws.provider()))


def test_a_controller_out_of_reach_is_alive_while_its_record_is_fresh(
    aws, new_controller, monkeypatch
):
    job = new_controller(**aws.provider())
    launch(job)
    monkeypatch.setattr(network, "is_own", lambda _: False)
    with pytest.raises(ProviderError, match="is already running"):
        lookup.remote_provider(job.spec).end_orphans(save=False, final=True)
    monkeypatch.setattr(staging, "_ALIVE_SECONDS", -5)
    job.provider.staging.stop_heartbeat()
    assert lookup.remote_provider(job.spec).end_orphans(save=True, final=True) == 1


def test_a_node_whose_start_fails_switches_itself_off(aws, new_controller):
    Path("boot.sh").write_text("exit 1")
    job, aws.machines.enabled = new_controller(**aws.provider(lifecycle_script="../boot.sh")), True
    [launched] = launch(job)
    wait_for(lambda: aws.ec2.instances("terminated") == [launched.machine])
    assert "lifecycle_script exited with code 1" in job.provider.why_gone("node-1")


def test_a_launch_template_is_pinned_and_its_interface_is_moved_to_our_subnet(aws, new_controller):
    data = {
        "ImageId": aws.ec2.ami,
        "InstanceType": "g5.xlarge",
        "IamInstanceProfile": {"Name": aws.ec2.profile},
        "NetworkInterfaces": [{"DeviceIndex": 0, "AssociatePublicIpAddress": True}],
    }
    client, blank = (
        aws.client("ec2"),
        {"ami": None, "instance_type": None, "instance_profile": None},
    )
    client.create_launch_template(LaunchTemplateName="gpu", LaunchTemplateData=data)
    own_script = {**data, "UserData": base64.b64encode(b"#!/bin/sh").decode()}
    client.create_launch_template_version(LaunchTemplateName="gpu", LaunchTemplateData=own_script)
    with pytest.raises(BadInput, match="has user data"):
        new_controller(**aws.provider(launch_template="gpu:2", **blank))
    launch(new_controller(**aws.provider(launch_template="gpu", **blank)))
    assert (
        last_request(aws).items()
        >= {
            "LaunchTemplate.Version": "1",
            "NetworkInterface.1.SubnetId": aws.ec2.subnets[0],
            "NetworkInterface.1.AssociatePublicIpAddress": "true",
        }.items()
    )


def test_a_capacity_block_is_waited_for_and_used_in_its_own_zone(aws, new_controller):
    aws.ec2.reservation = {**BLOCK, "state": "scheduled"}
    job = new_controller(**aws.provider(capacity_reservation="cr-1"))
    assert launch(job)[0].reason == "cr-1 is scheduled, and starts at 2039-12-01 11:30 UTC"
    aws.ec2.reservation = BLOCK
    launch(job)
    target = "CapacityReservationTarget.CapacityReservationId"
    assert (
        last_request(aws).items()
        >= {
            "SubnetId": aws.ec2.subnets[1],
            "InstanceMarketOptions.MarketType": "capacity-block",
            f"CapacityReservationSpecification.{target}": "cr-1",
        }.items()
    )
    assert job.provider.poll_status().end.detail.endswith("2040-01-01 11:00 UTC")


def test_with_no_capacity_each_subnet_and_type_is_tried_and_then_the_job_waits(aws, new_controller):
    fields = aws.provider(instance_type=["g5.xlarge", "g5.2xlarge"])
    job = new_controller(**fields)
    dry = aws.fail("RunInstances", "InsufficientInstanceCapacity", 500)
    with ThreadPoolExecutor() as threads:
        acquiring = threads.submit(nodes.acquire, job)
        wait_for(lambda: dry.hits > 8)
        status = read_status(job.folder)
        tried = [
            (call.params["InstanceType"], call.params["SubnetId"])
            for call in aws.made("RunInstances")
        ]
        dry.when = lambda call: call.params["InstanceType"] == "g5.xlarge"
        wait_for(lambda: job.state.nodes["node-1"].machine)
        job.record(ev.StopRequested(reason="the test is over"))
        acquiring.result()
    assert tried[:4] == [
        (kind, subnet) for kind in ("g5.xlarge", "g5.2xlarge") for subnet in aws.ec2.subnets[:2]
    ]
    assert status.state == "waiting"
    assert f"g5.2xlarge in {aws.ec2.subnets[1]}: InsufficientInstanceCapacity" in status.reason
    assert job.folder.journal.read_text().count("node_delayed") == 1
    assert len(aws.ec2.instances()) == 1


@pytest.mark.parametrize(("honours_tokens", "unseen_calls"), [(True, 3), (False, 0), (False, 2)])
def test_a_launch_whose_reply_is_lost_leaves_one_instance(
    aws, new_controller, honours_tokens, unseen_calls
):
    aws.ec2.honours_tokens, aws.ec2.unseen_calls = honours_tokens, unseen_calls
    job = new_controller(**aws.provider())
    aws.fail("RunInstances", "InternalError", 500, times=1, after=True)
    assert "AWS is not answering" in launch(job)[0].reason
    [launched] = launch(job)
    assert len({call.params["ClientToken"] for call in aws.made("RunInstances")}) == 1
    for _ in range(3):
        assert job.provider.running() == {"node-1"}
    assert aws.ec2.instances() == [launched.machine]


def test_throttling_is_ridden_out_and_a_refusal_is_reported(aws, new_controller, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    job = new_controller(**aws.provider())
    throttle = aws.fail("RunInstances", "RequestLimitExceeded", 503, times=1)
    assert (launch(job)[0].kind, throttle.hits) == ("node_launched", 1)
    aws.fail("RunInstances", "InvalidKeyPair.NotFound")
    with pytest.raises(ProviderError, match=r"RunInstances failed with InvalidKeyPair\.NotFound"):
        launch(job, "node-2")


def test_an_instance_that_is_not_visible_yet_counts_and_is_still_released(
    aws, new_controller, monkeypatch
):
    job = new_controller(**aws.provider())
    aws.ec2.unseen_calls = 4
    launch(job)
    assert job.provider.running() == {"node-1"}
    job.provider.release(["node-1"])
    assert not aws.ec2.instances()
    launch(job, "node-2")
    monkeypatch.setattr(ec2, "_UNSEEN_SECONDS", 0)
    assert job.provider.running() == set()


def test_when_one_of_eight_is_preempted_exactly_one_is_requested(aws, new_controller):
    job = new_controller(nodes=8, **aws.provider(spot=True))

    def start_what_is_wanted():
        for node in nodes.wanted(job):
            job.record(ev.NodeRequested(node=node, reason=""))
            job.record(launch(job, node)[0])
            job.record(ev.NodeJoined(node=node, host="", pid=1))
        return {node.id: node.machine for node in job.state.nodes_with("joined")}

    before = start_what_is_wanted()
    aws.ec2.terminate(before.pop("node-7"))
    [finding] = job.provider.poll_status().findings
    job.record(provider_status.event_for_finding(job.state, finding, 0))
    nodes.release(job)
    after = start_what_is_wanted()
    assert after.keys() - before.keys() == {"node-9"}
    assert before.items() < after.items()
    assert (len(aws.made("RunInstances")), sorted(aws.ec2.instances())) == (
        9,
        sorted(after.values()),
    )
    assert any("NextToken" in call.params for call in aws.made("DescribeInstances"))


def test_only_what_ec2_states_is_a_finding(aws, new_controller):
    job = new_controller(**aws.provider())
    machines = [one.machine for one in launch(job, *"abcdef")]
    aws.ec2.impair(machines[0], "instance")
    aws.ec2.impair(machines[1], "system")
    aws.ec2.impair(machines[2], "system", "insufficient-data")
    aws.ec2.schedule(machines[3], "system-reboot")
    aws.ec2.schedule(machines[4], "system-reboot", "[Completed] A reboot")
    aws.client("ec2").stop_instances(InstanceIds=[machines[5]])
    found = {finding.node: finding.verdict for finding in job.provider.poll_status().findings}
    assert found == {"a": "reboot", "b": "replace", "d": "replace", "f": "gone"}
    aws.fail("ec2", "RequestTimeout", 504, times=1)
    assert job.provider.running() == set("abcde")


def test_what_could_not_be_released_is_said_and_left_for_regrow_down(aws, new_controller, tmp_path):
    job, other = new_controller(**aws.provider()), new_controller(name="other", **aws.provider())
    launch(job, "node-1", "node-2")
    [spared] = launch(other)
    refusal = aws.fail("TerminateInstances", "UnauthorizedOperation", 403)
    job.close()
    assert "run `regrow down`" in job.folder.journal.read_text()
    site = Site(tmp_path)
    assert "job may still hold nodes" in site.regrow("stop", "job", "--force", code=1).stderr
    refusal.end()
    site.env["REGROW_HOME"] = str(tmp_path / "another home")
    assert "is already running" in site.regrow("down", "--job", "other.yaml", code=1).stderr
    assert "controlled from 127.0.0.1" in site.regrow("run", "other.yaml", code=2).stderr
    assert "ended 2 nodes" in site.regrow("down", "--job", "job.yaml").stdout
    assert aws.ec2.instances() == [spared.machine]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"bucket": "absent"}, "provider.bucket is absent: .*NoSuchBucket.*Create the bucket"),
        ({"ami": "ami-0"}, "provider.ami"),
        ({"subnets": "subnet-0"}, "provider.subnets is subnet-0"),
        ({"launch_template": "absent"}, "provider.launch_template is absent"),
        ({"stack": "absent"}, "provider.stack is absent"),
        ({"profile": "absent"}, "aws configure list-profiles"),
        ({"capacity_reservation": "cr-1", "instance_type": "g5.2xlarge"}, "is for g5.xlarge"),
        ({"controller_host": "192.0.2.1"}, "not an IPv4 address of this machine"),
        ({"lifecycle_script": "../long.sh"}, "is too long"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_launched(
    aws, new_controller, monkeypatch, keys, said
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    aws.ec2.reservation = BLOCK
    Path("long.sh").write_text(os.urandom(16_000).hex())
    with pytest.raises(BadInput, match=said):
        new_controller(**aws.provider(**keys))
    assert not aws.made("RunInstances")
    assert not list(Path("home").glob("jobs/*"))


@pytest.mark.parametrize(
    ("unset", "said"), [("AWS_ACCESS_KEY_ID", "Set AWS_PROFILE"), ("AWS_REGION", "provider.region")]
)
def test_missing_credentials_or_region_are_bad_input(aws, load, tmp_path, unset, said):
    load(**aws.provider())
    site = Site(tmp_path)
    del site.env[unset]
    assert said in site.regrow("run", "job.yaml", code=2).stderr


def test_a_machine_outside_the_vpc_is_told_to_send_the_job(aws, monkeypatch):
    account = AwsAccount(None)
    monkeypatch.setattr(plugin, "_ON_THIS_MACHINE", ())
    monkeypatch.setattr(network, "address_towards", lambda _: "172.31.5.5")
    assert plugin._address_in_vpc(account, aws.ec2.subnets) == "172.31.5.5"
    monkeypatch.setattr(network, "address_towards", lambda _: "192.168.1.20")
    with pytest.raises(BadInput, match="regrow send"):
        plugin._address_in_vpc(account, [])


def test_a_node_that_only_trains_loads_neither_boto3_nor_prefect():
    code = "import sys, regrow.infra.agent.main, regrow.training.api.entry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"boto3", "botocore", "prefect"}.intersection(loaded)


def test_a_node_installs_only_the_libraries_that_it_lacks():
    assert missing_libraries("2.13.0", {"numpy": 1, "no-such-library": 5}) == ["no-such-library>=5"]
