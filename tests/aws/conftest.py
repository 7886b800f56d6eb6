import json
from pathlib import Path

import pytest

from regrow.infra import specs
from regrow.infra.claim import claim
from regrow.infra.controller import Controller


@pytest.fixture
def load():
    def load(name="job", **fields):
        Path("project").mkdir(exist_ok=True)
        Path("project/train.py").touch()
        Path(f"{name}.yaml").write_text(
            json.dumps({"command": "train.py", "workdir": "project", **fields})
        )
        return specs.from_file(Path(f"{name}.yaml"))

    return load


@pytest.fixture
def open_job(aws, load):
    """A controller with no flow. Machines are not booted unless the test asks for that."""
    aws.machines.enabled = False
    jobs = []

    def open_job(**fields):
        jobs.append(Controller(claim(load(**fields))))
        return jobs[-1]

    yield open_job
    for job in jobs:
        job.close()
