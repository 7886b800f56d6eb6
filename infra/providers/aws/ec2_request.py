"""Builds RunInstances requests from the `ec2` provider's keys."""

from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.config.providers.aws import Ec2Spec
from regrow.core.health.provider_status import CapacityEnd
from regrow.infra.providers.aws.provider import NoCapacityYet
from regrow.infra.system.aws_account import AwsAccount, Json, as_bad_input

# EC2 begins to terminate a Capacity Block's instances this long before the block ends.
RECLAIMED_EARLY = timedelta(minutes=30)
_OVER = ("expired", "cancelled", "cancelling", "failed", "payment-failed", "unsupported")
_INTERFACE_KEYS = (
    *("DeviceIndex", "NetworkCardIndex", "InterfaceType", "Groups", "SubnetId"),
    *("AssociatePublicIpAddress", "DeleteOnTermination"),
)


class InstanceChoice(NamedTuple):
    """An instance type and a subnet. A blank is left to the launch template or the default VPC."""

    instance_type: str
    subnet: str

    def __str__(self) -> str:
        return " in ".join(filter(None, self)) or "the launch template"


class InstanceRequests:
    """Builds requests. Lookups are cached, so that a replacement gets the image of the others."""

    def __init__(self, spec: Ec2Spec, account: AwsAccount) -> None:
        self._spec = spec
        self._account = account
        self._efa_counts: dict[str, int] = {}

    def check(self) -> list[str]:
        """Refuse keys that cannot work, and return the nodes' subnets."""
        spec = self._spec
        with as_bad_input(f"provider.launch_template is {spec.launch_template}"):
            self._check_template()
        with as_bad_input(f"provider.ami is {spec.ami}"):
            self._image  # noqa: B018
        with as_bad_input(f"provider.subnets is {', '.join(spec.subnets)}"):
            self._zones  # noqa: B018
        with as_bad_input(f"provider.capacity_reservation is {spec.capacity_reservation}"):
            self._check_reservation()
        with as_bad_input(f"provider.instance_type is {', '.join(spec.instance_type)}"):
            for choice in self.choices:
                self._network(choice)
        interfaces = self._template.get("NetworkInterfaces", [])
        return spec.subnets or [one["SubnetId"] for one in interfaces if "SubnetId" in one]

    @cached_property
    def choices(self) -> list[InstanceChoice]:
        """The choices in the order to try them: every subnet before another instance type."""
        subnets, reservation = self._spec.subnets, self._reservation_at_start
        if reservation:
            zone = reservation["AvailabilityZone"]
            subnets = [subnet for subnet in subnets if self._zones[subnet] == zone]
        kinds = self._spec.instance_type
        return [
            InstanceChoice(kind, subnet) for kind in kinds or [""] for subnet in subnets or [""]
        ]

    def require_active(self) -> None:
        """Raise if the capacity reservation has not begun, or is over."""
        if (found := self._reservation()) and found["State"] != "active":
            message = f"{found['CapacityReservationId']} is {found['State']}"
            if found["State"] in _OVER:
                raise BadInput(message)
            start = found.get("StartDate")
            raise NoCapacityYet(
                f"{message}, and starts at {start:%Y-%m-%d %H:%M %Z}" if start else message
            )

    def end(self) -> CapacityEnd | None:
        """Return the end of the Capacity Block. It is not cached, as a block can be extended."""
        found = self._reservation()
        if not (found and _is_block(found)):
            return None
        when = found["EndDate"] - RECLAIMED_EARLY
        block = found["CapacityReservationId"]
        detail = (
            f"EC2 takes back the nodes of the Capacity Block {block} at {when:%Y-%m-%d %H:%M %Z}"
        )
        return CapacityEnd(when.timestamp(), detail)

    def build(self, choice: InstanceChoice, tags: dict[str, str]) -> Json:
        """Build the request for one instance, without its user data."""
        spec, reservation = self._spec, self._reservation_at_start
        tagged = [
            "instance",
            "volume",
            "network-interface",
            *["spot-instances-request"] * spec.spot,
        ]
        pairs = [{"Key": key, "Value": value} for key, value in tags.items()]
        profile = spec.instance_profile or ""
        placement = {"GroupName": spec.placement_group} if spec.placement_group else {}
        if reservation and not choice.subnet and "NetworkInterfaces" not in self._template:
            placement["AvailabilityZone"] = reservation["AvailabilityZone"]
        request = {
            "MinCount": 1,
            "MaxCount": 1,
            "LaunchTemplate": self._template_version
            and {
                "LaunchTemplateId": self._template_version["LaunchTemplateId"],
                "Version": str(self._template_version["VersionNumber"]),
            },
            "ImageId": self._image["ImageId"],
            "InstanceType": choice.instance_type,
            "KeyName": spec.key_name,
            "Placement": placement,
            "IamInstanceProfile": profile and {"Arn" if ":" in profile else "Name": profile},
            "BlockDeviceMappings": spec.disk_gb and [self._root_disk(spec.disk_gb)],
            "InstanceMarketOptions": self._market(),
            "CapacityReservationSpecification": reservation
            and {"CapacityReservationTarget": {"CapacityReservationId": spec.capacity_reservation}},
            # A node that has permanently lost its controller switches itself off.
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": self._template.get("MetadataOptions") is None
            and {"HttpTokens": "required"},
            "TagSpecifications": [{"ResourceType": kind, "Tags": pairs} for kind in tagged],
            **self._network(choice),
        }
        return {key: value for key, value in request.items() if value}

    def _market(self) -> Json | None:
        if self._spec.spot:
            once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            return {"MarketType": "spot", "SpotOptions": once}
        reservation = self._reservation_at_start
        return {"MarketType": "capacity-block"} if reservation and _is_block(reservation) else None

    def _root_disk(self, gigabytes: int) -> Json:
        disk = {"VolumeSize": gigabytes, "VolumeType": "gp3", "DeleteOnTermination": True}
        return {"DeviceName": self._image["RootDeviceName"], "Ebs": disk}

    def _network(self, choice: InstanceChoice) -> Json:
        """EC2 refuses a subnet or groups beside a list of interfaces, so they go inside it."""
        groups = self._spec.security_groups
        interfaces = self._template.get("NetworkInterfaces", [])
        if self._spec.efa:
            # Only the first needs an IP address. Each other network card gets a bare EFA.
            interfaces = [
                {
                    "NetworkCardIndex": card,
                    "DeviceIndex": min(card, 1),
                    "InterfaceType": "efa-only" if card else "efa",
                    "DeleteOnTermination": True,
                }
                for card in range(self._efa_count(choice))
            ]
        elif not interfaces:
            return {"SubnetId": choice.subnet, "SecurityGroupIds": groups}
        elif not (choice.subnet or groups):
            return {}
        ours = {
            key: value for key, value in (("SubnetId", choice.subnet), ("Groups", groups)) if value
        }
        kept = [{key: one[key] for key in _INTERFACE_KEYS if key in one} for one in interfaces]
        return {"NetworkInterfaces": [one | ours for one in kept]}

    def _efa_count(self, choice: InstanceChoice) -> int:
        kind = choice.instance_type or self._template["InstanceType"]
        if kind not in self._efa_counts:
            found = self._account.client("ec2").describe_instance_types(InstanceTypes=[kind])
            network = found["InstanceTypes"][0]["NetworkInfo"]
            if not network.get("EfaSupported"):
                raise BadInput(f"provider.efa: {kind} has no EFA. Remove the key or the type.")
            self._efa_counts[kind] = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
        return self._efa_counts[kind]

    @cached_property
    def _template_version(self) -> Json:
        if not self._spec.launch_template:
            return {}
        name, _, version = self._spec.launch_template.partition(":")
        which = {"LaunchTemplateId" if name.startswith("lt-") else "LaunchTemplateName": name}
        found = self._account.client("ec2").describe_launch_template_versions(
            **which, Versions=[version or "$Default"]
        )
        return dict(found["LaunchTemplateVersions"][0])

    @property
    def _template(self) -> Json:
        return dict(self._template_version.get("LaunchTemplateData", {}))

    def _check_template(self) -> None:
        spec, template = self._spec, self._template
        needed = {
            "ami": "ImageId",
            "instance_type": "InstanceType",
            "instance_profile": "IamInstanceProfile",
        }
        for key, field in needed.items():
            if not (getattr(spec, key) or template.get(field)):
                raise BadInput(
                    f"provider.{key} is required, as the launch template has no {field}."
                )
        if template.get("DisableApiTermination"):
            raise BadInput(
                f"provider.launch_template: {spec.launch_template} has termination protection, so "
                "its nodes could not be given back. Use a version without it."
            )
        if template.get("UserData") and not spec.lifecycle_script:
            raise BadInput(
                f"provider.launch_template: {spec.launch_template} has user data, which Regrow's "
                "own would replace. Save it as a file, and name that as provider.lifecycle_script."
            )

    @cached_property
    def _image(self) -> Json:
        ami = self._spec.ami or self._template["ImageId"]
        if ami.startswith("resolve:ssm:"):
            found = self._account.client("ssm").get_parameter(Name=ami.removeprefix("resolve:ssm:"))
            ami = found["Parameter"]["Value"]
        for image in self._account.client("ec2").describe_images(ImageIds=[ami])["Images"]:
            return dict(image)
        region = self._account.session.region_name
        raise BadInput(
            f"provider.ami: there is no {ami} in {region}. An AMI belongs to one region."
        )

    @cached_property
    def _zones(self) -> dict[str, str]:
        if not self._spec.subnets:
            return {}
        found = self._account.client("ec2").describe_subnets(SubnetIds=self._spec.subnets)
        return {one["SubnetId"]: one["AvailabilityZone"] for one in found["Subnets"]}

    @cached_property
    def _reservation_at_start(self) -> Json | None:
        return self._reservation()

    def _reservation(self) -> Json | None:
        if not self._spec.capacity_reservation:
            return None
        found = self._account.client("ec2").describe_capacity_reservations(
            CapacityReservationIds=[self._spec.capacity_reservation]
        )
        return dict(found["CapacityReservations"][0])

    def _check_reservation(self) -> None:
        if not (found := self._reservation_at_start):
            return
        which = f"provider.capacity_reservation: {self._spec.capacity_reservation}"
        kind, zone = found["InstanceType"], found["AvailabilityZone"]
        if found["State"] in _OVER:
            raise BadInput(f"{which} is {found['State']}. Name one that is active or scheduled.")
        if (self._spec.instance_type or [self._template["InstanceType"]]) != [kind]:
            raise BadInput(f"{which} is for {kind}. Make that the only provider.instance_type.")
        if self._spec.subnets and zone not in self._zones.values():
            raise BadInput(f"{which} is in {zone}. Add a subnet of that zone to provider.subnets.")


def _is_block(reservation: Json) -> bool:
    return reservation.get("ReservationType") == "capacity-block"
