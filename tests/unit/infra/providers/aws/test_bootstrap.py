"""A HyperPod machine keeps its bootstrap, which therefore meets the jobs of other releases."""

import json
import sys
from unittest import mock

import pytest

from regrow.core.config.spec import JobSpec
from regrow.infra.providers.aws import bootstrap, node
from regrow.infra.providers.aws.node_config import AwsNodeConfig

_FIELDS = {
    **dict.fromkeys(["id", "python", "build", "log", "at_work", "job", "node", "bucket"], "x"),
    **dict.fromkeys(["code", "torch", "token_parameter", "url", "certificate"], "x"),
    "requires": [],
    "epoch": 1,
    "spec": JobSpec(name="job", command=["train.py"]).model_dump(mode="json"),
}


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({"module": node.__name__}, node.__name__),
        ({"module": "regrow.of_a_later_release"}, "regrow.of_a_later_release"),
        ({}, "regrow infra aws node".replace(" ", ".")),  # a path of that release, not of this one
    ],
)
def test_the_bootstrap_runs_the_module_of_the_release_that_wrote_the_config(
    named, expected, tmp_path, monkeypatch
):
    config = _FIELDS | named
    assert AwsNodeConfig.model_validate_json(json.dumps(config)).module == named.get("module")
    (python := tmp_path / "venv/bin/python").parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$4" >"$5/ran"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "boto3", mock.Mock())
    machine = bootstrap.Bootstrap(tmp_path, {})
    monkeypatch.setattr(machine, "read", lambda *_: config)
    machine.run_agent("key", config, tmp_path)
    assert (tmp_path / "ran").read_text() == f"{expected}\n"
