"""The user edits the settings for the next experiment, and the running job keeps its own."""

import base64
import io
import json
import zipfile
from pathlib import Path

import pytest

from edited_jobs import run
from regrow.core.common.errors import BadInput
from regrow.infra.jobs import specs
from regrow.infra.state import sources

TRAIN = """
import json, os, pathlib, signal, time, torch, regrow
outside = open("config.yaml").read()

@regrow.resilient
def train(run):
    inside = pathlib.Path("config.yaml").read_text()
    own = open("own.yaml").read()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = run.data(torch.ones(64, 4), global_batch=8, micro_batch=4)
    for step in run.steps(8, data=data, model=model, optimizer=optimizer):
        if step.number == 3 and run.rank == 0:
            pathlib.Path("own.yaml").write_text("the job's")
        if step.number == 5 and run.rank == 1 and not os.path.exists("fired"):
            open("waiting", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
            open("fired", "w").close()
            {kill}
        polled = open("control.yaml").read()
        optimizer.zero_grad()
        for batch in step.micro_batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
    pathlib.Path(f"result-{{run.rank}}").write_text(json.dumps([outside, inside, own, polled]))

train()
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    "kill",
    ["os.killpg(os.getpgid(os.getppid()), signal.SIGKILL)", "os.kill(os.getpid(), signal.SIGKILL)"],
    ids=["node", "worker"],
)
def test_a_recovery_has_the_first_settings_and_the_loop_the_latest(bare_site, kill):
    folder = bare_site.folder
    for name in ("config.yaml", "own.yaml", "control.yaml"):
        (folder / name).write_text("first")
    job = bare_site.script(TRAIN.format(kill=kill), nodes=2)

    def edit():
        for name in ("config.yaml", "control.yaml"):
            (folder / name).write_text("edited")

    ended = run(job, edit)
    assert ended.outcome == "succeeded", ended.reason
    assert len(job.events("diagnosed")) == 1
    for rank in (0, 1):
        got = json.loads((folder / f"result-{rank}").read_text())
        assert got == ["first", "first", "the job's", "edited"]
    with pytest.raises(BadInput, match=r"has finished, and config\.yaml has changed"):
        run(job)


def test_only_named_settings_with_no_secret_are_copied():
    files = {"a.yaml": "lr: 1", "db.yaml": "password: x", "job.yaml": "MINE: x", "rows.json": "[]"}
    for name, text in (files | {"other.yaml": "lr: 2"}).items():
        Path(name).write_text(text)
    Path("train.py").write_text(f"import regrow\nregrow.resilient\n{list(files)}")
    spec = specs.from_command(["train.py"], {"name": "job", "secrets": ["MINE"]})
    packed = base64.b64decode(sources.Sources(spec).pack())
    assert zipfile.ZipFile(io.BytesIO(packed)).namelist() == ["train.py", "a.yaml"]
