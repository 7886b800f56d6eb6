"""Applies `elastic.scale_config`'s learning rate on top of whatever schedule the script has."""

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from regrow.core.common.errors import BadInput


def factor(optimizer: Optimizer, wanted: float | None) -> float:
    """Return the ratio of `wanted` to the script's base rate, which a scheduler moves from `lr`."""
    if wanted is None:
        return 1.0
    group = optimizer.param_groups[0]
    own = group.get("max_lr") or group.get("initial_lr") or group.get("lr")
    if not own:
        raise BadInput(
            f"elastic.scale_config sets lr to {wanted}, but the optimizer's own is {own}, which "
            "cannot be scaled. Give the optimizer one, or leave `lr` out."
        )
    return wanted / float(own)


def scale(optimizer: Optimizer, by: float) -> list[RemovableHandle]:
    """Scale the rate only while the optimizer runs, so that no scheduler or checkpoint sees it."""
    # A subclass's `step` that calls its parent's runs the hooks twice.
    rates: list[list[float]] = []

    def before(*_: object) -> None:
        rates.append([group["lr"] for group in optimizer.param_groups])
        for group in optimizer.param_groups if len(rates) == 1 else ():
            group["lr"] = group["lr"] * by

    def after(*_: object) -> None:
        for group, rate in zip(optimizer.param_groups, rates.pop(), strict=True):
            group["lr"] = rate

    if by == 1:
        return []
    return [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
