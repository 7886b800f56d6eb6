"""A deployment's restart has the secrets under `env`, whatever has become of the job file."""

import json
from pathlib import Path

import pytest

from regrow.core.recovery.run_requests import RunRequest
from regrow.flows import opening, train
from regrow.flows.restarts import RunAttempt
from regrow.infra.jobs import run_requests
from regrow.infra.state.home import home

KEY = "0f3a9c1d7b5e42688a1c"


def holders():
    return [one for one in home().rglob("*") if one.is_file() and KEY.encode() in one.read_bytes()]


@pytest.mark.parametrize("edited", ["command: [half typed", '{"command": ["train.py"]}'])
def test_a_restart_gets_the_value_and_nothing_keeps_it_after_the_run(monkeypatch, edited):
    Path("train.py").touch()
    file = Path("job.yaml").absolute()
    file.write_text(json.dumps({"command": ["train.py"], "env": {"WANDB_API_KEY": KEY}}))

    class Died(Exception):
        pass

    def controller(claimed):
        claimed.writer.close()
        claimed.lock.close()
        raise Died(claimed.environment.get("WANDB_API_KEY") == KEY)

    def run(attempt):
        monkeypatch.setattr(train, "as_run_request", lambda work: work(attempt))
        with pytest.raises(Died, match="True"):
            train.train_job.fn(str(file))

    monkeypatch.setattr(opening, "Controller", controller)
    with run_requests.exclusively():
        run(RunAttempt(RunRequest(id="a")))
    file.write_text(edited)
    run(restart := RunAttempt(run_requests.read("a"), begun=True))
    assert [one.stat().st_mode & 0o777 for one in holders()] == [0o600]
    restart.end()
    assert not holders()
