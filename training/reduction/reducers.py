"""Chooses what reduces the model's gradients: Regrow, or a wrapper such as DDP."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from regrow.core.common.errors import BadInput
from regrow.training.app_state.objects import AppState, wrappers
from regrow.training.distributed.mesh import Mesh
from regrow.training.distributed.process_group import RankInfo
from regrow.training.reduction import unwrapped
from regrow.training.reduction.exact import ExactReducer
from regrow.training.reduction.external import ExternalReducer
from regrow.training.reduction.trained_parameters import TrainedParameters
from regrow.training.state import shards

Reducer = ExactReducer | ExternalReducer


def choose_reducer(
    reduce: str,
    model: nn.Module,
    app_state: AppState,
    rank_info: RankInfo,
    mesh: Mesh,
    micro_batch: int,
) -> Reducer:
    """Return the reducer that `run.steps(reduce=...)` asks for, or refuse one that cannot work."""
    if reduce not in ("auto", "exact", "external"):
        raise BadInput(f"run.steps: reduce is {reduce!r}. It must be auto, exact or external.")
    if mesh.layout.sharded and reduce == "exact":
        raise BadInput(
            "run.steps: reduce is 'exact', but the model is sharded, and FSDP reduces its "
            "gradients. Leave `reduce` out."
        )
    trained = TrainedParameters(app_state)
    is_ddp = any(isinstance(layer, DistributedDataParallel) for layer in wrappers(model))
    if reduce == "external" or (reduce == "auto" and (is_ddp or mesh.layout.sharded)):
        return ExternalReducer(model, trained, rank_info, mesh, micro_batch)
    if conflict := _other_reducer(model, trained):
        raise BadInput(
            f"run.steps: reduce is {reduce!r}, but {conflict}. Pass a plain model for exact "
            "reduction, or the whole wrapper with reduce='external'."
        )
    return ExactReducer(trained, rank_info, mesh)


def _other_reducer(model: nn.Module, trained: TrainedParameters) -> str | None:
    for name, module in model.named_modules():
        if hasattr(type(module), "no_sync") or isinstance(module, nn.SyncBatchNorm):
            where = f"`{name}`" if name else "the model"
            return f"{where} is a {type(module).__name__}, which has collectives of its own"
    if any(map(shards.is_sharded, trained.parameters())):
        return "an optimizer has sharded parameters, whose gradients FSDP reduces"
    for wrapper in unwrapped.wrappers_of(trained.parameters()):
        is_model = set(model.parameters()) & set(wrapper.parameters())
        what = "the model" if is_model else f"a trained {type(wrapper.module).__name__}"
        return f"{what} is inside a DDP wrapper, which reduces its gradients too"
    return None
