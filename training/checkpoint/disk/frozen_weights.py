"""Gives weights that do not train files of their own, which checkpoints share by hard links.

So each checkpoint stays a complete DCP folder, and a wrong guess here costs only the sharing.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from regrow.training.state.snapshot import SnapshotMetadata

PREFIX = "frozen"
_OPTIMIZER_STATE = "optimizer.state."
_MIN_ELEMENTS = 2**18


def paths_in(metadata: SnapshotMetadata, weights: Collection[str]) -> frozenset[str]:
    """Returns those of `weights` for which the optimizer has no state, if they are worth a file."""
    specs = metadata.tensors
    trained = {
        f"model.{path.removeprefix(_OPTIMIZER_STATE).rpartition('.')[0]}"
        for path in specs
        if path.startswith(_OPTIMIZER_STATE)
    }.intersection(weights)
    found = {path for path in weights if path in specs} - trained
    if not trained or sum(math.prod(specs[path][1]) for path in found) < _MIN_ELEMENTS:
        return frozenset()
    # The second name of a tied weight is not among `weights`. Small buffers are those that change.
    changing = [specs[path] for path in trained if path in specs]
    return frozenset(found).union(
        path
        for path, spec in specs.items()
        if path.startswith("model.") and path not in weights
        if math.prod(spec[1]) >= _MIN_ELEMENTS and spec not in changing
    )


class SplittingWriter(dcp.FileSystemWriter):
    """A DCP writer that puts the `frozen` paths into files of their own."""

    def __init__(self, folder: Path, frozen: Collection[str]) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)
        self._frozen = frozen

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        if not self._frozen:
            return super().write_data(plan, planner)
        frozen_files = replace(plan.storage_data, prefix=PREFIX + plan.storage_data.prefix)
        results: list[WriteResult] = []
        for is_frozen, files in ((False, plan.storage_data), (True, frozen_files)):
            items = [one for one in plan.items if (one.index.fqn in self._frozen) == is_frozen]
            some = replace(plan, items=items, storage_data=files)
            results += super().write_data(some, planner).wait()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done
