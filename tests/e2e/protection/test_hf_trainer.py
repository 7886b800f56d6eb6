"""Unmodified scripts for the Hugging Face Trainer, compared with the same ones under torchrun."""

import json
import random
from collections import Counter

import pytest
import torch

from disturbed import torchrun
from harness import SCRIPTS, assert_same, read_lines

# An epoch has 4 steps. The last has only two batches on a rank, and a sample that comes twice.
FLAGS = {
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    "samples": 43,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 0.01,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 5,
    "save_steps": 5,
    "save_total_limit": 1,
    "load_best_model_at_end": True,
}


def command(site, name, flags):
    (notes := site.folder / f"{name}-notes").mkdir(exist_ok=True)
    flags = FLAGS | flags | {"output_dir": site.folder / f"{name}-out", "notes": notes}
    words = {k: json.dumps(v) if isinstance(v, list | dict) else str(v) for k, v in flags.items()}
    return [str(SCRIPTS / "run_clm.py"), *(f"--{key}={word}" for key, word in words.items())]


def job_of(site, flags, **fields):
    job = site.job(command(site, "job", flags), **{"nodes": 2} | fields)
    job.out = site.folder / "job-notes"
    return job


def under_torchrun(site, flags):
    torchrun(site, command(site, "calm", flags))
    return torch.load(site.folder / "calm-notes/result.pt")


def kill(rank, do, at, step=None, **more):
    return {"rank": rank, "do": do, "at": at, "step": step, **more}


def random_kills(steps, seed):
    draw = random.Random(seed)
    return [
        kill(
            draw.randrange(2), draw.choice(["kill", "kill-node"]), "step", step, seed=draw.random()
        )
        for step in steps
    ]


def run_with_kills(site, flags, kills, **fields):
    job = job_of(site, flags | {"kills": kills}, recovery={"max_restarts": 50}, **fields)
    job.run()
    assert len(list(job.out.glob("fired-*"))) == len(job.events("diagnosed")) == len(kills)
    return job


def assert_equal_to(calm, job):
    result = torch.load(job.out / "result.pt")
    assert result["history"] == calm["history"]
    assert_same(result["model"], calm["model"])
    assert_same(result["callback"], calm["callback"])


def assert_at_most_one_step_redone(job, faults):
    for rank in (0, 1):
        steps = [one["step"] for one in job.notes("steps") if one["rank"] == rank]
        assert steps == sorted(steps)
        assert len(steps) - len(set(steps)) <= faults


def samples_by_step(notes):
    steps = {}
    for one in read_lines(notes / "samples.jsonl"):
        steps.setdefault(one["step"], Counter()).update(one["seen"])
    return steps


@pytest.mark.extended
def test_kills_at_any_moment_cost_one_step_and_change_nothing(site):
    flags = {"num_train_epochs": 4, "dataloader_num_workers": 1}
    kills = [
        kill(0, "kill-node", "step", 3, seed=1),  # the output folder has files and no checkpoint
        *random_kills([8], seed=0),
        kill(0, "kill", "save", 10),
        kill(1, "kill", "end"),
    ]
    job = run_with_kills(site, flags, kills)
    assert_equal_to(calm := under_torchrun(site, flags), job)
    assert_at_most_one_step_redone(job, len(kills) - 1)
    assert sorted(path.name for path in site.folder.glob("job-out/checkpoint-*/*")) == sorted(
        path.name for path in site.folder.glob("calm-out/checkpoint-*/*")
    )
    status, scores = job.status(), [one for one in calm["history"] if "eval_loss" in one]
    assert status["step"] == 16
    assert status["metrics"]["eval_loss"] == scores[-3]["eval_loss"]  # the last one in training


@pytest.mark.soak
@pytest.mark.parametrize(
    "flags",
    [
        {"sft": True, "lora": True, "resumes": False},
        {"streaming": True, "dataloader_num_workers": 2},
        {"streaming": True, "accelerator_config": {"dispatch_batches": False}},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"learning_rate": 0.3, "patience": 2, "max_steps": 60, "eval_steps": 1, "save_steps": 1},
    ],
    ids=["sft-lora", "stream", "sharded-stream", "persistent-workers", "early-stop"],
)
def test_other_set_ups_end_the_same_too(site, flags):
    flags = {"max_steps": 14} | flags
    calm = under_torchrun(site, flags)
    last = max(one.get("step", 0) for one in calm["history"])
    kills = [*random_kills(range(2, last - 1, 4), seed=1), kill(0, "kill", "evaluation", last)]
    job = run_with_kills(site, flags, [*kills, kill(0, "kill-node", "end")])
    assert_equal_to(calm, job)
    assert_at_most_one_step_redone(job, len(kills))


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_pretrained_model_ends_the_same_after_20_kills(site):
    flags = {"model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2", "learning_rate": 1e-4}
    flags |= {"max_steps": 62, "gradient_accumulation_steps": 2, "eval_steps": 20, "save_steps": 20}
    kills = random_kills(range(2, 62, 3), seed=2)
    job = run_with_kills(site, flags, kills, spares=1)
    assert_equal_to(under_torchrun(site, flags), job)
    assert_at_most_one_step_redone(job, 20)


@pytest.mark.soak
def test_resizes_and_a_later_run_at_another_size_keep_each_step_s_samples(site):
    flags = {"samples": 240, "max_steps": 70, "lr_scheduler_type": "constant"}
    flags |= {"save_strategy": "no", "load_best_model_at_end": False}
    elastic = {"min_nodes": 1, "max_nodes": 4, "scale_up_after": "1s"}
    job = job_of(site, flags | {"wait_at": {"2": 3, "45": 1}}, elastic=elastic).start()
    job.until_size(3, resizes=1, steps=1)  # 4 ranks could not share a step's 6 batches
    job.until(lambda status: status["step"] >= 45)
    site.regrow("scale", "job", 1)
    job.wait()
    assert job.sizes() == [(2, 3), (3, 1)]
    job_of(site, flags | {"max_steps": 85}, elastic=elastic | {"max_nodes": 2}).run("--resume")
    assert job.notes("steps")[-1]["size"] == 2

    calm = under_torchrun(site, flags | {"max_steps": 85})
    assert samples_by_step(job.out) == samples_by_step(site.folder / "calm-notes")
    history = torch.load(job.out / "result.pt")["history"]
    assert [one.get("epoch") for one in history] == [one.get("epoch") for one in calm["history"]]


@pytest.mark.soak
def test_an_unprotected_set_up_says_so_and_resumes_from_its_newest_whole_checkpoint(site):
    flags = {"max_steps": 14, "auto_find_batch_size": True, "resumes": False}
    job = run_with_kills(site, flags, [kill(0, "kill-node", "save", 10)])
    notices = " ".join(job.values("notice", "reason"))
    assert "Trainer.train is not protected, as auto_find_batch_size" in notices
    steps = [one["step"] for one in job.notes("steps") if one["rank"] == 0]
    assert steps == [*range(1, 11), *range(6, 15)]
