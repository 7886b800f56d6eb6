"""Tests whether a model keeps apart the documents that are packed into one row."""

import copy
import warnings
from typing import Any

import torch

from regrow.training.recipes import hub

_WIDTHS = {
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 16),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["head_dim", "intermediate_size", "ffn_dim", "n_inner"], 16),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 8),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
_MOST_PARAMETERS = 10**7
_FIRST, _SECOND = [3, 4, 5], [6, 7, 8, 9]


def isolates_documents(config: hub.Config) -> bool:
    """Whether position ids that restart from 0 keep the model from attending across documents.

    Nothing in transformers says so: it varies with the architecture and the release, and recurrent
    layers carry their state across any mask. So a narrow copy with all of the layers is tried.
    """
    if config._attn_implementation not in (None, "eager", "sdpa"):  # the copy runs on the CPU
        return False
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            model = _narrow_copy(config)
            return model is not None and _second_document_stands_alone(model)
    except Exception:  # noqa: BLE001 - whatever went wrong, not to pack is always right
        return False


def _narrow_copy(config: hub.Config) -> Any | None:
    config = copy.deepcopy(config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key, width in _WIDTHS.items():
            is_derived = isinstance(getattr(type(part), key, None), property)
            if getattr(part, key, None) is not None and not is_derived:
                setattr(part, key, width)
    with torch.device("meta"):
        if hub.untrained(config, torch.float32).num_parameters() > _MOST_PARAMETERS:
            return None
    model = hub.untrained(config, torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        if not weight.any():  # a gate that starts closed would hide a layer
            weight.fill_(0.1)
    return model


def _second_document_stands_alone(model: Any) -> bool:
    """A masked token has a gradient of exactly zero, so no tolerance can hide a leak."""
    alone = model(input_ids=torch.tensor([_SECOND]), use_cache=False).logits[0]
    embedded: list[torch.Tensor] = []

    def note(_module: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.requires_grad_())
        return output.clone()

    model.get_input_embeddings().register_forward_hook(note)
    ids, start = torch.tensor([_FIRST + _SECOND] * 2), len(_FIRST)
    positions = torch.tensor([[*range(start), *range(len(_SECOND))]] * 2)
    packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[1, start:]
    [gradient] = torch.autograd.grad(packed.square().sum(), embedded[0])
    is_apart = bool(gradient[1, start:].any() and not gradient[:, :start].any())
    return is_apart and torch.allclose(packed, alone, rtol=1e-2, atol=1e-3)
