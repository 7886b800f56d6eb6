"""Notices a hook that the script adds or removes inside its loop, which no recovery repeats."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.discovery import frames


class Hooks:
    """The script's own hooks on modules and parameters. A library's hooks may come and go."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        modules = {path: one for path, one in objects.items() if isinstance(one, nn.Module)}
        self._paths = [path for path in modules for _ in torch_compat.MODULE_HOOKS]
        self._tables = [
            getattr(one, kind) for one in modules.values() for kind in torch_compat.MODULE_HOOKS
        ]
        self._parameters = {p: one for p, one in objects.items() if isinstance(one, nn.Parameter)}
        self._first = self._own()

    def require_unchanged(self) -> None:
        if changed := self._own() ^ self._first:
            raise changed_in_the_loop(min(changed)[0])

    def _own(self) -> set[tuple[str, int]]:
        tables = [(path, one) for path, one in zip(self._paths, self._tables, strict=True) if one]
        tables += [
            (p, t) for p, one in self._parameters.items() if (t := torch_compat.tensor_hooks(one))
        ]
        return {(path, key) for path, one in tables for key, hook in one.items() if _is_own(hook)}


def changed_in_the_loop(name: str) -> BadInput:
    """Make the error for a hook that the loop adds or removes."""
    return BadInput(
        f"run.steps: the loop adds or removes a hook of `{name}` for the steps that follow, which "
        "could not be restored after a fault. Register it before the loop, and let it look at a "
        "flag that the loop sets."
    )


def _is_own(hook: Any) -> bool:
    hook = getattr(hook, "func", None) or getattr(hook, "hook", hook)
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    return code is not None and not frames.is_library(code.co_filename)
