"""What ships for users to run: the demo, the examples, the README and the tutorial."""

import json
import os
import pty
import re
import runpy
import shlex
import shutil
import signal
import sys

import pytest
import torch

from harness import ROOT, Job, assert_same, nodes_with, wait_for


@pytest.mark.parametrize(
    ("example", "arguments", "file"),
    [
        ("mixed_precision", ["--steps", "300"], "best.pt"),
        pytest.param("batchnorm_ema", ["--epochs", "12"], "ema.pt", marks=pytest.mark.soak),
        pytest.param("elastic_tokens", ["--steps", "300"], "final.pt", marks=pytest.mark.extended),
    ],
)
def test_an_example_ends_the_same_through_a_fault(site, monkeypatch, example, arguments, file):
    script = str(ROOT / "examples" / f"{example}.py")
    job = site.job([script, *arguments], nodes=2, spares=1).start()
    wait_for(lambda: job.events("steps_flowing"))
    [first] = [e for e in job.events("node_joined") if e["node"] == "node-1"]
    os.killpg(first["pid"], signal.SIGKILL)
    job.wait()
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(script, run_name="__main__")
    expected = torch.load(site.folder / "outputs" / example / file)
    assert_same(torch.load(job.folder / "output" / file), expected)


@pytest.mark.extended
def test_the_fsdp_example_ends_with_the_same_loss_through_a_fault(site, monkeypatch, capsys):
    command = [str(ROOT / "examples" / "fsdp.py"), "--steps", "40"]
    job = site.job(command, nodes=2, spares=1).start()
    os.killpg(nodes_with(job.until_training(spares=1, step=5), "active")[0]["pid"], signal.SIGKILL)
    job.wait()
    assert job.values("diagnosed", "cause") == ["node_lost"]
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_path(command[0], run_name="__main__")
    healed = re.search(r"\] loss (.*)", (job.folder / "workers.log").read_text())[1]
    assert float(healed) == pytest.approx(float(capsys.readouterr().out.split()[1]), rel=1e-4)


@pytest.mark.parametrize("name", ["mixed_precision", "elastic_tokens"])
def test_an_example_job_file_is_valid(bare_site, name):
    assert "nodes: 2" in bare_site.regrow("validate", ROOT / f"examples/{name}.yaml").stdout


@pytest.mark.soak
def test_the_demo_heals_two_faults_resizes_twice_and_matches_an_undisturbed_run(site):
    said = site.regrow("demo", "--steps", 150, "--data", ROOT / "LICENSE").stdout
    assert "was killed by SIGKILL" in said
    assert "node-1 dropped its link" in said
    # After an update, each survivor has only its part of the step before.
    healed_from = r"Healed in .*detect .*replace .*resume .*(?:live replica|shards of live ranks)"
    assert len(re.findall(healed_from, said)) == 2
    assert re.search(r"Resize 1: shrank from 4 to 3 .*\nResize 2: grew from 3 to 4 ", said)
    losses = [float(loss) for loss in re.findall(r"(\d\.\d\d) at step", said)]
    assert losses[-1] < losses[0]
    healed, calm = re.findall(r"sha256 (\w{64})", said)
    assert healed == calm


def test_a_terminal_gets_the_live_view(site):
    source = (ROOT / "examples/first_job.py").read_text()
    site.env |= {"TERM": "xterm-256color", "COLUMNS": "120", "LANG": "C.UTF-8"}
    ours, theirs = pty.openpty()
    job = site.script(source, nodes=2, spares=1).start(stdout=theirs)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        while b"samples/s" not in screen or b"node-3 spare" not in screen:
            screen += terminal.read(4096)
        os.killpg(nodes_with(job.status(), "active")[0]["pid"], signal.SIGKILL)
        while b"1 incident" not in screen:
            screen += terminal.read(4096)
    site.regrow("stop", "job")
    job.wait(code=3)  # a terminal that has gone away is no reason to fail
    assert re.search(r"━.*step \d+/\d+  loss", screen.decode(), re.DOTALL)


@pytest.mark.extended
def test_the_readme_s_commands_work_as_written(site):
    readme = (ROOT / "README.md").read_text()
    source, commands = re.search(
        r"```python\n(.*?)```\s*```sh\n(.*?)```", readme, re.DOTALL
    ).groups()
    (site.folder / "train.py").write_text(source)
    run, drill, *rest = (shlex.split(line, comments=True)[1:] for line in commands.splitlines())
    job = Job(site, "train")
    job.process = site.start(*run)
    job.until_training(spares=1)
    site.regrow(*drill)
    job.until_event("recovered")
    events, *_ = (site.regrow(*words).stdout for words in rest)
    job.wait(code=3)
    assert job.values("recovered", "steps_redone") in ([0], [1])
    assert "incident 1 healed" in events
    assert "/runs/flow-run/" in job.terminal()
    assert list(site.folder.glob("*.html"))


@pytest.mark.extended
def test_the_tutorial_s_commands_work_as_written(site):
    shutil.copytree(ROOT / "examples", site.folder / "examples")
    tutorial = (ROOT / "docs/tutorial/first-job.md").read_text()
    job, printed = Job(site, "first_job"), {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", tutorial, re.DOTALL)).splitlines():
        _, command, *arguments = shlex.split(line)
        if command == "run":
            job.process = site.start(command, *arguments)
            job.until(lambda now: now["state"] == "training" and nodes_with(now, "spare"))
        else:
            printed[command] = site.regrow(command, *arguments).stdout
        if command == "fault":
            job.until_event("recovered")
        elif command == "scale":
            job.until_size(2, resizes=1)
        elif command in ("stop", "down"):
            job.wait(code=3)
    assert "incident 1 healed" in printed["events"]
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process", "storage"]
    assert (site.folder / "first_job-report.html").exists()
    assert (site.folder / "model.safetensors").exists()


@pytest.mark.extended
def test_the_example_with_its_own_loop_resumes_from_memory_after_a_lost_node(site):
    job = site.job([ROOT / "examples" / "own_loop.py"], nodes=2, spares=1).start()
    job.until_training(spares=1, step=30)
    site.regrow("fault", "job", "kill-node")
    job.until_event("recovered")
    site.regrow("stop", "job")
    job.wait(code=3)
    assert job.values("state_restored", "rung")[-1] == "memory"
    [*_, newest] = json.loads(site.regrow("checkpoints", "job", "--json").stdout)
    assert newest["step"] == job.status()["step"]
