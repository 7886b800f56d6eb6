"""`run.evaluate`: the same figures on any number of ranks, with no effect on the training."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch

from regrow.core.common.errors import BadInput
from regrow.training.api.loop import Loop
from regrow.training.data.base import LoadPlan
from regrow.training.data.indexed import IndexedData
from regrow.training.distributed import transfer
from regrow.training.reduction.step_totals import StepAccumulator
from regrow.training.util.seeds import RngState, seed_all

_WEIGHT = "weight"


def evaluate(loop: Loop, data: IndexedData, score: Callable[[Any], Any]) -> dict[str, float]:
    """Score this rank's share of `data`, and return the weighted means over all ranks."""
    session, rows = loop.session, []
    data.start(LoadPlan(1, loop.reducer.own_indices, session.leave_if_interrupted))
    with closing(data), _without_side_effects(loop) as buffers, session.collective():
        for index in loop.reducer.own_indices(data.count(1)):
            session.leave_if_interrupted()
            batch, samples, _ = data.draw(1, index or 0)
            seed_all(data.seed_for(0, index or 0), data.device)
            row = {_WEIGHT: float(samples)} | _numbers(score(batch))
            buffers.restore()
            rows += [] if index is None else [row]
        # In the order of the batches, so that the sums round alike at every world size.
        return _means([row for of_rank in transfer.from_all(rows) for row in of_rank])


@contextmanager
def _without_side_effects(loop: Loop) -> Iterator[StepAccumulator]:
    model = loop.app_state.module
    modes = [(module, module.training) for module in model.modules()]
    rng_state = RngState(loop.data.device)
    model.eval()
    try:
        with torch.no_grad():
            yield StepAccumulator(model)
    finally:
        model.train(modes[0][1])  # a module may do more in `train` than set its flag
        for module, training in modes:
            module.training = training
        rng_state.restore()
        loop.state.mesh.reshard()


def _numbers(scores: Any) -> dict[str, float]:
    rule = 'It must return a dict of single numbers, such as {"val_loss": loss}.'
    if not isinstance(scores, Mapping):
        raise BadInput(f"run.evaluate: the function returned a {type(scores).__name__}. {rule}")
    try:
        numbers = {str(name): float(value) for name, value in scores.items()}
    except (TypeError, ValueError, RuntimeError):
        raise BadInput(f"run.evaluate: the function returned {scores!r:.80}. {rule}") from None
    if not 0 <= (weight := numbers.get(_WEIGHT, 0)) < math.inf:
        raise BadInput(f"run.evaluate: weight is {weight}. It must be a count, 0 or more.")
    return numbers


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    means = {}
    for name in {name: None for row in rows for name in row if name != _WEIGHT}:
        # The mean over no tokens is NaN, and a weight of zero would not get rid of that.
        counted = [row for row in rows if name in row and row[_WEIGHT]]
        total = sum(row[_WEIGHT] for row in counted)
        means[name] = sum(row[name] * row[_WEIGHT] for row in counted) / (total or math.nan)
    return means
