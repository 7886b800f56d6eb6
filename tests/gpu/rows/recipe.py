"""examples/recipes/smollm2.yaml under the real `regrow run`, with nothing downloaded."""

import json

from elasticity import NEVER
from harness import ROOT, Job
from tiny_recipes import assert_same_model, fit, metrics, shipped

# As in the config.json of HuggingFaceTB/SmolLM2-135M-Instruct.
SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000},
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}
_REHEARSED = {"vocab_size": 512, "hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 2}
# No fixed length is sure to outlast two commands on every machine. So the job is given its end
# once they are over, and has a rate that does not depend on that.
_ENDLESS = {"steps": 10**6, "warmup": 2, "decay": "none", "eval_every": 10**6}


def heals_and_resizes(bench):
    site, recipe = bench.site, shipped("smollm2") | _ENDLESS
    del recipe["model"]
    recipe["config"] = SMOLLM2 if bench.gpus else SMOLLM2 | _REHEARSED
    recipe |= {"tokenizer": "bytes", "data": str(ROOT / "docs/*/*.md"), "strategy": "plain"}
    job = _job(bench, recipe, nodes=2, spares=1, elastic={"min_nodes": 1, **NEVER}).start()
    job.until_training(spares=1)
    site.regrow("fault", "job", "kill-node")
    job.until_event("state_restored", 2)
    job.until_more_steps(3)
    site.regrow("scale", "job", 1)
    job.until_size(1, resizes=1)
    site.regrow("stop", "job")
    job.wait(code=3)
    recipe["steps"] = job.status()["step"] + 3
    _job(bench, recipe, nodes=1).run("--resume")
    site.regrow("down")

    assert (len(job.events("node_lost")), job.sizes()) == (1, [(2, 1)]), "other nodes came or went"
    tiers = job.values("state_restored", "rung")
    assert tiers == ["new", "in-process", "in-process", "storage"], f"state came from {tiers}"
    if bench.backend == "nccl":
        assert bench.nccl_said(r"nranks 2 .*Init COMPLETE"), "NCCL logged no group of two"
    assert_same_model(output := job.folder / "output", fit(recipe))
    first, last = metrics(output)["first_val_loss"], metrics(output)["val_loss"]
    assert last < first, f"the held-out loss went from {first} to {last}"
    return (
        f"{'135M parameters' if bench.gpus else 'a small Llama'}, {bench.describe()}: same bits "
        f"through a lost node, a resize and a resume. Held-out loss {first:.3f}, and {last:.3f} "
        f"after {recipe['steps']} steps"
    )


def _job(bench, recipe, **fields):
    (bench.site.folder / "job.yaml").write_text(json.dumps(bench.fields(recipe=recipe, **fields)))
    return Job(bench.site, "job")
