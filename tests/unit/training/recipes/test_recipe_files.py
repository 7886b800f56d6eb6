"""The `recipe` section: what is accepted, what is refused, and what follows from it."""

import importlib.util
import json
from pathlib import Path

import pytest

from regrow.core.common.errors import BadInput
from regrow.core.config.recipe_spec import RecipeSpec
from regrow.core.config.spec import JobSpec
from regrow.infra.jobs import sending, specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import bundle
from regrow.training.recipes import causal_lm
from tiny_recipes import EXAMPLES

GB = 10**9
ON_AWS = "provider: {kind: ec2, launch_template: a, bucket: team-bucket}"


def load(recipe, more="", folder="."):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "a, b.txt").touch()
    Path(folder, "a.txt").touch()
    (path := Path(folder, "job.yaml")).write_text(f"recipe: {recipe}\n{more}")
    return specs.from_file(path)


def recipe(**fields):
    return RecipeSpec(model="org/name", data="a.txt", **fields)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_valid_and_reads_back_as_itself(path):
    spec = specs.from_file(path)
    assert "command" not in spec.model_dump()
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec
    assert RecipeSpec.model_validate_json(spec.command[-1]).model_dump() == spec.recipe.model_dump()
    Path("again.yaml").write_text(spec.model_dump_json())
    assert specs.from_file(Path("again.yaml")).command == spec.command


def test_defaults_follow_the_kind_of_training_and_a_config_gets_its_types():
    config = "{model_type: llama, a: 64, b: 1e-5, c: False, d: null, e: {f: [1, silu]}}"
    new = load(f"{{config: {config}, data: 'a, b.txt', lr: }}").recipe
    assert list(new.config.values()) == ["llama", 64, 1e-5, False, None, {"f": [1, "silu"]}]
    assert (new.from_scratch, new.lr, new.epochs, new.data) == (True, 3e-4, 1, ["a, b.txt"])
    assert (recipe().from_scratch, recipe().lr, recipe(steps=5).epochs) == (False, 2e-5, None)
    adapted = load("{model: gpt2, data: a.txt, lora: true}").recipe
    assert (adapted.lr, adapted.lora.rank) == (2e-4, 16)
    assert RecipeSpec.model_validate_json(recipe(lora=True, lr=2e-5).to_json()).lr == 2e-5


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("model: m", "recipe.data: is required. Add `data: train.jsonl`"),
        ("data: a.txt", "recipe: has no model"),
        ("model: m, data: b.txt", "recipe.data: there is nothing at /.*/b.txt"),
        ("model: m, data: a.txt, eval_data: '*.jsonl'", "recipe.eval_data: there is nothing"),
        ("model: ./m, data: a.txt", "recipe.model: there is nothing at"),
        ("model: {model_type: llama}, data: a.txt", "go under `config`"),
        ("model: m, data: 'https://example.com/a.txt'", "or s3://bucket/prefix"),
        ("model: m, data: a.txt, learning_rate: 1", "Did you mean `recipe.lr`"),
        ("model: m, data: a.txt, lora: {r: 4}", "recipe.lora.r: unknown key. Did you mean `rank`"),
        ("model: m, data: a.txt, from_scratch: true, lora: true", "no weights to adapt"),
        ("model: m, data: a.txt, strategy: zero", "'ddp', 'fsdp' or 'hsdp'"),
        ("model: m, data: a.txt, shard_size: 2", "Choose hsdp"),
        ("model: m, data: a.txt, warmup: 0.1", "'0.1' must be a number of steps, or a share"),
        ("model: m, data: a.txt, held_out: 5", "with its sign"),
        ("model: m, data: a.txt, eval_data: a.txt, held_out: 5%", "Keep one"),
        ("model: m, data: a.txt, eval_every: 10m", "a number of steps"),
        ("model: m, data: a.txt, lr: nan", "recipe.lr: 'nan' must"),
        ("model: m, data: a.txt, min_lr: 0.1", "above lr"),
        ("model: m, data: a.txt, betas: [0.9]", "two numbers"),
    ],
)
def test_a_bad_recipe_is_explained(keys, said):
    with pytest.raises(BadInput, match=said):
        load(f"{{{keys}}}")


