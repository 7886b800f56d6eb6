"""Protects the Hugging Face Trainer and its subclasses, by wrapping `Trainer.train`."""

import functools
import inspect
import os
import sys
from types import ModuleType
from typing import Any

from regrow.training.frameworks.common import fallback
from regrow.training.frameworks.common.versions import KnownReleases
from regrow.training.frameworks.huggingface import own_checkpoints
from regrow.training.frameworks.huggingface.loop import ProtectedLoop
from regrow.training.protection.protector import Protector
from regrow.training.util.agent_link import notify

KNOWN = KnownReleases((4, 57), (5, 27))
_CALLER = "Trainer.train"
# A subclass that replaces one of these has a loop of its own.
_LOOP = ("_inner_training_loop", "_run_epoch")


def patch(module: ModuleType) -> None:
    """Wrap `Trainer.train` in the module `transformers.trainer`."""
    plain = module.Trainer.train
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(trainer, *args, **kwargs)

        def train_from(checkpoint: str | bool | None) -> Any:
            call.arguments["resume_from_checkpoint"] = checkpoint
            return plain(*call.args, **call.kwargs)

        own = own_checkpoints.without_placeholder(call.arguments.get("resume_from_checkpoint"))
        if call.arguments.get("trial") is not None:
            _notify_once(
                "a hyperparameter search is not protected. After a fault it begins again, unless "
                "its backend has stored the trials"
            )
            return train_from(own)
        if reason := _why_unprotected(module, trainer):
            _notify_once(fallback.explain(_CALLER, reason))
            return own_checkpoints.train_from_newest(trainer, train_from, own)
        if (protector := Protector.attach(_CALLER)) is None:
            return train_from(own)
        return ProtectedLoop(module, trainer, protector).run(train_from, own)

    module.Trainer.train = train


_notify_once = functools.cache(notify)


def _why_unprotected(module: ModuleType, trainer: Any) -> str | None:
    version = sys.modules["transformers"].__version__
    if reason := fallback.unknown_release("transformers", version, KNOWN):
        return reason
    args, state = trainer.args, trainer.accelerator.state
    fsdp, parallelism = getattr(state, "fsdp_plugin", None), args.parallelism_config
    optimizer = str(getattr(args.optim, "value", args.optim))
    loops = [getattr(type(trainer), name) for name in _LOOP if hasattr(type(trainer), name)]
    reasons = {
        "it uses DeepSpeed": trainer.is_deepspeed_enabled,
        "it uses FSDP1 (FSDP2 is protected)": fsdp and getattr(fsdp, "fsdp_version", 1) == 1,
        "it uses XLA": args.device.type == "xla",
        "it uses SageMaker's model parallelism": module.is_sagemaker_mp_enabled(),
        "it uses tensor, context or sequence parallelism": any(
            (getattr(owner, size, None) or 1) > 1
            for owner in (parallelism, trainer.model)
            for size in ("tp_size", "cp_size", "sp_size")
        ),
        "its model was sharded as it was loaded": getattr(
            trainer, "is_distributed_loading_by_transformers", False
        ),
        "its model is spread over several devices of one process": trainer.is_model_parallel,
        "its model is quantized": getattr(trainer.model, "is_quantized", False),
        "auto_find_batch_size may change its batch": args.auto_find_batch_size,
        "dataloader_in_order=False leaves the order of its batches to chance": not getattr(
            args, "dataloader_in_order", True
        ),
        f"the optimizer {optimizer} changes weights in the backward pass": optimizer.endswith(
            ("layerwise", "lomo")
        ),
        f"{type(trainer).__name__} replaces the Trainer's loop": any(
            loop.__module__ != module.__name__ for loop in loops
        ),
        "its ranks have no process group, so each trains alone (on CPUs, set use_cpu=True)": (
            args.world_size != int(os.environ.get("WORLD_SIZE", args.world_size))
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
