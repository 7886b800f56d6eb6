"""The user edits the code or the data, during a run and between runs."""

import json
import sys

import numpy as np
import pytest
import torch

from edited_jobs import run
from regrow.core.common.errors import BadInput

pytestmark = pytest.mark.extended


@pytest.fixture
def site(bare_site):
    return bare_site


TRAIN = """
import importlib, json, os, pathlib, signal, time, traceback, torch, regrow
import helper
SCALE = 1.0
exec(open("settings.py").read())
rate = json.loads(pathlib.Path("rate.json").read_text())
x = torch.load("x.pt")

@regrow.resilient
def train(run):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    data = run.data({dataset}, global_batch=8, micro_batch=4)
    for step in run.steps(12, data=data, model=model, optimizer=optimizer):
        if step.number == 5 and run.rank == 1 and not os.path.exists("fired"):
            open("waiting", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
            open("fired", "w").close()
            os.killpg(os.getpgid(os.getppid()), signal.SIGKILL)
        late = importlib.import_module("plugins." + "late").FACTOR if step.number > 6 else 1
        optimizer.zero_grad()
        for batch in step.micro_batches():
            batch = batch[0].float() / 100 if isinstance(batch, list) else batch
            step.backward((model(batch) - SCALE * SHIFT * helper.AIM * late).square().mean())
        optimizer.step()
        if run.rank == 0:
            torch.save(model.state_dict(), "own.pt")
    facts = [model.weight.tolist(), __file__, traceback.format_stack(limit=1)[0]]
    pathlib.Path(__file__).with_name(f"result-{{run.rank}}").write_text(json.dumps(facts))

if os.path.exists("own.pt"):
    open("own.pt", "rb").close()
train()
"""


def project(site, dataset="x", command=("train.py",)):
    (site.folder / "plugins").mkdir()
    for name, text in {
        "train.py": TRAIN.format(dataset=dataset),
        "helper.py": "AIM = 2.0",
        "settings.py": "SHIFT = 0.5",
        "plugins/late.py": "FACTOR = 3.0",
        "unrelated.py": "",
        "rate.json": "0.05",
        "run.sh": f"{sys.executable} train.py",
    }.items():
        (site.folder / name).write_text(text)
    write_data(site, 0)
    torch.save({}, site.folder / "own.pt")
    return site.job(command, nodes=2)


def write_data(site, seed):
    numbers = np.random.default_rng(seed)
    torch.save(torch.tensor(numbers.random((64, 4), "float32")), site.folder / "x.pt")
    numbers.integers(0, 100, 300, "uint16").tofile(site.folder / "new")
    (site.folder / "new").replace(site.folder / "tokens.bin")


def results(site):
    return [json.loads((site.folder / f"result-{rank}").read_text()) for rank in (0, 1)]


def undisturbed(site):
    site.program, program = [sys.executable], site.program
    (site.folder / "fired").touch()
    site.regrow("train.py")
    site.program = program
    (site.folder / "fired").unlink()
    return json.loads((site.folder / "result-0").read_text())


@pytest.mark.parametrize(
    "command", [["train.py"], pytest.param(["sh", "run.sh"], marks=pytest.mark.soak)]
)
def test_a_run_keeps_its_code_and_a_finished_job_refuses_other_code(site, command):
    job = project(site, command=command)
    expected = undisturbed(site)

    def edit():
        (site.folder / "train.py").write_text("def half_typed(")
        (site.folder / "run.sh").write_text("exit 1")
        (site.folder / "settings.py").write_text("SHIFT = 50.0")
        (site.folder / "plugins/late.py").write_text("FACTOR = -30.0")
        (site.folder / "helper.py").unlink()

    ended = run(job, edit)
    assert ended.outcome == "succeeded", ended.reason
    assert len(job.events("node_lost")) == 1
    assert results(site) == [expected, expected]
    with pytest.raises(BadInput, match=r"has finished, and .*train\.py(?s:.*)--fresh.*--resume"):
        run(job)


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        ("x", "x.pt"),
        pytest.param(
            "regrow.TokenFiles('tokens.bin', context=4)", "tokens.bin", marks=pytest.mark.soak
        ),
    ],
)
def test_data_that_changes_under_a_run_is_named_and_costs_no_step(site, dataset, name):
    job = project(site, dataset)
    expected = undisturbed(site)
    ended = run(job, lambda: write_data(site, 1))
    assert ended.outcome == "refused"
    assert f"{name} has changed since this run began" in ended.reason
    assert job.verdicts()[1:] == [("bad_input", "fail", None)]
    assert job.checkpoints()[-1] == 4

    write_data(site, 0)
    (site.folder / "helper.py").write_text("AIM = 1.0 + 1.0")
    assert run(job).outcome == "succeeded"
    assert job.values("job_started", "reason")[-1].startswith(
        "resuming, with the changes to helper"
    )
    assert results(site) == [expected, expected]
    write_data(site, 1)
    with pytest.raises(BadInput, match=f"has finished, and .*{name}"):
        run(job)


def test_random_data_and_the_script_s_own_checkpoint_are_no_change(site):
    job = project(site, "x + torch.tensor(list(os.urandom(4))) / 1e9 + os.getpid() % 1000 * 1e-7")
    ended = run(job, lambda: (site.folder / "unrelated.py").write_text("PLOT = 1"))
    assert ended.outcome == "succeeded", ended.reason
    assert len(job.events("node_lost")) == 1
    assert run(job).outcome == "succeeded"
