"""Saves what Lightning has gathered in an epoch: `self.log`'s sums, and torchmetrics' states."""

import dataclasses
import importlib
import math
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import nn

from regrow.training.frameworks.common.position_values import Position, ValueEncoder, read_value
from regrow.training.state.encoding import decode, encode

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def shares_of(positions: Sequence[Position], rank: int, world_size: int) -> list[Position]:
    """The saved ranks whose sums a rank carries on. In a resize, none is lost or counted twice."""
    return list(positions[rank::world_size])


class LoggedValues:
    """The latest value of everything that was logged, and the sums of the epoch under way."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        self._descriptions: dict[str, Any] = {}

    def latest(self) -> dict[str, float]:
        """Return the finite numbers that callbacks see."""
        # The public property would compute the epoch's values, with collectives.
        values = self._connector._callback_metrics.items()
        numbers = {name: float(one) for name, one in values if _is_number(one)}
        return {name: one for name, one in numbers.items() if math.isfinite(one)}

    def save(self) -> Position:
        """Return this rank's entries."""
        connector, sums = self._connector, {}
        for key, result in self._results.items():
            if result.meta.sync.group is None and not result.has_reset:
                if key not in self._descriptions:
                    self._descriptions[key] = _describe(result)
                state = result.metric_state if result.is_tensor else {}
                sums[key] = encode(state | {"_forward_cache": result._forward_cache}, key, None)
        return {
            **{f"logged.{name}": encode(getattr(connector, name), name, None) for name in _LATEST},
            "logged.stage": [connector._first_loop_iter, connector._current_fx],
            "logged.descriptions": {key: self._descriptions[key] for key in sums},
            "logged.sums": sums,
        }

    def load(self, position: Mapping[str, Any], shares: Sequence[Position]) -> None:
        """Set the latest values from `position`, and the sums from this rank's `shares`."""
        connector = self._connector
        for name in _LATEST:
            setattr(connector, name, decode(position[f"logged.{name}"], {}))
        connector._first_loop_iter, connector._current_fx = position["logged.stage"]
        for key, description in position["logged.descriptions"].items():
            if (result := self._rebuild(description)) is None:
                continue
            self._results[key] = result
            saved = [one["logged.sums"][key] for one in shares if key in one["logged.sums"]]
            states, meta = [decode(one, {}) for one in saved], result.meta
            is_summed = meta.is_mean_reduction or meta.is_sum_reduction
            for name in result.metric_state if states else ():
                values = torch.stack([one[name] for one in states])
                fold = torch.sum if is_summed else torch.amax
                setattr(result, name, (torch.amin if meta.is_min_reduction else fold)(values, 0))
            result._forward_cache = decode(position["logged.sums"][key], {})["_forward_cache"]

    def _rebuild(self, description: Mapping[str, Any]) -> Any:
        trainer = self._trainer
        library = importlib.import_module(type(self._results).__module__)
        meta = library._Metadata(**description["meta"])
        # Lightning refuses a later `self.log` unless all of this is as that call would make it.
        meta.sync = library._Sync(fn=trainer.strategy.reduce, **description["sync"])
        result = library._ResultMetric(meta, description["is_tensor"])
        result._update_count = 1
        if not result.is_tensor:
            result.value = dict(trainer.lightning_module.named_modules()).get(meta.metric_attribute)
            return None if result.value is None else result
        return result.to(trainer.strategy.root_device)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)


def _describe(result: Any) -> dict[str, Any]:
    meta = {one.name: getattr(result.meta, one.name) for one in dataclasses.fields(result.meta)}
    sync = meta.pop("_sync")
    return {
        "meta": meta | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
    }


class MetricStates:
    """The states of the torchmetrics objects in the model and the callbacks."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        kind = importlib.import_module("torchmetrics").Metric
        self._metrics: dict[str, Any] = {
            f"metric.{root}.{name}": one
            for root, module in roots.items()
            for name, one in module.named_modules()
            if isinstance(one, kind)
        }
        self._encoders: dict[str, ValueEncoder] = {}
        self._saved: dict[str, tuple[int, list[Any], Position]] = {}

    def save(self) -> Position:
        """Return this rank's entries."""
        position: Position = {}
        for path, metric in self._metrics.items():
            if not (count := metric.update_count):
                self._saved.pop(path, None)
                continue
            state = metric.metric_state
            was_count, were, entries = self._saved.get(path, (0, [], {}))
            if was_count != count or not all(map(is_, were, state.values())):
                entries = {path: count}
                for name, value in state.items():
                    key = f"{path}.{name}"
                    entries |= self._encoders.setdefault(key, ValueEncoder(key)).entries(value)
                self._saved[path] = count, list(state.values()), entries
            position |= entries
        return position

    def load(self, shares: Sequence[Position]) -> None:
        """Give each metric the states of this rank's `shares`."""
        for path, metric in self._metrics.items():
            saved = [one for one in shares if path in one]
            if saved or metric.update_count:
                metric.reset()
            metric._update_count = sum(one[path] for one in saved)
            for name in metric.metric_state if saved else ():
                values = [read_value(one, f"{path}.{name}") for one in saved]
                setattr(metric, name, _merged(values, metric._reductions[name]))


def _merged(values: list[Any], reduction: Any) -> Any:
    """Combine ranks' states as torchmetrics does. One with no reduction stays a rank's own."""
    if isinstance(values[0], list):
        return [item for one in values for item in one]
    if len(values) == 1 or reduction is None:
        return values[0]
    return reduction(values if reduction.__name__ == "dim_zero_cat" else torch.stack(values))
