"""A model version's files: weights as safetensors, with no optimizer and no position."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from regrow.core import registry
from regrow.core.errors import BadInput
from regrow.training.encoding import Tensors
from regrow.training.snapshot import Snapshot


def export(snapshot: Snapshot, output_dir: Path) -> None:
    """The model's keys are those of its `state_dict`, so that any tool can load the file."""
    folder = output_dir / registry.EXPORT
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in ((registry.WEIGHTS, "model."), (registry.STATE_WEIGHTS, "state.")):
        if (tensors := _under(part, snapshot.tensors)) or name == registry.WEIGHTS:
            draft = folder / f".{name}"
            save_file(_unshared(tensors), draft, metadata={"format": "pt"})
            draft.replace(folder / name)


def load(modules: Mapping[str, nn.Module], folder: Path, *, scoring: bool) -> None:
    """`modules` holds `model`, and `state.NAME` for each of the others."""
    try:
        saved = {f"model.{key}": one for key, one in load_file(folder / registry.WEIGHTS).items()}
        if (others := folder / registry.STATE_WEIGHTS).exists():
            saved |= {f"state.{key}": one for key, one in load_file(others).items()}
    except (OSError, SafetensorError) as error:
        raise BadInput(f"The current model in {folder} cannot be read: {error}.") from None
    for name, module in modules.items():
        own, tensors = module.state_dict(), _under(f"{name}.", saved)
        # Extra state that is no tensor is not in the file, and stays as the script made it.
        rest = {key: one for key, one in own.items() if not isinstance(one, torch.Tensor)}
        weights = type(own)(rest | tensors)
        weights._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            use = "be scored by" if scoring else "start"
            raise BadInput(
                f"The current model cannot {use} this script, as `{name}` differs: "
                f"{' '.join(str(error).split()):.400} Change the script back, or name a new "
                "`retrain.registry` for the new kind of model."
            ) from None


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {p.removeprefix(prefix): one for p, one in tensors.items() if p.startswith(prefix)}


def _unshared(tensors: Tensors) -> Tensors:
    """safetensors refuses two names for one storage, as tied weights have."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    return result