def test_a_job_has_a_command_or_a_recipe():
    with pytest.raises(BadInput, match="Keep one of the two"):
        load("{model: m, data: a.txt}", "command: train.py")
    with pytest.raises(BadInput, match=r"command: is required.* or a `recipe`"):
        load("")


def test_a_missing_extra_is_named_here_or_on_the_node(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "peft" and find(name))
    with pytest.raises(BadInput, match=r"needs peft, .* 'regrow\[recipes\]'"):
        load("{model: m, data: a.txt}")
    remote = load("{model: m, data: a.txt}", ON_AWS)
    with pytest.raises(BadInput, match="`setup`: pip install 'peft>="):
        causal_lm.main(remote.command[-1])


def test_data_that_would_not_reach_remote_nodes_is_refused():
    spec = load("{model: m, data: ['*.txt', ., /fsx/more, 's3://bucket/more']}", ON_AWS, "project")
    assert "a.txt" in bundle.code_files(spec)
    Path("project/.gitignore").write_text("a.txt")
    with pytest.raises(BadInput, match=r"recipe\.data: 'a\.txt' would not reach the nodes"):
        bundle.code_files(spec)


def test_a_recipe_that_is_sent_to_a_deployment_arrives_with_its_data():
    spec = load("{model: m, data: a.txt, config: {a: null, b: 1.0}, lora: true}", ON_AWS, "project")
    bundle.write_archive(sending._pack(spec), Path("job.zip"))
    bundle.extract(Path("job.zip"), Path("host"))
    arrived = specs.from_file(Path("host", sending._JOB_FILE))
    assert (arrived.command, arrived.workdir) == (spec.command, str(Path("host").resolve()))


def test_a_changed_recipe_is_not_resumed_in_silence():
    def take(keys, folder=".", **flags):
        taken = open_job(load(f"{{model: m, data: a.txt, {keys}}}", folder=folder), **flags)
        taken.lock.close()
        return taken.state.started.run_id

    first = take("lr: 1e-4, lora: true")
    assert take("lora: {rank: 16}, lr: 0.0001") == first
    with pytest.raises(BadInput, match=r"another recipe.\n  lora.rank was 16 and is now 4\nAdd"):
        take("lr: 1e-4, lora: {rank: 4}")
    with pytest.raises(BadInput, match="workdir was"):
        take("lr: 1e-4, lora: true", "elsewhere")
    assert take("lr: 1e-5, lora: true", resume=True) == first


def test_validate_prints_the_resolved_recipe(bare_site):
    said = json.loads(bare_site.regrow("validate", EXAMPLES / "gpt-oss-lora.yaml", "--json").stdout)
    assert (said["recipe"]["lr"], said["recipe"]["lora"]["merge"]) == (2e-4, True)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"warmup": "2 steps", "decay": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": "50%", "min_lr": 0.2}, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
        ({"warmup": 0, "decay": "none"}, [1] * 6),
        ({"warmup": 10}, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ],
)
def test_the_learning_rate(keys, rates):
    assert [recipe(lr=1, **keys).lr_at(step, 6) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("keys", "billions", "trained", "world_size", "layout"),
    [
        ({}, 1, 1, 16, ("plain", 1)),
        ({}, 2, 2, 16, ("ddp", 1)),
        ({}, 8, 0.04, 16, ("plain", 1)),
        ({}, 8, 8, 16, ("hsdp", 8)),
        ({}, 8, 8, 8, ("fsdp", 8)),
        ({}, 70, 70, 32, ("fsdp", 32)),
        ({}, 70, 70, 64, ("hsdp", 32)),
        ({"strategy": "hsdp"}, 1, 1, 24, ("hsdp", 8)),
        ({"strategy": "hsdp", "shard_size": 16}, 1, 1, 40, ("hsdp", 20)),
        ({"strategy": "hsdp", "shard_size": 16}, 1, 1, 8, ("hsdp", 8)),
        ({"strategy": "ddp"}, 70, 70, 8, ("ddp", 1)),
    ],
)
def test_the_strategy_on_nodes_of_eight_80_gb_gpus(keys, billions, trained, world_size, layout):
    sizes = {"weight_bytes": 4 * billions * GB, "trained": int(trained * GB), "memory": 80 * GB}
    assert recipe(**keys).layout(**sizes, world_size=world_size, node_size=8) == layout
