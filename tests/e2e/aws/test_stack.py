"""The CloudFormation template, and the way from a laptop to its controller host.

Every test with the `aws` fixture also holds each call that it makes against the stack's policies.
"""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import botocore.session
import pytest
from botocore import xform_name
from cfnlint.decode import cfn_yaml

from harness import ROOT, Site
from mock_aws import policies
from regrow.core.common.errors import BadInput
from regrow.infra.providers import bundle
from regrow.infra.providers.aws import plugin
from regrow.infra.providers.aws.stack import TEMPLATE

S3_RIGHTS = {
    "list_objects_v2": ["ListBucket"],
    "list_multipart_uploads": ["ListBucketMultipartUploads"],
    "delete_objects": ["DeleteObject"],
    "copy_object": ["GetObject", "PutObject"],
}
NOT_AWS = {"search", "create_experiment"}  # `re`'s and MLflow's


def rights_in_the_source():
    """Each API operation that is named anywhere in infra/, as an IAM action."""
    words = set()
    for path in ROOT.glob("infra/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            words.add(
                getattr(node, "attr", None) or (isinstance(node, ast.Constant) and node.value)
            )
    rights = set()
    for service in ("ec2", "s3", "ssm", "sagemaker", "cloudformation", "cloudwatch"):
        for name in botocore.session.get_session().get_service_model(service).operation_names:
            if (method := xform_name(name)) in words - NOT_AWS:
                rights |= {f"{service}:{right}" for right in S3_RIGHTS.get(method, [name])}
    return rights | {one for right in rights for one in policies.IMPLIED.get(right, [])}


def test_the_policies_grant_what_the_code_calls_and_no_more():
    by_aws = ("ForTheTunnel", "ForTheTunnelOnceOpen", "ForTheFirstSpotInstance")
    statements = [one for listed in policies.STATEMENTS.values() for one in listed]
    granted = {
        action for one in statements if one.get("Sid") not in by_aws for action in one["Action"]
    }
    assert granted == rights_in_the_source()


def test_a_node_can_change_nothing_that_another_machine_runs_and_read_no_secret():
    bucket = f"arn:aws:s3:::{policies.BUCKET}"
    assert policies.allows("node", "s3:PutObject", f"{bucket}/checkpoints/a")
    assert not policies.allows("node", "s3:PutObject", f"{bucket}/regrow/control/sent/a")
    assert not policies.allows(
        "node", "ssm:GetParameter", "arn:aws:ssm:r:a:parameter/regrow/secrets/a"
    )
    assert not policies.allows("host", "ec2:RunInstances", "arn:aws:ec2:r:a:instance/untagged")


def test_the_written_template_passes_cfn_lint_and_names_this_build(aws, tmp_path):
    site = Site(tmp_path)
    url = site.regrow("stack", "--bucket", "team-bucket").stdout.rpartition("Build=")[2].strip()
    lint = Path(sys.executable).with_name("cfn-lint")
    subprocess.run([lint, "--region", "us-east-1", "--template", "regrow-stack.yaml"], check=True)
    template = cfn_yaml.load("regrow-stack.yaml")
    host = template["Resources"]["HostTemplate"]["Properties"]["LaunchTemplateData"]
    subprocess.run(
        ["bash", "-n"], input=host["UserData"]["Fn::Base64"]["Fn::Sub"], text=True, check=True
    )
    assert re.fullmatch(template["Parameters"]["Build"]["AllowedPattern"], url)
    wheel = Path(Path(url).name)
    wheel.write_bytes(aws.read(url.removeprefix("s3://team-bucket/")))
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", "installed", wheel], check=True, capture_output=True)
    assert (
        Path("installed/regrow/infra/providers/aws/stack.yaml").read_text() == TEMPLATE.read_text()
    )
    assert Path("installed/bin/regrow").exists()


def test_a_stack_s_outputs_fill_in_what_the_job_file_leaves_out(aws, load):
    given = {"Bucket": "team-bucket", "Subnets": "subnet-1,subnet-2", "NodeSecurityGroup": "sg-1"}
    aws.create_stack({name: given.get(name, name) for name in cfn_yaml.load(TEMPLATE)["Outputs"]})
    keys = {"kind": "ec2", "stack": "regrow", "ami": "ami-1", "instance_type": "g5.xlarge"}
    spec = plugin.complete(load(provider={**keys, "security_groups": "sg-2"}))
    assert (spec.provider.subnets, spec.provider.security_groups) == (
        ["subnet-1", "subnet-2"],
        ["sg-2"],
    )
    assert spec.provider.instance_profile == "NodeInstanceProfile"
    assert spec.checkpoints.path == "s3://team-bucket/regrow/checkpoints/job"


def test_the_bundle_holds_what_git_would_add(load):
    ignored = {
        ".gitignore": "*.log\n/project/top\n",
        "project/.gitignore": "data/\n!keep.log\n",
        "project/a/.gitignore": "b*\n!data/\n",
    }
    files = [
        "top",
        "x.log",
        "keep.log",
        "data/keep.log",
        "a/top",
        "a/b.py",
        "a/c.py",
        "a/data/d",
        "é f.py",
    ]
    for name, text in {**{f"project/{name}": "" for name in files}, **ignored}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    spec = load()
    subprocess.run(["git", "init", "-q"], check=True)
    listing = [
        "git",
        "-c",
        "core.excludesFile=",
        "ls-files",
        "-z",
        "--others",
        "--exclude-standard",
    ]
    added = subprocess.check_output(listing, cwd="project", text=True).strip("\0").split("\0")
    Path("project/env").mkdir()
    Path("project/env/pyvenv.cfg").touch()
    Path("project/loop").symlink_to(".")
    assert sorted(bundle.code_files(spec)) == sorted(added)
    for name in ("one.zip", "two.zip"):
        Path("project/train.py").touch()
        bundle.write_archive(bundle.code_files(spec), Path(name))
    assert Path("one.zip").read_bytes() == Path("two.zip").read_bytes()
    assert "a/data/d" in zipfile.ZipFile("one.zip").namelist()


def test_a_folder_that_cannot_be_sent_is_refused(load):
    spec = load()
    Path("project/.gitignore").write_text("train.py")
    with pytest.raises(BadInput, match="would not reach the nodes"):
        bundle.code_files(spec)
    with Path("project/data.bin").open("wb") as sparse:
        sparse.truncate(2**31)
    with pytest.raises(BadInput, match=r"2\.0 GiB.*data\.bin"):
        bundle.code_files(spec)
