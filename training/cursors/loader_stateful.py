"""Resumes torchdata's StatefulDataLoader, whose own state lacks its workers' random generators."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler, get_worker_info

from regrow.training import torch_compat
from regrow.training.cursors import loader_resize
from regrow.training.cursors.fetches import has_exact_state
from regrow.training.cursors.loader_workers import Reply, WorkerGenerators, WorkerStates
from regrow.training.cursors.objects import is_instance_of, reachable
from regrow.training.cursors.streams import StreamSource, has_begun_early


class StatefulLoaderSource(StreamSource):
    """A StatefulDataLoader. Where its state would not give the same batches, it loads and drops."""

    def __init__(self, loader: Any, saved: Mapping[str, Any]) -> None:
        self.batch_size = loader_resize.rank_batch_size(loader.batch_sampler)
        self._uses_state: bool = saved.get("uses_state", _has_exact_state(loader))
        self._workers = WorkerStates(saved)
        super().__init__(loader, saved)

    def state(self, done: int) -> dict[str, Any]:
        return super().state(done) | self._workers.state(done) | {"uses_state": self._uses_state}

    def _is_stateful(self, stream: Any) -> bool:
        return self._uses_state

    def _iterate(self, stream: Any) -> Callable[[], Any]:
        if not (self._uses_state and stream.num_workers):
            return super()._iterate(stream)
        workers, originals = self._workers, (stream.worker_init_fn, stream.collate_fn)
        tracker = _Tracker(*originals, [workers.of(one) for one in range(stream.num_workers)])
        stream.worker_init_fn, stream.collate_fn = tracker.init, tracker.collate
        try:
            replies = iter(stream)
        finally:
            stream.worker_init_fn, stream.collate_fn = originals

        def pull() -> Any:
            workers.fetched(reply := next(replies))
            return reply.batch

        return pull


def _has_exact_state(loader: Any) -> bool:
    if has_begun_early(loader) or (loader.num_workers and loader.snapshot_every_n_steps != 1):
        return False
    if isinstance(loader.dataset, IterableDataset):
        # A Hugging Face stream would start every later pass from the loaded state.
        is_lasting = is_instance_of(loader.dataset, "IterableDataset", "datasets")
        return has_exact_state(loader.dataset) and (loader.num_workers > 0 or not is_lasting)
    # To resume any other sampler, it calls `iter()` once more than the first pass did.
    sampler = torch_compat.index_sampler(loader)
    sampler = sampler.sampler if is_instance_of(sampler, "BatchSampler", "torchdata") else sampler
    is_known = type(sampler) in (SequentialSampler, DistributedSampler)
    return (
        is_known
        or has_exact_state(sampler)
        or is_instance_of(sampler, "RandomSampler", "torchdata")
    )


class _Tracker:
    """A loader's `worker_init_fn` and `collate_fn`, extended to restore and send generators."""

    def __init__(self, init: Any, collate: Any, saved: list[dict[str, Any]]) -> None:
        self._init, self._collate, self._saved = init, collate, saved

    def init(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        self._worker = worker
        dataset = getattr(get_worker_info(), "dataset", None)
        self._generators = WorkerGenerators(reachable([dataset, self._collate]))
        self._generators.restore_changes(self._saved[worker])

    def collate(self, samples: Any) -> Reply:
        batch = self._collate(samples)
        return Reply(self._worker, self._generators.changes(), batch)
