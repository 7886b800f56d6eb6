"""The one module that uses torch's private names. A torch that lacks one is refused at the start.

Most of them are first used in a recovery, which may come days later. Each is looked up when it is
called, so that this module can be imported, and can say what is missing, under any torch.
"""

import copy
import functools
import logging
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from regrow.core.common.errors import BadInput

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
        "torch.utils.data:DataLoader._get_iterator",
        "torch.utils.data:DataLoader._index_sampler",
        "torch.utils.data:_DatasetKind.create_fetcher",
        "torch.utils.data._utils.pin_memory:pin_memory",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._reset",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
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
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_ATTRIBUTES = ("_buffers", "_modules", "_parameters", "_non_persistent_buffers_set")
# What the constructors of the iterators in `torch.utils.data.dataloader` assign.
_LOADER_ATTRIBUTES = (
    ("_BaseDataLoaderIter", "_base_seed"),
    ("_SingleProcessDataLoaderIter", "_dataset_fetcher"),
    ("_MultiProcessingDataLoaderIter", "_index_queues"),
)


@functools.cache
def require_for_training() -> None:
    """Refuse a torch that lacks a private name which any job needs."""
    _resolve("training")
    for name in _MODULE_ATTRIBUTES + MODULE_HOOKS:
        with _required(f"torch.nn.Module.{name}"):
            getattr(torch.nn.Module(), name)
    with _required(f"torch.utils.data.DataLoader.{KEPT_ITERATOR}"):
        getattr(DataLoader(Dataset[None]()), KEPT_ITERATOR)
    for kind, name in _LOADER_ATTRIBUTES:
        with _required(f"torch.utils.data.dataloader.{kind}.{name}"):
            if name not in getattr(torch.utils.data.dataloader, kind).__init__.__code__.co_names:
                raise AttributeError(name)


@functools.cache
def require_for_sharding() -> None:
    """Refuse a torch that lacks a private name of DTensor or FSDP, which are slow to import."""
    _resolve("dtensor")


def _resolve(group: str) -> None:
    for name in _PRIVATE[group]:
        with _required(name.replace(":", ".")):
            pkgutil.resolve_name(name)


@contextmanager
def _required(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError):
        raise BadInput(
            f"torch {torch.__version__} lacks {what}, which Regrow relies on. Regrow works with "
            f"torch {' and '.join(TESTED)}: pip install 'torch=={TESTED[-1]}.*'"
        ) from None


# Tensors and autograd.

# How often a tensor has been written in place. Read for every tensor in every step.
version_of: Callable[[Tensor], int] = attrgetter("_version")
tensor_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in as few kernels as possible."""
    torch._foreach_copy_(list(targets), list(sources))


def begin_copy_on_write(tensor: Tensor) -> None:
    """Mark a tensor as copy-on-write, which it stays until anything writes to it."""
    torch._lazy_clone(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    """Whether nothing has written to a tensor since `begin_copy_on_write`."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def is_in_backward() -> bool:
    """Whether autograd is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() >= 0


def call_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have autograd call `callback` when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def tree_leaves(value: Any) -> list[Any]:
    """Return the leaves of nested containers."""
    return torch.utils._pytree.tree_leaves(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return nested containers with `function` applied to each tensor in them."""
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


# Modules, optimizers and schedulers. The tables are a module's own, without its submodules'.

submodules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

# The submodules in which `torch.compile` and activation checkpointing keep what they wrap.
COMPILED_MODULE, CHECKPOINTED_MODULE = "_orig_mod", "_checkpoint_wrapped_module"
# Attributes of a module and of an optimizer that hold torch's bookkeeping, not the script's state.
BUFFERS, COMPILED_CALL = "_buffers", "_compiled_call_impl"
OPTIMIZER_CALLED, OPTIMIZER_HOOKS_PREFIX = "_opt_called", "_optimizer_"
# Keys of a scheduler's state dict.
INNER_SCHEDULERS, LAST_LR, MILESTONES = "_schedulers", "_last_lr", "_milestones"
# The function in which DCP makes a dummy update, to allocate a fresh optimizer's state.
OPTIMIZER_PRIMING_FUNCTION = "_init_optim_state"


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward hook or pre-hook of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it is a BatchNorm or InstanceNorm layer, whose buffers are running statistics."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def inner_schedulers(scheduler: object) -> Sequence[Any]:
    """Return the schedulers that a sequential or chained scheduler holds."""
    return getattr(scheduler, INNER_SCHEDULERS, ())


