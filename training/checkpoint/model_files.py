"""Writes and loads a registered model's files: safetensors, with no optimizer or data position."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from regrow.core.checkpoint import registry
from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.app_state.objects import AppState
from regrow.training.state import shards
from regrow.training.state.encoding import Tensors, decode
from regrow.training.state.snapshot import Snapshot
from regrow.training.util.files import atomic_write


def export(snapshot: Snapshot, output_dir: Path) -> None:
    """Writes a snapshot's weights to the output folder, for the model registry.

    The model's keys are those of its `state_dict`, so that any tool can load the file. A second
    file has the objects of `state` with weights of their own, such as an EMA, and its metadata says
    how their tensors are nested.
    """
    folder, parts = output_dir / registry.EXPORT, snapshot.metadata.parts
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in parts if name.startswith("state.")]
    names = [name for name in names if name not in decode(parts["types"], {})]
    used = {name: _tensors_in(parts[name], snapshot.tensors) for name in names}
    if nesting := {name: json.dumps(parts[name]) for name in names if used[name]}:
        tensors = {path: one for name in nesting for path, one in used[name].items()}
        _save(tensors, nesting, folder / registry.STATE_WEIGHTS)
    model = _tensors_in(parts["model"], snapshot.tensors)
    _save(
        {p.removeprefix("model."): one for p, one in model.items()}, {}, folder / registry.WEIGHTS
    )


def load(app_state: AppState, folder: Path, *, scoring: bool) -> None:
    """Loads a registered model's weights into the script's objects, to train on or to score."""
    try:
        saved = _read(folder, app_state.capture()[1])
    except (OSError, SafetensorError) as error:
        raise BadInput(f"The current model in {folder} cannot be read: {error}.") from None
    own = app_state.module.state_dict()
    # Extra state that is no tensor is not in the file, and stays as the script made it.
    rest = {key: one for key, one in own.items() if not isinstance(one, torch.Tensor)}
    weights = {k: shards.shard_like(own.get(k, one), one) for k, one in saved["model"].items()}
    saved["model"] = OrderedDict(rest | weights)
    torch_compat.copy_format_versions(own, saved["model"])
    for name, one in app_state.with_weights(saved).items():
        try:
            if name not in saved:
                raise ValueError("that model was trained without it.")
            one.load_state_dict(saved[name])
        except (RuntimeError, KeyError, ValueError) as error:
            use = "be scored by" if scoring else "start"
            raise BadInput(
                f"The current model cannot {use} this script, as `{name}` differs: "
                f"{' '.join(str(error).split()):.400} Change the script back, or name a new "
                "`retrain.registry` for the new kind of model."
            ) from None


def _read(folder: Path, own: Tensors) -> dict[str, Any]:
    saved = {"model": load_file(folder / registry.WEIGHTS)}
    if (others := folder / registry.STATE_WEIGHTS).exists():
        tensors = {
            path: shards.shard_like(own.get(path, one), one)
            for path, one in load_file(others).items()
        }
        with safe_open(others, "pt") as file:
            nesting = {name: text for name, text in file.metadata().items() if name != "format"}
        saved |= {name: decode(json.loads(text), tensors) for name, text in nesting.items()}
    return saved


def _tensors_in(part: Any, tensors: Tensors) -> Tensors:
    if isinstance(part, dict) and "tensor" in part:
        return {part["tensor"]: tensors[part["tensor"]]}
    inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return {path: one for item in inner for path, one in _tensors_in(item, tensors).items()}


def _save(tensors: Tensors, metadata: dict[str, str], target: Path) -> None:
    """safetensors refuses tied weights, but in a snapshot's copy each has its own storage."""
    contiguous = {name: one.contiguous() for name, one in tensors.items()}
    with atomic_write(target, target.with_name(f".{target.name}")) as draft:
        save_file(contiguous, draft, metadata={**metadata, "format": "pt"})
