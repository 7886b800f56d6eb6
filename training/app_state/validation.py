"""Checks that the script's objects can be saved, and that a saved state fits them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from regrow.core.common.errors import BadInput
from regrow.training.state.encoding import decode, describe
from regrow.training.state.snapshot import SnapshotMetadata


class StateMismatch(BadInput):
    """Raised for saved state that belongs to another script."""


class TensorSpec(NamedTuple):
    """Stands in for a saved tensor that has not been read."""

    path: str
    dtype: str
    shape: list[int]


def specs_of(metadata: SnapshotMetadata) -> dict[str, Any]:
    """Returns a `TensorSpec` for each saved tensor, to `decode` a part with."""
    return {path: TensorSpec(path, *described) for path, described in metadata.tensors.items()}


def require_same_model(metadata: SnapshotMetadata, module: nn.Module) -> None:
    """Refuses a saved model with other entries, or with parameters of another shape or dtype."""
    saved, own = (
        decode(metadata.parts["model"], specs_of(metadata)),
        module.state_dict(keep_vars=True),
    )
    require_same_names("model entry", saved, own)
    for name, one in own.items():
        if isinstance(one, nn.Parameter) and describe(one) != saved[name][1:]:
            was, now = saved[name], describe(one)
            raise StateMismatch(
                f"`{name}` is {was.shape} {was.dtype} there and {now[1]} {now[0]} here"
            )


def require_same_names(what: str, saved: Any, own: Any) -> None:
    """Refuses a name that only the saved state has, or only the script."""
    for names, where in ((set(saved) - set(own), "the script"), (set(own) - set(saved), "it")):
        if names:
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise StateMismatch(f"{where} has no {what} `{min(names)}`{more}")


def check_types(model: object, optimizer: object, state: object) -> None:
    """Refuses arguments of `run.steps` whose state cannot be saved."""
    wanted = [("model", model, nn.Module), ("optimizer", optimizer, Optimizer)]
    for name, value, kind in [*wanted, ("state", state, Mapping)]:
        if not isinstance(value, kind):
            found = type(value).__name__
            raise BadInput(f"run.steps: {name} is a {found}. It must be one {kind.__name__}.")
    assert isinstance(state, Mapping)
    for name, one in state.items():
        if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
            raise BadInput(
                f"run.steps: state[{name!r}] is a {type(one).__name__}. It must have state_dict "
                "and load_state_dict. Keep plain values in run.state."
            )