def copy_format_versions(source: Mapping[str, Any], target: Any) -> None:
    """Carry a state dict's versions over to another, or modules take that for an old format."""
    target._metadata = getattr(source, "_metadata", None)


def overlaps_with_ddp(optimizer: Any) -> bool:
    """Whether a ZeroRedundancyOptimizer runs inside DDP's backward pass."""
    with _required("ZeroRedundancyOptimizer._overlap_with_ddp"):
        return bool(optimizer._overlap_with_ddp)


# DataLoaders and their iterators.

KEPT_ITERATOR = "_iterator"  # a loader's attribute, which holds its persistent workers
# The method with which a loader begins another pass of its persistent workers.
ITERATOR_RESET = "_reset"
# What gives a loader the indices of each batch: its batch sampler, or else its sampler.
index_sampler: Callable[[DataLoader[Any]], Any] = attrgetter("_index_sampler")
# The iterator that a loader with persistent workers keeps between passes, or None.
kept_iterator: Callable[[DataLoader[Any]], Any] = attrgetter("_iterator")
# The number from which an iterator's workers were seeded.
base_seed: Callable[[Any], int] = attrgetter("_base_seed")


def keep_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    """Set the iterator that a loader with persistent workers uses for its next pass."""
    loader._iterator = iterator


def set_base_seed(iterator: Any, seed: int) -> None:
    """Note the number from which an iterator's workers were seeded."""
    iterator._base_seed = seed


def uses_own_iterators(kind: type[DataLoader[Any]]) -> bool:
    """Whether a class of DataLoader uses the iterators that torch has."""
    return kind._get_iterator is DataLoader._get_iterator


def is_loader_iterator(value: object) -> bool:
    """Whether it is an iterator that a DataLoader has made."""
    return issubclass(type(value), torch.utils.data.dataloader._BaseDataLoaderIter)


def make_iterator(loader: DataLoader[Any], indices: Any, init: Callable[[int], None]) -> Any:
    """Return a new iterator of a loader, with another index sampler and `worker_init_fn`."""
    twin = copy.copy(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin).update({name: indices, "worker_init_fn": init})
    return twin._get_iterator()


def reset_iterator(
    iterator: Any, loader: DataLoader[Any], indices: Any, call: Callable[[Any], Any] | None
) -> None:
    """Begin another pass of persistent workers, each of which first runs `call`, if given."""
    iterator._index_sampler = indices
    queues = iterator._index_queues
    if call is not None:
        iterator._index_queues = [_CallingQueue(queue, call) for queue in queues]
    try:
        iterator._reset(loader)
    finally:
        iterator._index_queues = queues


class _CallingQueue:
    """A worker's queue, whose first message goes through a function as the worker unpickles it."""

    def __init__(self, queue: Any, call: Callable[[Any], Any]) -> None:
        self._queue, self._call = queue, call
        self._first: list[Any] = []

    def put(self, message: Any) -> None:
        is_first = not self._first
        self._first = self._first or [message]
        self._queue.put(self if is_first else message)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call, tuple(self._first)


def stop_workers(iterator: Any) -> None:
    """End the worker processes of a loader's iterator."""
    iterator._shutdown_workers()


def wrap_fetchers(wrap: Callable[[Callable[[], Any], Any, Any], Any]) -> None:
    """In a worker, fetch through `wrap(create, dataset, collate)`. `create` makes torch's own."""
    kinds: Any = torch.utils.data._DatasetKind
    create = kinds.create_fetcher

    def create_wrapped(kind: Any, dataset: Any, batched: bool, collate: Any, drop: bool) -> Any:
        if dataset is not getattr(torch.utils.data.get_worker_info(), "dataset", None):
            return create(kind, dataset, batched, collate, drop)  # a loader inside the dataset
        return wrap(lambda: create(kind, dataset, batched, collate, drop), dataset, collate)

    kinds.create_fetcher = create_wrapped


