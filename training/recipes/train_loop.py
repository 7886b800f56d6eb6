"""A recipe's training loop, written against Regrow's public API."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from regrow import Run, Step, long_section, resilient
from regrow.core.checkpoint.export import ARCHITECTURE
from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.config.recipe_spec import RecipeSpec, ShardingLayout
from regrow.training.recipes import exporting, hub, packing, parallelism, samples
from regrow.training.recipes.model_builder import ModelBuilder
from regrow.training.recipes.samples import IGNORED, TokenBatch


@dataclass(frozen=True)
class PreparedRecipe:
    """What a recipe loads once, for all generations. A spare has it ready in advance."""

    builder: ModelBuilder
    tokenizer: hub.Tokenizer | None
    datasets: samples.Datasets
    collate: Callable[[list[samples.Sample]], TokenBatch]


def prepare(recipe: RecipeSpec) -> PreparedRecipe:
    """Load the recipe's config and tokenizer, and tokenize its data."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with long_section():  # for a download, or for another worker that tokenizes
        stored = hub.stored_settings(recipe)
        tokenizer = hub.load_tokenizer(recipe)
        builder = ModelBuilder(recipe, hub.make_config(recipe, stored, tokenizer))
        _empty_model(builder)  # loads the architecture's code, and refuses what it must
        packs = packing.isolates_documents(builder.config)
        datasets = samples.load(recipe, builder.config, tokenizer, packs=packs)
    if packs:
        return PreparedRecipe(builder, tokenizer, datasets, samples.collate_packed)
    datasets.remarks.append("documents are not packed, as this model might attend across them")
    return PreparedRecipe(builder, tokenizer, datasets, samples.collate_apart)


@resilient
def fit(run: Run, prepared: PreparedRecipe) -> None:
    """Train, evaluate and export the recipe's model."""
    recipe, datasets = prepared.builder.recipe, prepared.datasets
    builder = replace(prepared.builder, bf16=_uses_bf16(recipe, run.device))
    model, wrapped = _build(run, builder, datasets)
    optimizer = _optimizer(recipe, model)
    data = run.data(
        datasets.training,
        global_batch=recipe.global_batch,
        micro_batch=recipe.micro_batch,
        seed=recipe.seed,
        collate_fn=prepared.collate,
        num_workers=recipe.num_workers,
        pin_memory=True,
    )
    total, loss_of = recipe.total_steps(len(data)), partial(_loss, wrapped, builder)
    architecture = run.state[ARCHITECTURE] = exporting.describe(builder, model)
    for step in run.steps(total, data=data, model=wrapped, optimizer=optimizer):
        run.state[ARCHITECTURE] = architecture  # a recipe that was changed wins over the saved one
        if recipe.evaluates_after(run.step, total):
            _evaluate(run, prepared, loss_of)
        optimizer.zero_grad()
        for batch in step.micro_batches():
            step.backward(*loss_of(batch))
        _update(step, recipe, total, model, optimizer)
        step.log(**{key: run.state[key] for key in ["val_loss"] if key in run.state})
    _evaluate(run, prepared, loss_of)
    _export(run, builder, model, prepared.tokenizer)


def _uses_bf16(recipe: RecipeSpec, device: torch.device) -> bool:
    if recipe.precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return recipe.precision == "bf16"


def _empty_model(builder: ModelBuilder) -> Any:
    model = builder.empty().train()
    if builder.recipe.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise BadInput(
                f"recipe.activation_checkpointing: transformers has none for "
                f"{builder.config.model_type}. Remove the key."
            )
        # The first name is that of later releases of transformers 5.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


def _build(run: Run, builder: ModelBuilder, datasets: samples.Datasets) -> tuple[Any, nn.Module]:
    """Only rank 0 of a new job loads or initializes weights, so they are the same at any size."""
    model = _empty_model(builder)
    layout = parallelism.choose_layout(builder.recipe, model, run)
    _print_once(run, _describe(model, layout, builder, run))
    wrapped = parallelism.parallelize(model, layout, run, bf16=builder.bf16)
    _print_once(run, *datasets.remarks)  # files may have come since the job began
    if not run.resuming:
        sizes = f"{count(len(datasets.training), 'sample')}, and {len(datasets.held_out)} held out"
        _print_once(run, sizes)
        with long_section():
            weights = builder.initial().state_dict() if run.rank == 0 else None
        parallelism.fill(model, weights, layout)
    return model, wrapped


