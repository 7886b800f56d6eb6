"""The stack's IAM policies, applied to calls: actions, S3 and SSM resources, and request tags."""

import re
from fnmatch import fnmatchcase

from cfnlint.decode import cfn_yaml

from regrow.infra.providers.aws.stack import TEMPLATE

BUCKET = "team-bucket"
_VALUES = {"Bucket": BUCKET, "AWS::Partition": "aws", "AWS::Region": "r", "AWS::AccountId": "a"}
_POLICIES = {
    "host": ["HostPolicy", "HostHyperPodPolicy"],
    "node": ["NodePolicy"],
    "sender": ["SenderPolicy"],
}
_RESOURCES = cfn_yaml.load(TEMPLATE)["Resources"]
STATEMENTS = {
    who: [
        one
        for name in names
        for one in _RESOURCES[name]["Properties"]["PolicyDocument"]["Statement"]
    ]
    for who, names in _POLICIES.items()
}
# Rights that AWS checks during a call of another name.
IMPLIED = {
    "ec2:RunInstances": ["ec2:CreateTags", "iam:PassRole"],
    "sagemaker:CreateCluster": ["sagemaker:AddTags", "iam:PassRole"],
}


def lacking(call):
    """The rights that the caller would need, and has not. `user` has every right."""
    if call.who == "user":
        return []
    action = f"{call.service}:{call.name}"
    needs = [(action, resource) for resource in _resources(call)]
    needs += [(implied, None) for implied in IMPLIED.get(action, [])]
    return [need for need in needs if not allows(call.who, *need, tags=_request_tags(call))]


def allows(who, action, resource, tags=None):
    effects = {
        one["Effect"]
        for one in STATEMENTS[who]
        if action in one["Action"] and _covers(one, resource) and _holds(one, tags or {})
    }
    return effects == {"Allow"}


def _resources(call):
    if call.service == "s3":
        bucket = f"arn:aws:s3:::{call.params['Bucket']}"
        return [f"{bucket}/{key}" if key else bucket for key in call.params["Keys"]]
    if call.service == "ssm":
        account = "" if call.params["Name"].startswith("/aws/") else "a"
        return [f"arn:aws:ssm:r:{account}:parameter{call.params['Name']}"]
    return ["arn:aws:ec2:r:a:instance/i-1" if call.name == "RunInstances" else None]


def _request_tags(call):
    keys = {name: key for name, key in call.params.items() if name.endswith(".Key")}
    return {key: call.params.get(name.replace(".Key", ".Value")) for name, key in keys.items()}


def _covers(statement, resource):
    patterns = statement["Resource"]
    patterns = patterns if isinstance(patterns, list) else [patterns]
    return resource is None or any(fnmatchcase(resource, _resolve(one)) for one in patterns)


def _holds(statement, tags):
    wanted = statement.get("Condition", {}).get("StringEquals", {})
    return all(
        tags.get(key.partition("/")[2]) == _resolve(value)
        for key, value in wanted.items()
        if key.startswith("aws:RequestTag/")
    )


def _resolve(value):
    if isinstance(value, str):
        return value
    text = value["Fn::Sub"] if "Fn::Sub" in value else f"${{{value['Ref']}}}"
    return re.sub(r"\$\{(.*?)\}", lambda match: _VALUES.get(match[1], match[0]), text)
