"""Two jobs, from two homes, ask for one checkpoint location."""

import json
from pathlib import Path

import pytest

import without_prefect
from harness import ENDLESS
from regrow.core.checkpoint import layout


@pytest.mark.extended
def test_a_job_trains_on_undisturbed_while_another_is_refused_its_location(bare_site):
    job = bare_site.trainer(ENDLESS, checkpoints={"path": "store"})
    with without_prefect.controlled(job):
        bare_site.env["REGROW_HOME"] = str(bare_site.folder / "two")
        assert "is already running with" in job.run("--fresh", code=2).stderr
        job.until_training()
        (job.out / "finish").touch()
    job.assert_undisturbed_result()
    assert json.loads(Path("store", layout.LEASE).read_text())["released"]
