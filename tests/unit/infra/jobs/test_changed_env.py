"""A job file whose `env` has changed between two controllers."""

import json
from pathlib import Path

import pytest

from regrow.core.common.errors import BadInput
from regrow.core.job import events as ev
from regrow.infra.jobs import specs, takeover
from regrow.infra.jobs.opening import open_job


def job(**env):
    Path("train.py").touch()
    Path("job.yaml").write_text(json.dumps({"command": ["train.py"], "env": env}))
    return specs.from_file(Path("job.yaml"))


def run(spec, outcome="succeeded", **flags):
    claimed = open_job(spec, **flags)
    claimed.writer.append(ev.JobEnded(time=1.0, outcome=outcome, reason="it has ended"))
    claimed.writer.close()
    claimed.lock.close()
    return claimed.state.started.reason


def test_a_finished_job_is_refused_with_another_variable_but_not_with_another_secret():
    run(job(LR="0.1", HF_TOKEN="hf_" + "a1" * 17))
    assert run(job(LR="0.1", HF_TOKEN="hf_" + "b2" * 17)) == "resuming"
    with pytest.raises(BadInput, match=r"has finished, and env\.LR has changed"):
        run(job(LR="0.2"))
    assert run(job(LR="0.2"), "stopped", resume=True) == "resuming, with the changes to env.LR"
    assert run(job()) == "resuming, with the changes to env.LR"


def test_nodes_are_not_taken_over_without_a_secret_that_they_were_given(monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    stored = job(HF_TOKEN="hf_" + "a1" * 17)
    monkeypatch.setattr(takeover, "adoptable_run", lambda *_: (stored, None))
    with pytest.raises(BadInput, match="HF_TOKEN is not set here"):
        open_job(job(), takeover_mode="restart")
