"""A finished job is run again from an empty home, as in a pipeline."""

import json
from pathlib import Path

import pytest

from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.storage import ownership
from regrow.infra.storage.object_store import FolderObjectStore


def test_other_code_is_refused_only_if_the_run_has_finished(monkeypatch):
    homes = iter(range(9))
    fields = {"name": "job", "command": ["train.py"], "checkpoints": {"path": "store"}}
    Path("job.yaml").write_text(json.dumps(fields))

    def run(code, *, finished, **flags):
        monkeypatch.setenv("REGROW_HOME", str(Path(f"home-{next(homes)}").absolute()))
        Path("train.py").write_text(code)
        claimed = open_job(specs.from_file(Path("job.yaml")), **flags)
        marker = layout.CheckpointMarker(
            job="job", step=1, time=0, epoch=1, generation=1, sha256={}
        )
        FolderObjectStore(Path("store")).write(
            "step-00000001/regrow.json", marker.model_dump_json().encode()
        )
        ownership.LeaseRenewer(claimed.spec, pytest.fail).end(release=True, finished=finished)
        claimed.writer.close()
        claimed.lock.close()
        return claimed.state.started.reason

    assert run("LR = 1", finished=False) == "a new job"
    assert run("LR = 2", finished=True) == "resuming"
    assert run("LR = 2", finished=True) == "resuming"
    with pytest.raises(BadInput, match=r"(?s)has finished .* other code.*--fresh.*--resume"):
        run("LR = 3", finished=True)
    assert run("LR = 3", finished=True, resume=True) == "resuming"
    assert run("LR = 4", finished=True, fresh=True).startswith("starting over")
