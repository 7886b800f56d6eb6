"""Loads libraries before workers are forked, and corrects what a fork must not inherit."""

import contextlib
import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Iterable
from types import ModuleType

# Slow to import, and known to start no computation and no CUDA context as they load.
_HEAVY = {
    *("torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "timm", "einops"),
    *("transformers", "accelerate", "peft", "trl", "datasets", "tokenizers", "safetensors"),
    *("huggingface_hub", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("numpy", "scipy", "sklearn", "pandas", "PIL"),
}
_TENSORBOARD = "torch.utils.tensorboard.SummaryWriter"
# What a module imports only once it is used.
_IMPORTED_LATER = {
    "accelerate": ("torchdata.stateful_dataloader",),
    "lightning.pytorch": (_TENSORBOARD,),
    "pytorch_lightning": (_TENSORBOARD,),
    "transformers.trainer": (_TENSORBOARD,),
    # The model is known only at run time. Most of what its file imports is common to all.
    "transformers.models.auto": ("transformers.LlamaForCausalLM", "transformers.TokenizersBackend"),
}


def is_heavy(name: str) -> bool:
    """Whether a dotted name is in a library that is worth loading before a fork, and safe to."""
    return name.partition(".")[0] in _HEAVY


def load(names: Iterable[str]) -> None:
    """Import what these dotted names need, also from packages that load their members lazily."""
    for name in names:
        # The worker imports it again, and shows the error if the script does need it.
        with contextlib.suppress(Exception):
            _resolve(name)


def imported_later() -> list[str]:
    """Return the names that the libraries which are loaded will import when they are used."""
    names = [name for key, names in _IMPORTED_LATER.items() if key in sys.modules for name in names]
    # TensorBoard's writer would import it, and it starts threads.
    has_tensorflow = importlib.util.find_spec("tensorflow") is not None
    return [name for name in names if not (name == _TENSORBOARD and has_tensorflow)]


def _resolve(name: str) -> None:
    path, *parts = name.split(".")
    found: object = importlib.import_module(path)
    for part in parts:
        if not (isinstance(found, ModuleType) and "__path__" in vars(found)):
            return
        path = f"{path}.{part}"
        try:
            found = vars(found)[part] if part in vars(found) else importlib.import_module(path)
        except ModuleNotFoundError:
            found = getattr(found, part)


def after_fork() -> None:
    """Give a new worker what it would have if it had imported the libraries itself."""
    # It names cache files at random, and two ranks must not read each other's.
    if module := sys.modules.get("datasets.fingerprint"):
        for generator in vars(module).values():
            if isinstance(generator, random.Random):
                generator.seed()
    # These read their rank as they are imported.
    for name, variable in (
        ("lightning_utilities.core.rank_zero", "RANK"),
        ("torchmetrics.utilities.prints", "LOCAL_RANK"),
    ):
        if (module := sys.modules.get(name)) and variable in os.environ:
            module.rank_zero_only.rank = int(os.environ[variable])
