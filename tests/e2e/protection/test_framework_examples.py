"""The examples for the Hugging Face Trainer and Lightning, which know nothing of Regrow."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file

from disturbed import under_torchrun
from harness import FIXTURES, ROOT, SCRIPTS, assert_same, nodes_with

EXAMPLES = ROOT / "examples"


def example(site, name, *arguments, job="job", **changes):
    """The example's own job file, with the job's name as its output folder."""
    site.env["HF_HUB_OFFLINE"] = "1"
    fields = YAML(typ="safe").load(EXAMPLES / f"{name}.yaml")
    [script] = fields.pop("command")
    return site.job([EXAMPLES / script, "--output", job, *arguments], job, **fields | changes)


def node_of(job, rank):
    [node] = [one for one in nodes_with(job.until(bool), "active") if rank in one["ranks"]]
    return node


def assert_replaced(job, node):
    assert [(action, blamed) for _, action, blamed in job.verdicts()] == [("replace", node["id"])]
    assert job.values("diagnosed", "counted") == [False]


@pytest.mark.parametrize("name", ["hf_trainer", "lightning_trainer"])
def test_the_script_does_not_know_of_regrow(name):
    assert "regrow" not in (EXAMPLES / f"{name}.py").read_text().lower()


@pytest.mark.soak
def test_the_lightning_example_ends_as_under_torchrun_after_a_node_is_lost(site):
    calm = under_torchrun(site, [EXAMPLES / "lightning_trainer.py", "--epochs", 40, "--output"])
    site.env |= {"SLURM_NTASKS": "8", "SLURM_PROCID": "5"}  # torchrun's variables must win
    job = example(site, "lightning_trainer", "--epochs", 40).start()
    job.until_training(spares=1)
    os.killpg((lost := node_of(job, 0))["pid"], signal.SIGKILL)
    job.wait()

    assert_replaced(job, lost)
    assert_same(torch.load("job/final.pt"), torch.load(calm / "final.pt"))


@pytest.mark.soak
def test_the_trainer_example_ends_as_under_torchrun_after_a_node_is_lost(site):
    calm = under_torchrun(site, [EXAMPLES / "hf_trainer.py", "--steps", 400, "--output"])
    job = example(site, "hf_trainer", "--steps", 400).start()
    job.until_training(spares=1)
    os.killpg((lost := node_of(job, 0))["pid"], signal.SIGKILL)
    job.wait()

    assert_replaced(job, lost)
    assert_same(*(load_file(f"{out}/final/model.safetensors") for out in ("job", calm)))


@pytest.mark.extended
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_checkpoint_of_format_1_resumes_inside_its_epoch(site, framework):
    script = [SCRIPTS / "tiny_frameworks.py", framework, "9"]
    job = site.job([*script, "resumed"])
    job.run("--from", FIXTURES / f"checkpoint-1-{framework}")
    subprocess.run([sys.executable, *script, "calm"], check=True, capture_output=True)
    assert job.values("state_restored", "step") == [5]
    assert_same(*(torch.load(f"{out}/result.pt") for out in ("resumed", "calm")), exact=False)


# Lightning's handler broadcasts, which deadlocks unless the signal comes between two batches.
SIGTERM_BETWEEN_BATCHES = f"""
import os, runpy, signal, lightning

def on_train_batch_end(self, *_):
    is_first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first_try and (self.global_rank, self.global_step) == (0, 5):
        signal.raise_signal(signal.SIGTERM)

lightning.LightningModule.on_train_batch_end = on_train_batch_end
runpy.run_path({str(EXAMPLES / "lightning_trainer.py")!r}, run_name="__main__")
"""


@pytest.mark.extended
def test_unprotected_lightning_s_exit_code_0_after_sigterm_is_no_success(site):
    (site.folder / "script.py").write_text(SIGTERM_BETWEEN_BATCHES)
    command = ["script.py", "--output", "job", "--epochs", 1]
    job = site.job(command, nodes=2, protect_frameworks=False)
    job.run()
    assert "exited with code 0 after SIGTERM" in job.values("worker_failed", "error")
    assert job.values("diagnosed", "counted") == [False]
    assert not job.events("state_restored")
    assert (site.folder / "job/final.pt").exists()


ON_RANK_ZERO = """
import multiprocessing, os, signal, sys, time
from lightning.pytorch.utilities import rank_zero_only
rank_zero_only(lambda: open("rank-" + os.environ["RANK"], "w").close())()

def wait():
    ready.set()
    while True:
        time.sleep(0.1)

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
ready = multiprocessing.Event()
child = multiprocessing.Process(target=wait)
child.start()
ready.wait()
child.terminate()
child.join()
"""


@pytest.mark.extended
def test_preloaded_lightning_knows_its_rank_and_a_child_s_sigterm_is_not_the_worker_s(site):
    job = site.script(ON_RANK_ZERO, nodes=2)
    job.run()
    assert [path.name for path in site.folder.glob("rank-*")] == ["rank-0"]
    assert not job.events("worker_failed")
