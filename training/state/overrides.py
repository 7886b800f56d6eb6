"""Lets hyperparameters that were edited in the script override those in the saved state.

A saved value alone cannot show an edit, as a schedule moves it. So the state also holds the values
that the script's setup gave.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from regrow.core.common.errors import BadInput
from regrow.training.torch_compat import INNER_SCHEDULERS, LAST_LR, MILESTONES, inner_schedulers

_SCALARS = (bool, int, float, str, type(None))
_MAX_ITEMS = 1024
# Where a scheduler is, and what it has copied from its optimizer.
_DERIVED = {"last_epoch", "base_lrs", "T_cur", "T_i", "initial_lr", "mode_worse", "best"}
# Turned on, these need optimizer state that the earlier steps have not made.
_NEED_STATE = ("amsgrad", "centered")
_RATE = re.compile(r"(^|[._])(lr|learning_rate|rate)($|_)", re.IGNORECASE)


def setup_values(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the plain values of each object, as they are before any state is loaded into it."""
    return {
        name: [_plain(group) for group in one.param_groups]
        if isinstance(one, Optimizer)
        else _plain(one.state_dict())
        for name, one in objects.items()
        if not isinstance(one, torch.nn.Module)
    }


def carried_over(name: str, was: Any, now: Any, saved: Any) -> Any:
    """Returns the value to go on with. A rate keeps its decay, and any other value is `now`."""
    if _RATE.search(name) and all(type(one) is float for one in (was, now, saved)) and was:
        return now if saved == was else saved * (now / was)
    return now


def apply(
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    objects: Mapping[str, Any],
    saved: dict[str, Any],
) -> list[str]:
    """Applies to `saved` what differs between the setups `before` and `now`, and says what.

    `objects` must be as setup left them. Their schedulers may be stepped.
    """
    notices: list[str] = []
    names = [name for name in now if name in before and name in saved]
    for name in names:
        if isinstance(optimizer := objects[name], Optimizer):
            schedulers = [n for n in names if _schedules(objects[n], optimizer)]
            notices += _Overrides(before, now, objects, saved).to_optimizer(name, schedulers)
        elif not isinstance(objects[name], LRScheduler):
            notices += _apply_to_other(name, before[name], now[name], objects[name], saved)
    return notices


def unapplied(optimizer: Optimizer, groups: list[dict[str, Any]]) -> list[str]:
    """Names the edits that cannot be applied, as an older checkpoint lacks the setup's values."""
    now, saved = _plain(optimizer.param_groups[0]), _plain(groups[0])
    keys = now.keys() & saved.keys() - ({"lr"} if "initial_lr" in now else set())
    return [
        f"the checkpoint does not record the script's settings, so its `{key}` of {saved[key]} is "
        f"kept over the script's {now[key]}. To change that, set it in the loop"
        for key in sorted(keys)
        if saved[key] != now[key]
    ]


class _Overrides(NamedTuple):
    """The arguments of `apply`, each by the name of its object."""

    before: Mapping[str, Any]
    now: Mapping[str, Any]
    objects: Mapping[str, Any]
    saved: dict[str, Any]

    def to_optimizer(self, name: str, schedulers: list[str]) -> list[str]:
        """Applies the new settings of an optimizer and its schedulers, and says what changed."""
        before, now, objects, saved = self
        notices: dict[str, None] = {}
        groups, rates = saved[name]["param_groups"], _rates(saved[name]["param_groups"])
        reschedules = False
        for was, new, group in zip(before[name], now[name], groups, strict=False):
            changed = [key for key in _changed(was, new) if _value(group.get(key)) != new[key]]
            for key in changed:
                if key in _NEED_STATE and new[key]:
                    raise BadInput(
                        f"`{key}` of `{name}` is now on, and the saved state was made without it. "
                        "Change the script back, or start over with --fresh."
                    )
                is_scheduled = _value(group.get(key)) != was[key]
                reschedules |= is_scheduled or key == "lr" or key.endswith(("_lr", "_momentum"))
                _set(group, key, carried_over(key, was[key], new[key], _value(group.get(key))))
                if key != "lr" or "initial_lr" not in changed:
                    shown = key.replace("initial_lr", "lr")
                    notices[f"`{shown}` of `{name}` was {was[key]} and is now {new[key]}"] = None
        for other in schedulers:
            for key, was, new in _differences(before[other], now[other]):
                notices[f"`{key}` of `{other}` was {was} and is now {new}"] = None
                reschedules = True
            if not reschedules and _has_new_function(objects[other], saved[other]):
                notices[f"the function of `{other}` now gives another rate"] = None
                reschedules = True
        if reschedules:
            self._reschedule(name, schedulers)
        if _rates(groups) != rates:
            notices[f"`{name}` goes on at a rate of {_rates(groups)}, and not {rates}"] = None
        return list(notices)

    def _reschedule(self, name: str, schedulers: list[str]) -> None:
        """Runs the new schedule up to the saved step, as most make each rate from the last."""
        before, now, objects, saved = self
        optimizer, groups = objects[name], saved[name]["param_groups"]
        inner = {id(one) for n in schedulers for one in inner_schedulers(objects[n])}
        plateau = any(isinstance(objects[n], ReduceLROnPlateau) for n in schedulers)
        replayed = [] if plateau else schedulers  # a plateau's cuts came from metrics that are gone
        added = optimizer.param_groups[len(now[name]) :]
        del optimizer.param_groups[len(now[name]) :]
        try:
            _replay({n: objects[n] for n in replayed if id(objects[n]) not in inner}, saved)
        finally:
            optimizer.param_groups += added
        for new, moved, group in zip(now[name], optimizer.param_groups, groups, strict=False):
            for key in {"lr", *_changed(new, _plain(moved))} if replayed else ():
                _set(group, key, _value(moved[key]))
        for other in schedulers:
            state, own = saved[other], objects[other].state_dict()
            for key in own if other in replayed else _changed(before[other], now[other]):
                is_by_group = type(own[key]) is list and key.endswith(("_lrs", "_lr", "_momentums"))
                rest = state.get(key, [])[len(own[key]) :] if is_by_group else None
                state[key] = own[key] + rest if rest else own[key]
            if LAST_LR in state:
                state[LAST_LR] = [_value(group["lr"]) for group in groups]