def _describe(model: nn.Module, layout: ShardingLayout, builder: ModelBuilder, run: Run) -> str:
    sizes = [(one.numel(), one.requires_grad) for one in model.parameters()]
    how = f"{layout.strategy} on {count(run.world_size, 'rank')}"
    if layout.strategy == "hsdp":
        replicas = count(run.world_size // layout.shards, "replica")
        how += f" ({replicas} of {count(layout.shards, 'shard')})"
    return (
        f"{builder.config.model_type}: training {sum(n for n, trained in sizes if trained):,} of "
        f"{sum(n for n, _ in sizes):,} parameters in {'bf16' if builder.bf16 else 'fp32'}, {how}"
    )


def _optimizer(recipe: RecipeSpec, model: nn.Module) -> torch.optim.Optimizer:
    """Make an AdamW in which biases and norms do not decay."""
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for name, one in model.named_parameters():
        if one.requires_grad:
            groups[one.ndim > 1 and not name.endswith("bias")].append(one)
    kept = [{"params": group, "decays": decays} for decays, group in groups.items() if group]
    return torch.optim.AdamW(kept, lr=recipe.lr)


def _loss(model: nn.Module, builder: ModelBuilder, batch: TokenBatch) -> tuple[torch.Tensor, int]:
    """Return the mean loss over the target tokens, and their number."""
    # A mixture of experts also learns to spread the tokens evenly, which is not evaluated.
    balancing = getattr(builder.config.get_text_config(), "router_aux_loss_coef", 0)
    routing = {"output_router_logits": True} if balancing and torch.is_grad_enabled() else {}
    packed = {} if batch.positions is None else {"position_ids": batch.positions}
    with torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=builder.bf16):
        output = model(
            input_ids=batch.inputs, attention_mask=batch.mask, use_cache=False, **packed, **routing
        )
    logits, targets = output.logits.flatten(0, 1).float(), batch.targets.flatten()
    learned = int((targets != IGNORED).sum())
    mean = "mean" if learned else "sum"  # a stretch of a token file may be all end tokens
    loss = functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction=mean)
    if routing and output.get("aux_loss") is not None:
        loss = loss + balancing * output.aux_loss
    return loss, learned


def _update(
    step: Step, recipe: RecipeSpec, total: int, model: nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    """Step the optimizer.

    Its settings are set each time, so an edited recipe overrides saved ones.
    """
    lr = recipe.lr_at(step.number, total)
    for group in optimizer.param_groups:
        decay = recipe.weight_decay if group["decays"] else 0.0
        group.update(lr=lr, betas=tuple(recipe.betas), weight_decay=decay)
    if recipe.clip:
        norm = nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        step.log(grad_norm=norm.full_tensor() if isinstance(norm, DTensor) else norm)
    step.log(lr=lr)
    optimizer.step()


def _evaluate(run: Run, prepared: PreparedRecipe, loss_of: Any) -> None:
    def score(batch: TokenBatch) -> dict[str, float]:
        loss, tokens = loss_of(batch)
        return {"val_loss": loss, "weight": tokens}

    if not len(held_out := prepared.datasets.held_out):
        return
    size = prepared.builder.recipe.micro_batch
    scores = run.evaluate(held_out, score, micro_batch=size, collate_fn=prepared.collate)
    run.state.setdefault("first_val_loss", scores["val_loss"])
    run.state.update(scores)
    run.log(**scores)
    _print_once(run, f"held-out loss after step {run.step}: {scores['val_loss']:.4f}")


def _export(
    run: Run, builder: ModelBuilder, model: nn.Module, tokenizer: hub.Tokenizer | None
) -> None:
    weights = parallelism.gather(model, run)
    if run.rank == 0:
        with long_section():
            folders = exporting.export(builder, weights, tokenizer, run.output_dir)
        scores = {key: value for key, value in run.state.items() if key != ARCHITECTURE}
        metrics = json.dumps({"steps": run.step, **scores}, indent=2)
        (run.output_dir / "metrics.json").write_text(f"{metrics}\n", encoding="utf-8")
        _print_once(run, *(f"wrote {folder}" for folder in folders))


def _print_once(run: Run, *lines: str) -> None:
    for line in lines if run.rank == 0 else ():
        print(line, flush=True)
