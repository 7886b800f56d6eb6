"""An unmodified Lightning script through faults and resizes, beside the same under torchrun."""

import json
import os
import random
import signal
import time
from itertools import pairwise

import pytest
import torch

from disturbed import torchrun
from elasticity import NEVER
from harness import SCRIPTS, assert_same, fault, nodes_with, read_lines

SCRIPT = SCRIPTS / "lightning_classifier.py"
IN_A_STEP = ["fetch", "forward", "backward", "update", "batch_end", "validation"]
BETWEEN_EPOCHS = ["epoch_end", "epoch_start"]
WORKERS = {"num_workers": 1, "persistent_workers": True}


def classifier(site, options, **fields):
    words = [SCRIPT, json.dumps(options | {"out": str(site.folder / "job-out")})]
    strict = {"recovery": {"max_restarts": 0}, "health": {"hang_timeout": 60}}
    job = site.job(words, nodes=2, **strict | fields)
    job.options, job.out = options, site.folder / "job-out"
    return job


def under_torchrun(site, options, name="calm"):
    text = json.dumps(options | {"faults": [], "waits": [], "out": str(out := site.folder / name)})
    torchrun(site, [SCRIPT, text])
    return out


def random_faults(seed, places, steps):
    """One at each place, at random steps and on alternating ranks. Half of them take a node."""
    rng = random.Random(seed)
    moments = zip(rng.sample(range(1, steps), len(places)), places, strict=True)
    return [
        fault(number % 2, step, place, ("kill-node", "kill")[number // 2 % 2])
        for number, (step, place) in enumerate(moments)
    ]


def outputs(out):
    logs = out / "lightning_logs"
    files = sorted(str(path.relative_to(logs)) for path in logs.rglob("*"))
    return files, (logs / "version_0/metrics.csv").read_text()


def steps_redone(job):
    """For each restart, the updates that had been begun and were made again."""
    attempts = {}
    for note in job.notes("batches"):
        attempts.setdefault(note["attempt"], []).append(note["step"])
    ordered = [steps for _, steps in sorted(attempts.items())]
    return [max(one) - min(then) + 1 for one, then in pairwise(ordered)]


def assert_as_if_undisturbed(job, calm, *, updates_in_a_step=1):
    for rank in (0, 1):
        actual, expected = (torch.load(one / f"result-{rank}.pt") for one in (job.out, calm))
        assert_same(actual["tensors"], expected["tensors"])
        assert actual["facts"] == expected["facts"]
    assert outputs(job.out) == outputs(calm)
    assert max(steps_redone(job)) <= updates_in_a_step
    assert not job.notes("exceptions")


@pytest.mark.extended
def test_a_classifier_ends_as_under_torchrun_through_faults_in_every_part_of_the_loop(site):
    options = {
        "faults": [*random_faults(0, IN_A_STEP + BETWEEN_EPOCHS, 11), fault(0, 0, "after_fit")],
        "loader": WORKERS,
        "trainer": {"accumulate_grad_batches": 2, "val_check_interval": 0.5},
    }
    job = classifier(site, options, spares=1)
    job.run()

    job.assert_faults_fired()
    assert_as_if_undisturbed(job, calm := under_torchrun(site, options))
    status, facts = job.status(), torch.load(calm / "result-0.pt")["facts"]
    assert (status["step"], status["total"]) == (15, 15)
    assert status["metrics"]["val_loss"] == pytest.approx(facts["metrics"]["val_loss"])


@pytest.mark.extended
def test_manual_optimization_under_the_old_name_stops_early_as_under_torchrun(site):
    site.env["OLD_NAME"] = "1"
    faults = [fault(0, 7, "between_updates"), fault(1, 20, "batch_end"), fault(1, 0, "after_fit")]
    options = {"manual": True, "faults": faults, "patience": 1, "trainer": {"max_epochs": 9}}
    job = classifier(site, options)
    job.run()

    job.assert_faults_fired()
    assert_as_if_undisturbed(job, calm := under_torchrun(site, options), updates_in_a_step=3)
    assert torch.load(calm / "result-0.pt")["facts"]["counters"][1] == 2


def kept_steps(notes):
    """Each step's epoch, learning rate and samples, from the last time that it was made."""
    last = {note["step"]: note["attempt"] for note in notes}
    steps = {}
    for note in notes:
        if note["attempt"] == last[note["step"]]:
            steps.setdefault((note["step"], note["epoch"], note["lr"]), []).extend(note["seen"])
    return {key: sorted(seen) for key, seen in steps.items()}


def column(out, name):
    header, *rows = (line.split(",") for line in outputs(out)[1].splitlines())
    return [float(value) for row in rows if (value := row[header.index(name)])]


@pytest.mark.extended
def test_resizes_keep_the_batch_the_schedule_and_the_samples(site):
    trainer = {"accumulate_grad_batches": 2, "val_check_interval": 6}
    options = {"plain": True, "samples": 192, "waits": [2, 8], "trainer": trainer}
    job = classifier(site, options, elastic=NEVER | {"min_nodes": 1, "max_nodes": 4}).start()
    for count, (step, size) in enumerate([(2, 1), (8, 4)], 1):
        job.until(lambda _, step=step: len({one["step"] for one in job.notes("batches")}) == step)
        site.regrow("scale", "job", size)
        job.until_event("resize_planned", count)
        (job.out / f"go-{step}").touch()
    job.wait()

    assert job.sizes() == [(2, 1), (1, 4)]
    assert steps_redone(job) == [0, 0]
    calm = under_torchrun(site, options)
    assert kept_steps(job.notes("batches")) == kept_steps(read_lines(calm / "batches.jsonl"))
    actual, expected = (torch.load(one / "result-0.pt") for one in (job.out, calm))
    assert_same(actual["tensors"]["weights"], expected["tensors"]["weights"], exact=False)
    assert actual["facts"]["counters"] == expected["facts"]["counters"]
    for name in ("loss_epoch", "accuracy", "auroc"):
        assert column(job.out, name) == pytest.approx(column(calm, name), abs=1e-3)


@pytest.mark.soak
@pytest.mark.parametrize("first", [{"max_epochs": 2}, {"max_steps": 13}])
def test_a_later_run_that_asks_for_more_ends_like_one_long_run(site, first):
    classifier(site, {"loader": WORKERS, "trainer": first}).run()
    options = {"loader": WORKERS, "faults": [fault(0, 25, "forward")]}
    job = classifier(site, options)
    job.run("--resume")

    job.assert_faults_fired()
    calm = under_torchrun(site, options)
    assert len(job.notes("batches")) <= 2 * (30 + 1)
    assert_same(*(torch.load(one / "result-0.pt")["tensors"] for one in (job.out, calm)))


@pytest.mark.soak
def test_the_script_s_checkpoint_counts_only_until_the_job_has_a_step_of_its_own(site):
    earlier = under_torchrun(site, {"trainer": {"max_epochs": 1}}, "earlier")
    [path] = earlier.rglob("last.ckpt")
    faults = [fault(0, 13, "forward", "kill-node"), fault(1, 24, "validation")]
    options = {"ckpt_path": str(path), "faults": faults}
    calm = under_torchrun(site, options)
    job = classifier(site, options | {"waits": [12]}).start()
    job.until(lambda _: any(one["step"] == 11 for one in job.notes("batches")))
    path.unlink()
    (job.out / "go-12").touch()
    job.wait()

    job.assert_faults_fired()
    assert job.notes("batches")[0]["step"] == 10
    assert_as_if_undisturbed(job, calm)


@pytest.mark.soak
def test_what_cannot_be_protected_says_so_and_resumes_from_lightning_s_checkpoint(site):
    options = {"extra": ["StochasticWeightAveraging", 0.01], "faults": [fault(0, 14, "forward")]}
    job = classifier(site, options)
    job.run()

    job.assert_faults_fired()
    notices = "\n".join(job.values("notice", "reason"))
    assert "not protected, as it has the callback StochasticWeightAveraging" in notices
    assert min(one["step"] for one in job.notes("batches") if one["attempt"]) == 10
    assert [path.name for path in (job.out / "lightning_logs").iterdir()] == ["version_0"]


@pytest.mark.soak
def test_twenty_kills_at_random_moments(site):
    trainer = {"accumulate_grad_batches": 3, "max_epochs": 40, "val_check_interval": 0.5}
    options = {"loader": {"num_workers": 2}, "samples": 320, "trainer": trainer}
    job, rng = classifier(site, options, spares=1).start(), random.Random(0)
    for attempt in range(20):
        wanted = rng.randrange(8, 50)
        while sum(one["attempt"] == attempt for one in job.notes("batches")) < wanted:
            assert job.process.poll() is None, job.terminal()
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.05))
        node = rng.choice(nodes_with(job.until(bool), "active"))
        if rng.random() < 0.5:
            os.killpg(node["pid"], signal.SIGKILL)
        else:
            os.kill(node["worker_pids"][0], signal.SIGKILL)
    job.wait()

    assert len(job.events("diagnosed")) == 20
    assert_as_if_undisturbed(job, under_torchrun(site, options))
