"""Builds a recipe's model in host memory, with its initial weights or with none."""

import warnings
from dataclasses import dataclass
from typing import Any

import peft
import torch
from accelerate import init_empty_weights

from regrow.core.common.errors import BadInput
from regrow.core.config.recipe_spec import LoraSpec, RecipeSpec
from regrow.training.recipes import hub


@dataclass(frozen=True)
class ModelBuilder:
    """Builds the model that a recipe describes, with its LoRA adapters."""

    recipe: RecipeSpec
    config: hub.Config
    bf16: bool = False

    def empty(self) -> Any:
        """Build the model with its parameters on the meta device."""
        return self._adapted(empty_model(self.config, self._dtype))

    def initial(self) -> Any:
        """Build the model with its pretrained or newly initialized weights."""
        torch.manual_seed(self.recipe.seed)
        if self.recipe.from_scratch:
            return hub.untrained(self.config, self._dtype)
        return self._adapted(hub.trained(self.recipe, self.config, self._dtype))

    @property
    def _dtype(self) -> torch.dtype:
        """Keep trained weights in float32, or small updates would be rounded away."""
        return torch.bfloat16 if self.bf16 and self.recipe.lora else torch.float32

    def _adapted(self, model: Any) -> Any:
        lora = self.recipe.lora
        return adapted(model, lora, self.recipe.revision) if lora else model


def empty_model(config: hub.Config, dtype: torch.dtype) -> Any:
    """Build a model with meta parameters and real buffers, as some buffers are in no state."""
    with init_empty_weights(include_buffers=False):
        model = hub.untrained(config, dtype)
    model.tie_weights()  # each parameter was made anew on its way to that device
    return model


def adapted(model: Any, lora: LoraSpec, revision: str | None = None) -> Any:
    """Add LoRA adapters to a model."""
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules="all-linear" if lora.targets == ["all-linear"] else lora.targets,
        revision=revision,
    )
    _require_targets(model, lora.targets)
    with hub.as_bad_input("recipe.lora", "Change `targets`."), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sees to it, and says so
        return peft.get_peft_model(model, settings)


def _require_targets(model: Any, targets: list[str]) -> None:
    """Refuse a target that matches nothing. peft ignores it as long as another matches."""
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in targets if targets != ["all-linear"] else ():
        if not any(name.endswith(f".{target}") for name in names):
            known = {name.split(".")[-2] for name, one in model.named_parameters() if one.ndim == 2}
            raise BadInput(
                f"recipe.lora.targets: the model has no module {target!r}. Name some of "
                f"{', '.join(sorted(known))}, or only all-linear."
            )
