"""Patches Lightning's `Trainer`, under either of its packages, so that `fit` is protected."""

import functools
import importlib
import inspect
import itertools
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from regrow.training.frameworks.common import fallback
from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.common.versions import KnownReleases
from regrow.training.frameworks.lightning import own_checkpoints, sizes
from regrow.training.frameworks.lightning.callbacks import is_a
from regrow.training.frameworks.lightning.fit import ProtectedFit
from regrow.training.protection.protector import Protector
from regrow.training.util.agent_link import notify

KNOWN_RELEASES = KnownReleases((2, 2), (2, 6))
_CALLER = "Trainer.fit"
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_FINDERS = ("LearningRateFinder", "BatchSizeFinder")
# These replace the schedulers or the parameters in the middle of training.
_REBUILDERS = ("StochasticWeightAveraging", "ModelPruning")

_tuned: weakref.WeakSet[Any] = weakref.WeakSet()
_unprotected_fits = itertools.count()


def patch(module: ModuleType) -> None:
    """Wrap the constructor and `fit` of the `Trainer` that `module` defines."""
    package, pid = module.__name__.removesuffix(".trainer.trainer"), os.getpid()
    plain_init, plain_fit = module.Trainer.__init__, module.Trainer.fit

    @functools.wraps(plain_init)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        plain_init(trainer, *args, **kwargs)
        if not _unknown_release(package) and (change := sizes.fit_devices(trainer)):
            notify(change)

    @functools.wraps(plain_fit)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(plain_fit).bind(trainer, *args, **kwargs)
        if os.getpid() != pid or _is_trial(trainer):
            return plain_fit(*call.args, **call.kwargs)
        return _fit(plain_fit, call, trainer, package)

    module.Trainer.__init__, module.Trainer.fit = init, fit


def _fit(fit: Callable[..., Any], call: inspect.BoundArguments, trainer: Any, package: str) -> Any:
    with Patches() as patches:
        if reason := why_unprotected(trainer, package):
            notify(fallback.explain(_CALLER, reason))
            if path := own_checkpoints.prepare(trainer, next(_unprotected_fits)):
                call.arguments["ckpt_path"] = str(path)
                notify(f"{_CALLER} resumes from {path}")
        elif protector := Protector.attach(_CALLER):
            ProtectedFit(trainer, protector, package, patches)
        return fit(*call.args, **call.kwargs)


def _is_trial(trainer: Any) -> bool:
    """Whether a fit only prepares the real one, as the Tuner's does."""
    if any(
        is_a(one, *_FINDERS) and getattr(one, "_early_exit", False) for one in trainer.callbacks
    ):
        _tuned.add(trainer)
        return True
    return bool(trainer.fast_dev_run) or trainer.limit_train_batches == 0


def why_unprotected(trainer: Any, package: str) -> str | None:
    """Return the reason, if a trainer's next fit cannot be protected."""
    strategy = trainer.strategy
    if reason := _unknown_release(package):
        return reason
    if is_a(strategy, "DeepSpeedStrategy", "XLAStrategy") or not is_a(strategy, *_STRATEGIES):
        return f"its strategy is {type(strategy).__name__}"
    if is_a(strategy.launcher, "_MultiProcessingLauncher"):
        return "its strategy starts processes of its own, which strategy='ddp' does not"
    if getattr(strategy, "_ddp_comm_state", None) is not None:
        return "its DDP communication hook has state"
    if trainer.world_size != (size := int(os.environ.get("WORLD_SIZE", "1"))):
        return f"each of the {size} workers trains alone, unless the Trainer has strategy='ddp'"
    if trainer in _tuned:
        return "the Tuner has run"
    if callback := next((c for c in trainer.callbacks if is_a(c, *_FINDERS, *_REBUILDERS)), None):
        return f"it has the callback {type(callback).__name__}"
    return None


def _unknown_release(package: str) -> str | None:
    version = importlib.import_module(package).__version__
    return fallback.unknown_release("Lightning", version, KNOWN_RELEASES)
