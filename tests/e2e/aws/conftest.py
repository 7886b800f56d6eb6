import json
from pathlib import Path

import pytest

from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job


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
def new_controller(aws, load):
    """A controller with no flow. Machines are not booted unless the test asks for that."""
    aws.machines.enabled = False
    jobs = []

    def new_controller(**fields):
        jobs.append(Controller(open_job(load(**fields))))
        return jobs[-1]

    yield new_controller
    for job in jobs:
        job.close()
