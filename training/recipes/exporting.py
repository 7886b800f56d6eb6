"""Writes a recipe's result as folders that `from_pretrained` loads."""

import shutil
from pathlib import Path
from typing import Any

import torch

from regrow.core.checkpoint.export import Architecture
from regrow.training.recipes import hub
from regrow.training.recipes.model_builder import ModelBuilder, adapted, empty_model
from regrow.training.recipes.parallelism import Weights


def export(
    builder: ModelBuilder, weights: Weights, tokenizer: hub.Tokenizer | None, output: Path
) -> list[Path]:
    """Write the model, its adapter or both under `output`, and return their folders."""
    recipe, model, folders = builder.recipe, builder.empty(), []
    model.load_state_dict(weights, assign=True)
    if recipe.lora:
        # Left to decide whether the embeddings were resized, peft would ask the hub.
        folders.append(_save(model, tokenizer, output / "adapter", save_embedding_layers=False))
        if not recipe.lora.merge:
            return folders
        model = _merged(model)
    else:
        model.tie_weights()
    model.generation_config = hub.generation_settings(recipe) or model.generation_config
    return [_save(model, tokenizer, output / "model"), *folders]


def describe(builder: ModelBuilder, model: Any) -> str:
    """Return the architecture as JSON, from which `regrow export` can rebuild the model."""
    lora = builder.recipe.lora
    config = hub.config_text(model.get_base_model() if lora else model)
    return Architecture(config=config, lora=lora).model_dump_json()


def merge_saved(architecture: Architecture, weights: Weights) -> tuple[Weights, str]:
    """Return a checkpoint's tensors with their adapters merged in, and the matching config."""
    assert architecture.lora
    base = empty_model(hub.config_from(architecture.config), torch.float32)
    model = adapted(base, architecture.lora)
    with hub.as_bad_input("The checkpoint's adapters", "Use the peft that trained them."):
        model.load_state_dict(weights, assign=True)
    model = _merged(model)
    return model.state_dict(), hub.config_text(model)


def _merged(model: Any) -> Any:
    """Merge the adapters. Tied weights arrive as copies, and stay apart if either has one."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(one, "base_layer") for one in ends):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    else:
        model.tie_weights()
    return model.merge_and_unload()


def _save(model: Any, tokenizer: hub.Tokenizer | None, folder: Path, **options: bool) -> Path:
    """Write a folder that appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}")
    shutil.rmtree(draft, ignore_errors=True)
    model.save_pretrained(draft, **options)
    if tokenizer is not None:
        tokenizer.save_pretrained(draft)
    if folder.exists():
        old = folder.with_name(f".{folder.name}-old")
        shutil.rmtree(old, ignore_errors=True)
        shutil.rmtree(folder.rename(old))
    return draft.rename(folder)
