"""The private names of torch that training relies on. A torch that lacks one is refused at once.

Most of them are first used in a recovery, which may come days after the start.
"""

import functools
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from regrow.core.errors import BadInput

TESTED = ("2.11", "2.13")

_PRIVATE = {
    "training": (
        "torch:_foreach_copy_",
        "torch:_lazy_clone",
        "torch:_C._is_cow_tensor",
        "torch:_C._current_graph_task_id",
        "torch:Tensor._backward_hooks",
        "torch:Tensor._version",
        "torch.autograd:Variable._execution_engine.queue_callback",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:Reducer._get_zeros_like_grad_buckets",
        "torch.distributed.c10d_logger:_c10d_logger",
        "torch.distributed.checkpoint.filesystem:_StorageInfo",
        "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
        "torch.distributed.distributed_c10d:_rank_not_in_group",
        "torch.distributed.distributed_c10d:_world.pg_names",
        "torch.nn.modules.batchnorm:_NormBase",
        "torch.nn.parallel:DistributedDataParallel._get_ddp_logging_data",
        "torch.serialization:_get_layout",
        "torch.utils._pytree:tree_leaves",
        "torch.utils._pytree:tree_map_only",
    ),
    "dtensor": (
        "torch.distributed.tensor:DTensor._local_tensor",
        "torch.distributed.tensor:DTensor._spec",
        "torch.distributed.tensor:DTensor.__create_chunk_list__",
        "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator"
        "._propagate_tensor_meta_cached.cache_clear",
        "torch.distributed.tensor._collective_utils:MeshTopoInfo.build_from_mesh.cache_clear",
        "torch.distributed.tensor._redistribute:_gen_transform_infos.cache_clear",
        "torch.distributed.tensor.debug:_clear_sharding_prop_cache",
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    ),
}
_OF_A_MODULE = (
    *("_buffers", "_modules", "_parameters", "_non_persistent_buffers_set"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
)


@functools.cache
def require_for_training() -> None:
    _resolve("training")
    for name in _OF_A_MODULE:
        with required(f"torch.nn.Module.{name}"):
            getattr(torch.nn.Module(), name)


@functools.cache
def require_for_sharding() -> None:
    """Apart, as these are slow to import."""
    _resolve("dtensor")


def _resolve(group: str) -> None:
    for name in _PRIVATE[group]:
        with required(name.replace(":", ".")):
            pkgutil.resolve_name(name)


@contextmanager
def required(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError):
        raise BadInput(
            f"torch {torch.__version__} lacks {what}, which Regrow relies on. Regrow works with "
            f"torch {' and '.join(TESTED)}: pip install 'torch=={TESTED[-1]}.*'"
        ) from None
