"""Recipes with no controller, on tiny configs of the real architectures."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import on_ranks
from regrow.core.common.errors import BadInput
from tiny_recipes import (
    EXAMPLES,
    assert_same_model,
    fit,
    fit_each,
    metrics,
    shipped,
    tiny,
    write_lines,
)

CHATS = str(EXAMPLES / "chats.jsonl")


def fine_tuning(name, base, **changes):
    """A shipped recipe for a large model, with a tiny one in its place."""
    sizes = {"context": 256, "global_batch": 5, "micro_batch": 2, "lr": 3e-3, "strategy": "plain"}
    files = {"model": str(base / "model"), "data": CHATS, "eval_data": CHATS}
    return shipped(name) | sizes | files | changes


@pytest.mark.parametrize(
    ("name", "tuning", "kind"),
    [("llama", "llama-finetune", "Llama"), ("gpt-oss", "gpt-oss-lora", "GptOss")],
)
def test_a_shipped_pair_of_recipes_pre_trains_and_then_fine_tunes(name, tuning, kind):
    base = fit(tiny(name), "base")
    tuned = fit(fine_tuning(tuning, base))
    for output in (base, tuned):
        assert metrics(output)["val_loss"] < metrics(output)["first_val_loss"]
    model = AutoModelForCausalLM.from_pretrained(tuned / "model")
    assert type(model).__name__ == f"{kind}ForCausalLM"
    talk = [{"role": "user", "content": "What is a spare?"}]
    prompt = AutoTokenizer.from_pretrained(tuned / "model").apply_chat_template(
        talk, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    assert model.generate(**prompt, max_new_tokens=2).shape[1] > prompt["input_ids"].shape[1]


def test_two_steps_are_those_of_a_loop_written_with_transformers_own_loss():
    """The batches are uneven in tokens, so a mean of their means would differ."""
    base = fit(tiny(steps=1), "base") / "model"
    pairs = [("a=", "1"), ("a long prompt=", "22"), ("c=", "a much longer answer")]
    lines = write_lines("a.jsonl", *({"prompt": p, "completion": c} for p, c in pairs))
    keys = {"lr": 0.01, "warmup": 2, "clip": 0.1, "weight_decay": 0, "micro_batch": 2}
    output = fit({"model": str(base), "data": lines, "eval_data": lines, "steps": 2, **keys})

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
    )
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([f"{p}{c}<|end|>" for p, c in pairs], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, (prompt, _) in enumerate(pairs):
        labels[row, : len(prompt)] = -100
    optimizer, losses = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0), []
    for lr in (0.005, 0.01):
        optimizer.zero_grad()
        losses.append(model(**batch, labels=labels).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    expected = [losses[0].item(), model(**batch, labels=labels).loss.item()]
    assert [metrics(output)["first_val_loss"], metrics(output)["val_loss"]] == pytest.approx(
        expected, rel=1e-5
    )
    exported = AutoModelForCausalLM.from_pretrained(output / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.extended)])
def test_lora_leaves_the_base_alone_and_its_adapter_is_the_merged_model(precision):
    base = fit(tiny(steps=1), "base")
    keys = {"lora": {"targets": "q_proj, v_proj"}, "precision": precision}
    output = fit(fine_tuning("gpt-oss-lora", base, **keys))
    before, after = (load_file(one / "model/model.safetensors") for one in (base, output))
    changed = {key for key, one in after.items() if not one.equal(before[key].to(one.dtype))}
    assert {key.split(".")[-2] for key in changed} == {"q_proj", "v_proj"}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(output / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(output / "model", dtype=torch.float32)
    ids, atol = torch.arange(20)[None], 1e-5 if precision == "fp32" else 1e-2
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=0, atol=atol)


@pytest.mark.extended
def test_activation_checkpointing_runs_each_layer_twice_for_the_same_result():
    def run(name, **keys):
        calls = []

        def note(module, _):
            calls.append(type(module).__name__ == "GptOssMLP" and module.training)

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            return fit(tiny("gpt-oss", steps=2, **keys), name), sum(calls)

    (usual, once), (saving, twice) = run("usual"), run("saving", activation_checkpointing=True)
    assert twice == 2 * once > 0
    assert_same_model(saving, usual)


@pytest.mark.extended
def test_a_config_file_or_a_models_folder_gives_the_architecture_alone():
    first = fit(tiny(steps=2), "first")
    keys = {key: value for key, value in tiny(steps=2).items() if key != "config"}
    assert_same_model(fit(keys | {"model": str(first / "model/config.json")}), first)
    folder = {"model": str(first / "model"), "from_scratch": True, "tokenizer": None}
    assert_same_model(fit(keys | folder), first)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mixtral", "gemma3_text"])
def test_another_architecture_is_exported_as_it_was_trained(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 32}
    recipe = tiny(steps=2) | {"config": {"model_type": kind, **sizes}}
    base = fit(recipe, "base")
    tuned = fit(recipe | {"config": {}, "model": str(base / "model"), "lora": True})
    assert metrics(tuned)["first_val_loss"] == pytest.approx(metrics(base)["val_loss"])
    assert metrics(tuned)["val_loss"] < metrics(base)["val_loss"]


@pytest.mark.extended
def test_gpt_oss_weights_in_mxfp4_are_unpacked():
    base = fit(tiny("gpt-oss", steps=1, config={"intermediate_size": 64}), "base")
    weights = load_file(file := base / "model/model.safetensors")
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        # Each half of the byte is 1.0, and the scale is 2 ** -5.
        weights[f"{key}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full(shape, 127 - 5, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    config = json.loads((file := base / "model/config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    tuned = AutoModelForCausalLM.from_pretrained(fit(fine_tuning("gpt-oss-lora", base)) / "model")
    assert tuned.model.layers[0].mlp.experts.down_proj.unique().tolist() == [2**-5]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"config": {"model_type": "lama"}}, "'lama' is no causal .* Did you mean `llama`"),
        ({"config": {"model_type": "llama", "hiden_size": 8}}, "Did you mean `hidden_size`"),
        ({"config": {"model_type": "llama", "hidden_size": "big"}}, "recipe.config: .*hidden_size"),
        ({"config": {"model_type": "bert"}}, "bert is an encoder"),
        ({"model": "outputs"}, "'outputs' has no config.json"),
        (
            {"model": "outputs/base/model", "config": {"num_hidden_layers": 3}},
            "no weights that fit",
        ),
        (
            {"model": "outputs/base/model", "lora": {"targets": ["q_proj", "v"]}},
            "no module 'v'.*v_proj",
        ),
    ],
)
def test_a_model_that_cannot_be_trained_is_explained(keys, said):
    if "model" in keys:
        fit(tiny(steps=1, held_out=0), "base")
    with pytest.raises(BadInput, match=said):
        fit({"data": tiny()["data"], "tokenizer": "bytes", **keys})


@pytest.mark.extended
@pytest.mark.parametrize(
    ("world_size", "strategies"),
    [(3, ["plain", "ddp", "fsdp"]), pytest.param(4, ["hsdp"], marks=pytest.mark.soak)],
)
def test_every_strategy_gives_the_result_of_one_process(world_size, strategies):
    recipes = {
        name: tiny(name, steps=3, activation_checkpointing=True) for name in ("llama", "gpt-oss")
    }
    alone = {name: fit(recipe, name) for name, recipe in recipes.items()}
    recipes["lora"] = fine_tuning("gpt-oss-lora", alone["gpt-oss"], epochs=1)
    half = {"precision": "bf16", "epochs": 1, "context": 64}
    recipes["bf16"] = fine_tuning("llama-finetune", alone["llama"], **half)
    recipes["bf16-lora"] = fine_tuning("gpt-oss-lora", alone["llama"], **half)
    alone |= {name: fit(recipes[name], name) for name in recipes.keys() - alone}
    runs = {f"{s}-{n}": recipes[n] | {"strategy": s} for s in strategies for n in recipes}
    on_ranks(world_size, fit_each, Path.cwd(), runs)
    for run in runs:
        output, (strategy, name) = Path("outputs", run), run.split("-", 1)
        if "bf16" in name and strategy != "plain":
            assert metrics(output) == pytest.approx(metrics(alone[name]), rel=0.005), run
        else:
            assert_same_model(output, alone[name], exact=strategy == "plain")
