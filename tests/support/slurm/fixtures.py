"""Fixtures for the tests of Slurm, with and without a cluster."""

import json
from pathlib import Path

import pytest

from regrow.infra.jobs import specs


@pytest.fixture
def load():
    def load(provider=None, **fields):
        Path("train.py").touch()
        provider = {"kind": "slurm", "status_interval": 0.5, **(provider or {})}
        text = json.dumps({"command": "train.py", "provider": provider, **fields})
        Path("job.yaml").write_text(text)
        return specs.from_file(Path("job.yaml"))

    return load
