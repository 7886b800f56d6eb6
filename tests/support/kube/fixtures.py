"""Fixtures for the tests of Kubernetes, with and without a cluster."""

import json
from pathlib import Path

import pytest

from regrow.infra.jobs import specs


@pytest.fixture
def load():
    def load(name="job", **fields):
        Path("job.json").write_text(json.dumps({"name": name, "command": "train.py", **fields}))
        return specs.from_file(Path("job.json"))

    return load
