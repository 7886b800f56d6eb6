"""A recipe's model in host memory: with its first weights, or with none."""

import warnings
from dataclasses import dataclass
from typing import Any

import peft
import torch
from accelerate import init_empty_weights

from regrow.core.errors import BadInput
from regrow.core.recipe_spec import LoraSpec, RecipeSpec
from regrow.training.recipes import hub


@dataclass(frozen=True)
class Blueprint:
    recipe: RecipeSpec
    config: hub.Config
    bf16: bool = False

    def empty(self) -> Any:
        return self._adapted(empty_model(self.config, self._dtype))

    def initial(self) -> Any:
        torch.manual_seed(self.recipe.seed)
        if self.recipe.from_scratch:
            return hub.untrained(self.config, self._dtype)
        return self._adapted(hub.trained(self.recipe, self.config, self._dtype))

    @property
    def _dtype(self) -> torch.dtype:
        """Weights that are trained stay in float32, or small updates would be rounded away."""
        return torch.bfloat16 if self.bf16 and self.recipe.lora else torch.float32

    def _adapted(self, model: Any) -> Any:
        lora = self.recipe.lora
        return adapted(model, lora, self.recipe.revision) if lora else model


def empty_model(config: hub.Config, dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device. Its buffers are real, as no state holds some."""
    with init_empty_weights(include_buffers=False):
        model = hub.untrained(config, dtype)
    model.tie_weights()  # each parameter was made anew on its way to that device
    return model


def adapted(model: Any, lora: LoraSpec, revision: str | None = None) -> Any:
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
    """peft passes over one that matches nothing, as long as another does match."""
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in targets if targets != ["all-linear"] else ():
        if not any(name.endswith(f".{target}") for name in names):
            known = {name.split(".")[-2] for name, one in model.named_parameters() if one.ndim == 2}
            raise BadInput(
                f"recipe.lora.targets: the model has no module {target!r}. Name some of "
                f"{', '.join(sorted(known))}, or only all-linear."
            )
