"""Supports `optimizer.step(closure)`, where the passes run inside the optimizer's `step`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from regrow.core.common.errors import BadInput
from regrow.training.distributed import transfer
from regrow.training.runtime.session import Session

Call = tuple[tuple[Any, ...], dict[str, Any]]


def follow(call: Call, session: Session, then: Callable[[Optimizer], None]) -> Call | None:
    """Return the same call of `step`, with `then` after each run of its closure, if it has one."""
    (optimizer, *rest), keywords = call
    closure = keywords.get("closure", rest[0] if rest else None)
    if not callable(closure):
        return None

    def evaluate() -> Any:
        loss = closure()
        if isinstance(optimizer, LBFGS):
            _require_same(loss, session)
        then(optimizer)
        return loss

    if "closure" in keywords:
        return call[0], keywords | {"closure": evaluate}
    return (optimizer, evaluate, *rest[1:]), keywords


def _require_same(loss: Any, session: Session) -> None:
    """Refuse a loss that differs by rank: LBFGS chooses its step size and passes from it."""
    with session.collective():
        losses = transfer.from_all(repr(float(loss.detach() if torch.is_tensor(loss) else loss)))
        session.confirm()
    if len(set(losses)) > 1:
        raise BadInput(
            f"The closure returned {losses[0]} on rank 0 and another loss elsewhere, so LBFGS "
            "would take other steps there. Return step.loss, which is the whole batch's."
        )
