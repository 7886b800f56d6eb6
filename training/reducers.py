"""Who reduces the model's gradients: Regrow or a wrapper."""

import gc

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from regrow.core.errors import BadInput
from regrow.training.exact import ExactReducer
from regrow.training.external import ExternalReducer
from regrow.training.group import Place
from regrow.training.parts import wrappers

Reducer = ExactReducer | ExternalReducer


def choose_reducer(reduce: str, model: nn.Module, place: Place, micro_batch: int) -> Reducer:
    if reduce not in ("auto", "exact", "external"):
        raise BadInput(f"run.steps: reduce is {reduce!r}. It must be auto, exact or external.")
    if _is_sharded(model):
        raise BadInput(
            "run.steps: the model is sharded (FSDP or DTensor), which this release cannot "
            "recover. Pass a plain model, or one wrapped in DDP."
        )
    is_ddp = any(isinstance(layer, DistributedDataParallel) for layer in wrappers(model))
    if reduce == "external" or (reduce == "auto" and is_ddp):
        return ExternalReducer(model, place, micro_batch)
    if doubt := _other_reducer(model):
        raise BadInput(
            f"run.steps: reduce is {reduce!r}, but {doubt}. Pass a plain model for exact "
            "reduction, or the whole wrapper with reduce='external'."
        )
    return ExactReducer(model, place)


def _is_sharded(model: nn.Module) -> bool:
    kinds = {type(one).__name__ for one in (*model.modules(), *model.parameters())}
    return not kinds.isdisjoint({"DTensor", "FullyShardedDataParallel"})


def _other_reducer(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        if hasattr(type(module), "no_sync") or isinstance(module, nn.SyncBatchNorm):
            where = f"`{name}`" if name else "the model"
            return f"{where} is a {type(module).__name__}, which has collectives of its own"
    # A module does not know its wrapper, so the only way to find one is to look everywhere.
    own = set(model.parameters())
    for one in gc.get_objects():
        if issubclass(type(one), DistributedDataParallel) and own & set(one.parameters()):
            return "the model is inside a DDP wrapper, which reduces its gradients too"
    return None
