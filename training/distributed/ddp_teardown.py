"""Keeps a DDP script from deadlocking as it ends.

A gloo thread takes the GIL to free a finished collective. If DDP's reducer has the last reference
to the group, its destructor joins that thread while it holds the GIL. Under torchrun the default
group usually lives on by accident, as a default argument in modules that the first optimizer
imports. A worker has imported those before there is a group.
"""

import atexit
import contextlib
import time
import weakref
from pathlib import Path

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

_POLL_SECONDS = 0.002
_MAX_POLLS = 500

_groups: list[tuple[weakref.ref[nn.Module], object]] = []


def keep_groups() -> RemovableHandle:
    """Keep a reference to the process group of every DDP wrapper that is made from now on."""
    atexit.register(_let_gloo_finish)
    return register_module_module_registration_hook(_keep)


def _keep(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel):
        return
    if any(model() is None for model, _ in _groups):  # a sweep would else keep each trial's group
        _let_gloo_finish()
        _groups[:] = [(model, group) for model, group in _groups if model() is not None]
    _groups.append((weakref.ref(parent), getattr(parent, "process_group", None)))


def _let_gloo_finish() -> None:
    """Wait until gloo's threads are idle. One that takes the GIL at exit aborts the process."""
    idle_polls = 0
    for _ in range(_MAX_POLLS if _groups else 0):
        time.sleep(_POLL_SECONDS)
        idle_polls = 0 if any(map(_is_busy, Path("/proc/self/task").iterdir())) else idle_polls + 1
        if idle_polls == 2:  # once, it may have been waiting for this very thread's GIL
            return


def _is_busy(thread: Path) -> bool:
    with contextlib.suppress(OSError):
        name, _, rest = (thread / "stat").read_bytes().rpartition(b") ")
        return b"gloo_runloop" in name and rest.startswith(b"R")
    return False