def wrap_own_fetcher(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace what turns indices into a batch, in an iterator that has no worker processes."""
    iterator._dataset_fetcher = wrap(iterator._dataset_fetcher)


def has_ended(fetcher: Any) -> bool:
    """Whether a fetcher has run its stream to the end in filling a batch."""
    return bool(fetcher.ended)


def pin_batch(batch: Any) -> Any:
    """Return a batch in pinned memory, as a loader with `pin_memory` does."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


# Process groups and DDP.

FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"
# The files and folders of torch in which a thread can be waiting for another rank.
BLOCKING_PATHS = (
    *("_ops.py", "autograd/graph.py", "nn/parallel/"),
    *("distributed/distributed_c10d", "distributed/_functional", "distributed/fsdp/"),
)


def all_process_groups() -> list[dist.ProcessGroup]:
    """Return the default process group and all others of this process."""
    return list(dist.distributed_c10d._world.pg_names)


def cuda_backend(group: dist.ProcessGroup) -> Any:
    """Return a group's NCCL backend. Raises if it has none."""
    return group._get_backend(torch.device("cuda"))


def collective_error_logger() -> logging.Logger:
    """Return the logger to which torch reports a collective's error before it raises it."""
    return dist.c10d_logger._c10d_logger


def wrap_membership_check(wrap: Callable[[Callable[[Any], bool]], Any]) -> None:
    """Replace the function that every collective calls first, to ask if it is outside its group."""
    c10d = dist.distributed_c10d
    c10d._rank_not_in_group = wrap(c10d._rank_not_in_group)


def dump_flight_recorder(backend: Literal["gloo", "nccl"]) -> bytes:
    """Return the flight recorder's JSON, without the single collectives."""
    name = "_dump_fr_trace_json" if backend == "gloo" else "_dump_nccl_trace_json"
    dump: bytes = getattr(torch._C._distributed_c10d, name)(False)
    return dump


def ddp_parameter_totals(wrapper: Any) -> tuple[int, int]:
    """Return the count and the bytes of the parameters that a DDP wrapper reduces."""
    facts = wrapper._get_ddp_logging_data()
    return facts["num_parameter_tensors"], facts["total_parameter_size_bytes"]


def ddp_parameters(wrapper: Any) -> list[Tensor]:
    """Return the parameters that a DDP wrapper reduces. It allocates as much as their gradients."""
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [one for bucket in buckets for one in bucket.parameters()]


# DTensor and FSDP.

dtensor_local: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
dtensor_spec: Callable[[Tensor], Any] = attrgetter("_spec")


def dtensor_chunks(tensor: Any) -> Any:
    """Return the offsets and sizes of the blocks of a DTensor that this rank holds."""
    return tensor.__create_chunk_list__()


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` has been called on this module."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_parameter_groups(unit: Any) -> list[tuple[list[Tensor], list[int]]]:
    """Return each group of a unit's sharded parameters, with the ranks that it is reduced over."""
    with _required("the parameter groups in FSDP's state"):
        state = unit._get_fsdp_state()
        # A unit had one group at most before torch 2.12.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return [
            (
                [one.sharded_param for one in group.fsdp_params],
                group.mesh_info.mesh.mesh.flatten().tolist(),
            )
            for group in filter(None, groups)
        ]


def clear_dtensor_caches() -> None:
    """Clear every cache of torch's that holds a device mesh."""
    from torch.distributed.tensor import DTensor, _collective_utils, _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    DTensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_cached.cache_clear()
    getattr(_redistribute, "clear_redistribute_planner_cache", lambda: None)()


# What DCP pickles into a checkpoint's `.metadata`.

LAYOUT_LOOKUP = "torch.serialization._get_layout"


def storage_info_type() -> Any:
    """Return the record in which DCP keeps an entry's file, offset and length."""
    return pkgutil.resolve_name("torch.distributed.checkpoint.filesystem:_StorageInfo")


def memory_format_enum() -> Any:
    """Return the enum in which DCP records a tensor's memory format."""
    return pkgutil.resolve_name("torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING")


def layout_lookup() -> Any:
    """Return the function that pickles name in order to rebuild a tensor's layout."""
    return torch.serialization._get_layout
