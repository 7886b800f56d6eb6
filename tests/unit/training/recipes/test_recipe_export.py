"""`regrow export` of a recipe's checkpoint gives the model that was trained."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import without_prefect
from harness import FIXTURES, Job
from regrow.cli.checkpoint.export import export_weights
from regrow.core.checkpoint.export import Architecture
from regrow.core.config.recipe_spec import RecipeSpec
from regrow.training.recipes import exporting, hub
from regrow.training.recipes.model_builder import ModelBuilder
from tiny_recipes import fit, tiny

IDS = torch.arange(20)[None]


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt2", "all-linear"),
        ("mixtral", "all-linear"),
        ("gpt_neox", "all-linear"),
        ("llama", "embed_tokens, lm_head"),
    ],
)
def test_merged_weights_compute_what_the_adapted_model_does(kind, targets):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 64}
    sizes |= {"tie_word_embeddings": True} | ({} if kind == "gpt2" else {"intermediate_size": 32})
    lora = {"rank": 4, "alpha": 6, "targets": targets}
    recipe = RecipeSpec(model="m", data="a", config={"model_type": kind, **sizes}, lora=lora)
    builder = ModelBuilder(recipe, hub.make_config(recipe, {}, None))
    model = builder.empty().eval()
    model.load_state_dict(
        {key: torch.randn(one.shape) / 8 for key, one in model.state_dict().items()}, assign=True
    )
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    getattr(outputs, "base_layer", outputs).weight = inputs.weight
    weights = {key: one.clone() for key, one in model.state_dict().items()}

    saved = Architecture.model_validate_json(exporting.describe(builder, model))
    merged, config = exporting.merge_saved(saved, weights)
    Path("out").mkdir()
    Path("out/config.json").write_text(config)
    save_file({key: one.clone() for key, one in merged.items()}, "out/model.safetensors")
    torch.testing.assert_close(loaded("out")(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)


def test_a_stored_architecture_still_opens_and_names_no_kernel():
    saved = Architecture.model_validate_json((FIXTURES / "architecture-1.json").read_text())
    asking = json.loads(saved.config) | {"attn_implementation": "somebody/kernel"}
    config = hub.config_from(json.dumps(asking))
    assert (saved.lora.alpha, config.hidden_size, config._attn_implementation) == (8, 32, None)


@pytest.mark.extended
def test_a_lora_checkpoint_is_exported_with_neither_its_job_nor_its_base(bare_site):
    base = fit(tiny(steps=1, held_out=0), "base") / "model"
    recipe = {"model": str(base), "data": "text.txt", "context": 40, "steps": 3, "lr": 0.01}
    recipe |= {"global_batch": 4, "held_out": 0, "lora": {"rank": 4, "alpha": 12}}
    (bare_site.folder / "job.yaml").write_text(json.dumps({"recipe": recipe}))
    without_prefect.run(job := Job(bare_site, "job"))
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(job.folder / "output/adapter")(IDS)
    assert not expected.logits.allclose(loaded(base)(IDS).logits, atol=1e-2)
    shutil.rmtree(base)
    shutil.copytree(job.folder / "checkpoints", "elsewhere")

    for output, size in [("folder", "20kB"), ("one.safetensors", "1GB")]:
        export_weights("elsewhere", output, step=None, dtype=None, shard_size=size, force=False)
    torch.testing.assert_close(loaded("folder")(IDS).logits, expected.logits, rtol=0, atol=1e-5)
    written = loaded(job.folder / "output/model").state_dict()
    torch.testing.assert_close(load_file("one.safetensors"), written, rtol=0, atol=0)