def _replay(schedulers: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Several are interleaved in proportion, as the loop stepped each at its own pace."""
    turns = []
    for order, (name, one) in enumerate(schedulers.items()):
        count = _position(saved[name]) - _position(one.state_dict())
        turns += [((turn + 1) / count, order, name) for turn in range(count)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for *_, name in sorted(turns):
            try:
                schedulers[name].step()
            except (ValueError, TypeError, ZeroDivisionError) as error:
                raise BadInput(
                    f"`{name}` has new settings, with which it does not reach the saved step "
                    f"{_position(saved[name])}: {error} Change them, or start over with --fresh."
                ) from None


def _apply_to_other(
    name: str, was: dict[str, Any], now: dict[str, Any], one: Any, saved: dict[str, Any]
) -> list[str]:
    is_scaler, state = isinstance(one, torch.amp.GradScaler), saved[name]
    if is_scaler and bool(was) != bool(now):
        saved[name] = one.state_dict()
        return [f"`{name}` is now {'enabled' if now else 'disabled'}"]
    if not isinstance(state, dict):
        return []
    # A value that has moved since setup is progress, such as a count, and no setting.
    keys = [k for k in _changed(was, now) if is_scaler or _value(state.get(k)) == was[k]]
    state.update({key: one.state_dict()[key] for key in keys})
    return [f"`{key}` of `{name}` was {was[key]} and is now {now[key]}" for key in keys]


def _has_new_function(scheduler: Any, saved: Mapping[str, Any]) -> bool:
    """A function is not saved, and often holds the number of steps."""
    if not isinstance(scheduler, LambdaLR):
        inner = zip(inner_schedulers(scheduler), saved.get(INNER_SCHEDULERS, ()), strict=False)
        return any(_has_new_function(one, state) for one, state in inner if state["last_epoch"] > 0)
    if any(saved["lr_lambdas"]):  # objects, whose attributes are compared
        return False
    rows = zip(scheduler.lr_lambdas, saved["base_lrs"], saved[LAST_LR], strict=False)
    return any(float(base * f(saved["last_epoch"])) != float(last) for f, base, last in rows)


def _differences(was: Any, now: Any, key: str = "") -> list[tuple[str, Any, Any]]:
    """Compares a scheduler's settings, also those of the schedulers inside it."""
    if isinstance(was, dict) and isinstance(now, dict) and all(isinstance(k, str) for k in now):
        keys = [k for k in _changed(was, now) if k not in _DERIVED]
        keys = [k for k in keys if k in (INNER_SCHEDULERS, MILESTONES) or not k.startswith("_")]
        return [one for k in keys for one in _differences(was[k], now[k], k.lstrip("_"))]
    if key in ("schedulers", "lr_lambdas") and isinstance(now, list) and len(was) == len(now):
        return [one for pair in zip(was, now, strict=True) for one in _differences(*pair)]
    return [] if was == now else [(key, was, now)]


def _schedules(one: Any, optimizer: Optimizer) -> bool:
    return isinstance(one, LRScheduler) and one.optimizer is optimizer


def _position(state: Mapping[str, Any]) -> int:
    if "last_epoch" in state:
        return int(state["last_epoch"])
    return _position(state[INNER_SCHEDULERS][0]) if state.get(INNER_SCHEDULERS) else 0


def _changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in now if key in was and repr(was[key]) != repr(now[key])]


def _rates(groups: list[dict[str, Any]]) -> str:
    rates = [_value(group.get("lr")) for group in groups]
    return " and ".join(
        dict.fromkeys(f"{one:.6g}" for one in rates if isinstance(one, float | int))
    )


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    old = group.get(key)
    group[key] = torch.full_like(old, value) if isinstance(old, torch.Tensor) else value


def _plain(state: Any) -> dict[str, Any]:
    items = state.items() if isinstance(state, Mapping) else ()
    values = {key: _value(one) for key, one in items if key not in ("params", "param_names")}
    return {key: one for key, one in values.items() if one is not ... and type(key) in _SCALARS}


def _value(value: Any) -> Any:
    """Returns a setting as plain data, or `...` for what is no setting."""
    if type(value) in _SCALARS:
        return value
    if getattr(value, "shape", None) == () and not hasattr(value, "placements"):
        return value.item()
    if isinstance(value, Mapping) and len(value) <= _MAX_ITEMS:
        return _plain(value)
    if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
        items = type(value)(map(_value, value))
        return ... if any(one is ... for one in items) else items
    return ...
