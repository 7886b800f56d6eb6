"""Runs scripts/sharded.py, and compares its results with one plain, undisturbed process."""

import json
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import sharded
from harness import SCRIPTS, assert_same


def sharded_job(site, options, name="job", **fields):
    (out := site.folder / f"{name}-out").mkdir(exist_ok=True)
    job = site.job(
        [SCRIPTS / "sharded.py", json.dumps({"out": str(out), **options})], name, **fields
    )
    job.options, job.out = options, out
    return job


def plain_result(options, steps=None):
    calm = {"layout": "plain", "faults": [], "cut_message": 0, "until_told": False}
    with tempfile.TemporaryDirectory() as out:
        sharded.main(
            json.dumps({**options, **calm, "out": out} | ({"steps": steps} if steps else {}))
        )
        return torch.load(Path(out, "result.pt"))


def assert_result(out, options):
    result = torch.load(Path(out, "result.pt"))
    expected = plain_result(options, result["values"]["step"])
    assert_same(result, expected, exact=False)


def assert_checkpoint(folder, options):
    """Read as someone without Regrow would."""
    expected = plain_result(options, int(folder.name.removeprefix("step-")))
    names = [name for name, _ in sharded.Net(1).named_parameters()]
    wanted = {
        "model": expected["model"],
        "optimizer": {"state": {names[at]: one for at, one in expected["optimizer"].items()}},
    }
    found = torch.utils._pytree.tree_map(torch.zeros_like, wanted)
    dcp.load(found, checkpoint_id=folder, no_dist=True)
    assert_same(found, wanted, exact=False)


def assert_undisturbed(job):
    assert_result(job.out, job.options)
    folders = sorted(job.folder.glob("checkpoints/step-*"))
    assert folders
    for folder in folders:
        assert_checkpoint(folder, job.options)


def restores(job):
    return [(event["rung"], event["step"]) for event in job.events("state_restored")[1:]]


def restore_tiers(job):
    return [tier for tier, _ in restores(job)]
