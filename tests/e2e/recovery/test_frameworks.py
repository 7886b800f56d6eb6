"""The examples for the Hugging Face Trainer and Lightning, which know nothing of Regrow."""

import os
import re
import signal

import pytest
import torch
from ruamel.yaml import YAML

from harness import ROOT, assert_same, nodes_with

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


def starts(job):
    return re.findall(r"Starting from (\S+)", (job.folder / "workers.log").read_text())


def assert_replaced(job, node):
    assert [(action, blamed) for _, action, blamed in job.verdicts()] == [("replace", node["id"])]
    assert job.values("diagnosed", "counted") == [False]


@pytest.mark.parametrize("name", ["hf_trainer", "lightning_trainer"])
def test_the_script_does_not_know_of_regrow(name):
    assert "regrow" not in (EXAMPLES / f"{name}.py").read_text().lower()


@pytest.mark.extended
def test_lightning_ends_the_same_after_a_node_is_lost_and_a_checkpoint_is_cut_short(site):
    arguments = ["lightning_trainer", "--epochs", 16]
    example(site, *arguments, job="calm", spares=0).run()

    (output := site.folder / "job").mkdir()
    whole = (site.folder / "calm/epoch=00015.ckpt").read_bytes()
    (output / "epoch=00015.ckpt").write_bytes(whole[: len(whole) // 2])
    site.env |= {"SLURM_NTASKS": "8", "SLURM_PROCID": "5"}  # torchrun's variables must win
    job = example(site, *arguments).start()
    job.until(lambda _: len(list(output.glob("*.ckpt"))) >= 3)
    os.killpg((lost := node_of(job, 1))["pid"], signal.SIGKILL)
    job.wait()

    assert_replaced(job, lost)
    first, second = starts(job)
    assert first == "scratch"
    assert "job/epoch=00001.ckpt" <= second < "job/epoch=00015.ckpt"
    assert_same(torch.load("job/final.pt"), torch.load("calm/final.pt"))


@pytest.mark.extended
def test_lightning_s_exit_code_0_after_sigterm_is_no_success(site):
    job = example(site, "lightning_trainer", "--epochs", 12, nodes=1, spares=0).start()
    job.until(lambda _: len(list(site.folder.glob("job/*.ckpt"))) >= 2)
    os.kill(node_of(job, 0)["worker_pids"][0], signal.SIGTERM)
    job.wait()
    assert job.values("worker_failed", "error") == ["exited with code 0 after SIGTERM"]
    assert job.values("diagnosed", "counted") == [False]
    assert (site.folder / "job/epoch=00011.ckpt").exists()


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
