"""What moto's EC2 lacks: idempotent launches, eventual consistency, reservations and statuses."""

import base64
import re
from functools import cached_property

from werkzeug.wrappers import Response

from mock_aws.hyperpod import Refusal


class Ec2:
    def __init__(self, aws):
        self.honours_tokens = True
        self.unseen_calls = 0  # how many later calls do not know a new instance
        self.statuses = {}  # instance -> XML inside its status
        self.reservation = {}
        self._aws, self._replies, self._unseen = aws, {}, {}

    @cached_property
    def subnets(self):
        found = self._aws.client("ec2").describe_subnets()["Subnets"]
        return [one["SubnetId"] for one in sorted(found, key=lambda one: one["AvailabilityZone"])]

    @cached_property
    def ami(self):
        return self._aws.client("ec2").register_image(Name="image", RootDeviceName="/dev/sda1")[
            "ImageId"
        ]

    @cached_property
    def profile(self):
        self._aws.client("iam").create_instance_profile(InstanceProfileName="node")
        return "node"

    def settings(self):
        place = {"subnets": self.subnets[:2], "instance_profile": self.profile}
        return {"ami": self.ami, "instance_type": "g5.xlarge", **place}

    def instances(self, *states):
        found = self._aws.client("ec2").describe_instances()["Reservations"]
        every = [one for reservation in found for one in reservation["Instances"]]
        return [
            one["InstanceId"] for one in every if one["State"]["Name"] in (states or ["running"])
        ]

    def terminate(self, instance):
        self._aws.client("ec2").terminate_instances(InstanceIds=[instance])

    def impair(self, instance, check, status="impaired"):
        self.statuses[instance] = f"<{check}Status><status>{status}</status></{check}Status>"

    def schedule(self, instance, code, description="The host is degraded"):
        when = "<notBefore>2030-01-02T03:04:00Z</notBefore>"
        event = f"<code>{code}</code><description>{description}</description>{when}"
        self.statuses[instance] = f"<eventsSet><item>{event}</item></eventsSet>"

    def answer(self, call, to_moto):
        named = [value for key, value in call.params.items() if key.startswith("InstanceId.")]
        hidden = {name for name, calls in self._unseen.items() if calls > 0 and call.who != "admin"}
        self._unseen |= {name: self._unseen[name] - 1 for name in hidden}
        if hidden.intersection(named):
            raise Refusal("InvalidInstanceID.NotFound")
        if call.name == "DescribeInstanceStatus":
            assert 0 < len(named) <= 100
            items = [f"<instanceId>{one}</instanceId>{self.statuses.get(one, '')}" for one in named]
            return _listing("instanceStatusSet", items)
        if call.name == "DescribeCapacityReservations":
            fields = "".join(f"<{key}>{value}</{key}>" for key, value in self.reservation.items())
            return _listing("capacityReservationSet", [fields])
        if call.name == "DescribeInstances" and call.who != "admin":
            response = to_moto({**call.params, "MaxResults": 5})  # so that there are pages
            return _listing("reservationSet", []) if hidden else response
        if call.name == "RunInstances":
            return self._run(call, to_moto)
        response = to_moto()
        for instance in named if response.status_code == 200 else ():
            self._act(call.name, instance)
        return response

    def _act(self, action, instance):
        machines = self._aws.machines
        if action == "TerminateInstances":
            machines.end(instance)
        elif action == "RebootInstances":
            machines.halt(instance)
            self.statuses.pop(instance, None)
            for script in machines.root(instance).glob("var/lib/cloud/scripts/per-boot/*"):
                self._boot(instance, script)

    def _run(self, call, to_moto):
        token = call.params["ClientToken"]
        asked = {key: value for key, value in call.params.items() if key != "UserData"}
        if self.honours_tokens and token in self._replies:
            if self._replies[token][0] != call.params:
                raise Refusal("IdempotentParameterMismatch")
            return Response(self._replies[token][1])
        # moto has no Capacity Blocks, and keeps one interface for each device index.
        unknown = re.compile(r"NetworkInterface\.([2-9]|\d\d)|InstanceMarketOptions")
        response = to_moto({key: value for key, value in asked.items() if not unknown.match(key)})
        if response.status_code == 200:
            self._replies[token] = call.params, response.data
            instance = re.search(r"<instanceId>(.*?)<", response.get_data(as_text=True))[1]
            self._unseen[instance] = self.unseen_calls
            script = self._aws.machines.root(instance) / "user-data"
            script.write_bytes(base64.b64decode(call.params.get("UserData", "")))
            self._boot(instance, script)
        return response

    def _boot(self, instance, script):
        def switch_off(_):
            if (self._aws.machines.root(instance) / "off").exists():
                self.terminate(instance)

        self._aws.machines.run(instance, script, switch_off)


def _listing(name, items):
    inner = "".join(f"<item>{item}</item>" for item in items)
    return Response(f"<Response><{name}>{inner}</{name}></Response>")
