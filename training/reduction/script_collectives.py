"""Checks the script's own collectives in the micro-batch loop, such as a VQ codebook's all-reduce.

They pair each rank's nth micro-batch with the other ranks' nth, as they do under DDP. That works
only if every rank has one, in every step. An epoch's short last step may be days away, so all
future steps are checked at the first call.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat
from regrow.training.data.base import DataSource
from regrow.training.data.indexed import IndexedData
from regrow.training.distributed.mesh import Mesh

_FIXED_SHAPE_CALLS = ("all_reduce", "broadcast", "barrier", "monitored_barrier")
_BATCH_SHAPE_CALLS = ("all_gather", "gather", "scatter", "reduce", "all_to_all", "isend", "irecv")
_FORWARDING_MODULES = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "torch.distributed.nn.",
    "torch.autograd.function",
    "typing_extensions",
)


class _Traced:
    """Records a compiled collective. torch.compile hides the call, but replays this assignment."""

    call: str | None = None


_traced = _Traced()
_listener: Callable[[FrameType, Any], None] | None = None


@functools.cache
def _install() -> None:
    """Hook the function that every collective calls first, however the script imported it."""
    torch_compat.wrap_membership_check(_with_listener)


def _with_listener(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def rank_not_in_group(group: Any) -> bool:
        outside = original(group)
        if _listener and not outside and (call := _caller_of(inspect.currentframe())):
            _listener(call, group)
        return outside

    return rank_not_in_group


@functools.cache
def _install_for_compiler() -> None:
    """Hook the functional collectives that torch.compile substitutes, and looks up by name."""
    module = sys.modules[torch_compat.FUNCTIONAL_COLLECTIVES]

    def recording(name: str, functional: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            _traced.call = name
            return functional(*args, **kwargs)

        recorded.__name__ = f"regrow_{name}"
        setattr(module, recorded.__name__, recorded)
        return recorded

    swaps = module.traceable_collective_remaps
    for call, functional in list(swaps.items()):
        if call.__name__.startswith(("all_reduce", "all_gather")):
            swaps[call] = recording(call.__name__, functional)


def _caller_of(frame: FrameType | None) -> FrameType | None:
    return frame.f_back if frame else None


def _is_called_by_script(call: FrameType) -> bool:
    frame: FrameType | None = call
    while frame and frame.f_globals.get("__name__", "").startswith(_FORWARDING_MODULES):
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "") if frame else ""
    return not caller.startswith(("torch.", "regrow.training."))


class ScriptCollectives:
    """Refuses a collective of the script's if some rank would have no micro-batch to call it in.

    `min_batches` gives how many of a step's micro-batches every rank is sure to run, with padding.
    If it is None, collectives are taken for those of a wrapper that Regrow does not know.
    """

    def __init__(self, mesh: Mesh, min_batches: Callable[[int], int] | None) -> None:
        self.seen = False  # in any step so far
        self._mesh = mesh
        self._min_batches = min_batches
        self._call: str | None = None  # in the micro-batch that was last watched

    @contextmanager
    def watching(self, data: DataSource, position: int, samples: int) -> Iterator[None]:
        """Check the collectives that the script calls for this rank's batch at `position`."""
        global _listener
        self._data, self._position, self._samples, self._call = data, position, samples, None
        self._thread = threading.current_thread()
        _install()
        may_be_compiled = torch_compat.FUNCTIONAL_COLLECTIVES in sys.modules
        compiled = self._min_batches and not self._mesh.tensor_groups and may_be_compiled
        if compiled:
            _install_for_compiler()
        _traced.call = None
        own = _listener = self._on_call if self._min_batches else None
        try:
            yield
        finally:
            _listener = None if _listener is own else _listener
        if compiled and _traced.call:
            self._check(_traced.call, per_sample=_traced.call.startswith("all_gather"))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the collectives that are called inside."""
        global _listener
        own, _listener = _listener, None
        try:
            yield
        finally:
            _listener = own

    @property
    def in_last_batch(self) -> bool:
        """Whether the script called a collective in the micro-batch that was last watched."""
        return self._call is not None

    def require_no_padding(self) -> None:
        """Refuse a job that has padding, which the last collective would count as samples."""
        self._require_batch(lambda count: count // self._mesh.layout.data_size)

    def _on_call(self, call: FrameType, group: dist.ProcessGroup | None) -> None:
        name = call.f_code.co_name
        if not name.startswith(_FIXED_SHAPE_CALLS + _BATCH_SHAPE_CALLS) or not _is_called_by_script(
            call
        ):
            return
        in_backward = torch_compat.is_in_backward()
        if threading.current_thread() is not self._thread and not in_backward:
            return
        if group is not None and group in self._mesh.tensor_groups:  # they have the same batch
            return
        gathers = name.startswith(_BATCH_SHAPE_CALLS) and "object" not in name
        self._check(name, per_sample=gathers and self._has_row_per_sample(call))

    def _check(self, name: str, *, per_sample: bool) -> None:
        self.seen, self._call = True, name
        assert self._min_batches
        self._require_batch(self._min_batches)
        if per_sample:
            self.require_no_padding()
            for sizes in self._step_shapes():
                if len(set(sizes)) > 1 and self._mesh.layout.data_size > 1:
                    self._refuse(f"a step has micro-batches of {sizes[0]} and {sizes[-1]} samples")

    def _has_row_per_sample(self, call: FrameType) -> bool:
        """Whether the call's tensors have one row for each sample, and not one for each rank."""
        inner = call.f_back is not None and "object" in call.f_back.f_code.co_name
        tensors = [one for one in call.f_locals.values() if isinstance(one, torch.Tensor)]
        rows = [len(one) for one in tensors if one.dim()]
        return bool(rows) and not inner and self._samples > 1 and min(rows) % self._samples == 0

    def _require_batch(self, min_batches: Callable[[int], int]) -> None:
        if (ranks := self._mesh.layout.data_size) == 1:
            return
        for sizes in self._step_shapes():
            if self._position >= min_batches(len(sizes)):
                self._refuse(
                    f"a step has {len(sizes)} micro-batches for {ranks} ranks"
                    if sizes
                    else "a stream can end at any micro-batch, and leave a rank without one"
                )

    def _step_shapes(self) -> list[list[int]]:
        """Return the sizes of the micro-batches, for each kind of step that the job has."""
        if not isinstance(data := self._data, IndexedData):
            return [[]]
        steps = {1, len(data)} if len(data) <= data._load_plan.last_step else {1}
        return [
            [len(data.schedule.micro_batch_at(step, index)) for index in range(data.count(step))]
            for step in sorted(steps)
        ]

    def _refuse(self, why: str) -> NoReturn:
        multiple = self._data.options.micro_batch * self._mesh.layout.data_size
        raise BadInput(
            f"The script calls {self._call} inside step.micro_batches(), where every rank must "
            f"take part alike, but {why}. Give run.data a map-style dataset, drop_last=True and a "
            f"global_batch that is a multiple of {multiple} (micro_batch times the ranks). Or add "
            "up this rank's numbers in the loop, and make the call once after it."
        )
