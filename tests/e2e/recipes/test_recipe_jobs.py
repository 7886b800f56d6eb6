"""Recipes under `regrow run`, with real processes and signals."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from elasticity import NEVER, kill
from gpu.rows.recipe import SMOLLM2
from harness import ROOT, Job, nodes_with
from tiny_recipes import TEXT, assert_same_model, fit, metrics, shipped, tiny

# A rate that does not depend on the number of steps, which is settled once the faults are over.
ENDLESS = {"steps": 10**6, "warmup": 2, "decay": "none", "eval_every": 10, "lr": 1e-4}


def job_of(site, recipe, **fields):
    (site.folder / "job.yaml").write_text(json.dumps({"recipe": recipe, **fields}))
    return Job(site, "job")


@pytest.mark.soak
def test_a_recipe_ends_in_the_same_bits_through_a_lost_node(site):
    recipe = tiny(steps=70, global_batch=4, config={"attention_dropout": 0.1})
    job = job_of(site, recipe, nodes=2, spares=1).start()
    kill(nodes_with(job.until(lambda status: status["step"] >= 2), "active")[:1])
    job.wait()
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    assert_same_model(job.folder / "output", fit(recipe))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "strategy", "nodes", "then"),
    [("llama", "fsdp", 3, "plain"), ("gpt-oss", "hsdp", 4, "ddp")],
)
def test_a_lost_node_a_resize_and_a_resume_under_another_strategy(
    site, name, strategy, nodes, then
):
    recipe = tiny(name, strategy=strategy, activation_checkpointing=True, num_workers=1, **ENDLESS)
    job = job_of(site, recipe, nodes=nodes, spares=1, elastic={"min_nodes": 2, **NEVER}).start()
    kill(nodes_with(job.until_training(spares=1), "active")[:1])
    job.until_event("recovered")
    site.regrow("scale", "job", 2)
    job.until_size(2, resizes=1)
    site.regrow("stop", "job")
    job.wait(code=3)
    assert (len(job.events("node_lost")), job.sizes()) == (1, [(nodes, 2)])
    assert f"{strategy} on {nodes} ranks" in job.terminal()

    recipe |= {"steps": job.status()["step"] + 3, "strategy": then}
    job = job_of(site, recipe, nodes=2)
    assert f'strategy was "{strategy}" and is now "{then}"' in job.run(code=2).stderr
    job.run("--resume")
    assert job.values("state_restored", "step")[-1] == recipe["steps"] - 3
    assert_same_model(job.folder / "output", fit(recipe | {"strategy": "plain"}), exact=False)


@pytest.mark.soak
def test_a_pretrained_model_learns_through_a_lost_node_and_a_resize(site):
    shutil.copy(ROOT / "LICENSE", "license.txt")
    recipe = shipped("smollm2") | {"data": "license.txt", "steps": 10, "context": 32}
    recipe |= {"held_out": "10%", "eval_every": 5, "lora": {"rank": 8}, "lr": 1e-3}
    job = job_of(site, recipe, nodes=2, spares=1, elastic={"min_nodes": 1, **NEVER}).start()
    job.until(lambda status: status["step"] >= 1)
    site.regrow("fault", "job", "kill-node")
    job.until_event("state_restored", 2)
    site.regrow("scale", "job", 1)
    job.wait()
    assert (len(job.events("node_lost")), job.sizes()) == (1, [(2, 1)])
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process"]
    output = job.folder / "output"
    assert metrics(output)["val_loss"] < metrics(output)["first_val_loss"] - 0.05
    assert_same_model(output, fit(recipe))
    config = AutoModelForCausalLM.from_pretrained(output / "model").config.to_dict()
    assert {key: config[key] for key in SMOLLM2} == SMOLLM2, "the GPU check has another model"


@pytest.mark.soak
def test_a_bad_line_or_a_model_that_is_not_there_is_bad_input(site):
    Path("a.jsonl").write_text('{"text": "fine"}\n{"txt": "wrong"}\n')
    result = job_of(site, tiny(data="a.jsonl"), nodes=2).run(code=2)
    assert 'Error: a.jsonl, line 2: has the keys ["txt"]' in result.stderr
    absent = {"model": "nobody/nothing", "data": "text.txt"}
    again = job_of(site, absent, env={"HF_HUB_OFFLINE": "1"}).run("--fresh", code=2)
    assert "recipe.model: 'nobody/nothing' does not load" in again.stderr
    assert "Traceback" not in result.stdout + again.stdout


@pytest.mark.soak
def test_a_remote_node_gets_the_recipe_and_its_data_and_the_model_comes_back(aws, site):
    Path("project").mkdir()
    Path("project/text.txt").write_text(TEXT)
    job = job_of(site, tiny(), workdir="project", **aws.provider())
    job.run()
    assert_same_model(job.folder / "output", fit(tiny()))


@pytest.mark.soak
def test_a_recipe_is_retrained_when_it_changes(site):
    Path("held-out.txt").write_text(TEXT[:400])
    retrain = {"data": "text.txt", "metric": "val_loss", "warm_start": True}
    for steps in (3, 6):
        job_of(site, tiny(steps=steps, held_out=0, eval_data="held-out.txt"), retrain=retrain)
        assert "Promoted" in site.regrow("retrain", "job.yaml").stdout
