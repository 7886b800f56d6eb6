"""The handle that a `@regrow.resilient` function is given."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from regrow.core.common.errors import BadInput
from regrow.training.api import verified_steps
from regrow.training.api.evaluation import evaluate
from regrow.training.api.loop import Loop
from regrow.training.api.step import Step
from regrow.training.app_state.objects import AppState, Stateful
from regrow.training.app_state.validation import check_types
from regrow.training.data.base import DataOptions, DataSource, whole_number
from regrow.training.data.indexed import IndexedData, is_indexed
from regrow.training.data.streaming import StreamData
from regrow.training.distributed.mesh import read_mesh
from regrow.training.distributed.process_group import RankInfo
from regrow.training.reduction.reducers import choose_reducer
from regrow.training.runtime.run_state import RunState
from regrow.training.runtime.session import UNKNOWN_TOTAL, Session


class Run:
    """A rank's handle on the job, for one entry into the function. A recovery makes a new one."""

    def __init__(
        self, run_id: str, output_dir: Path, rank_info: RankInfo, session: Session
    ) -> None:
        self.id = run_id
        self.rank = rank_info.rank
        self.world_size = rank_info.world_size
        self.device = rank_info.device
        self.resuming = session.start is not None
        self.data_path = session.retraining.data_path
        self.init_from = (
            Path(session.retraining.init_from) if session.retraining.init_from else None
        )
        self._values = RunState(rank_info.rank)
        self._values.load(session.start.metadata.values.now if session.start else {})
        self._output_dir = output_dir
        self._rank_info = rank_info
        self._session = session
        self._loop: Loop | None = None
        self._resumed_at = session.start.step if session.start else 0

    @property
    def state(self) -> dict[str, Any]:
        """Small values that are saved and restored with the model. Rank 0's are the ones kept."""
        return self._values.live

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._values.replace(values)

    @property
    def step(self) -> int:
        """The number of steps that are done, also before and after the loop."""
        return self._loop.done if self._loop else self._resumed_at

    @property
    def output_dir(self) -> Path:
        """A folder for the script's own files, the same through every recovery."""
        self._output_dir.mkdir(parents=True, exist_ok=True)
        return self._output_dir

    def data(
        self,
        dataset: Any,
        *,
        global_batch: int,
        micro_batch: int,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        group: dist.ProcessGroup | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        pin_memory: bool = False,
        shards: int | None = None,
    ) -> DataSource:
        """Cut a dataset or a stream into steps of `global_batch` samples, at any world size."""
        own = whole_number("run.data: micro_batch", micro_batch, least=1)
        options = DataOptions(
            global_batch=whole_number("run.data: global_batch", global_batch, least=1),
            micro_batch=self._session.overrides.micro_batch or own,
            own_micro_batch=own,
            seed=whole_number("run.data: seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            collate=collate_fn or default_collate,
            device=self.device,
            num_workers=whole_number("run.data: num_workers", num_workers, least=0),
            prefetch_factor=whole_number("run.data: prefetch_factor", prefetch_factor, least=1),
            pin_memory=bool(pin_memory),
            group=group,
        )
        if is_indexed(dataset) and shards is None:
            return IndexedData(dataset, options)
        return StreamData(dataset, shards, options)

    def steps(
        self,
        total: int | None = None,
        *,
        epochs: int | None = None,
        data: DataSource,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler | None = None,
        state: Mapping[str, Stateful] | None = None,
        reduce: Literal["auto", "exact", "external"] = "auto",
    ) -> Iterator[Step]:
        """Restore the state, then yield the steps that are left of `total` or `epochs`."""
        if self._loop:
            raise BadInput(
                "run.steps was called twice. A job has one loop, whose step number is its "
                "position. Use `epochs=`, or branch on step.number inside the loop."
            )
        if not isinstance(data, DataSource):
            found = type(data).__name__
            raise BadInput(f"run.steps: data is a {found}. Pass what run.data(...) returns.")
        check_types(model, optimizer, state or {})
        mesh = read_mesh(model, data.options.group, self._rank_info)
        app_state = AppState(model, optimizer, scaler, state or {}, in_loop=True)
        reducer = choose_reducer(
            reduce, model, app_state, self._rank_info, mesh, data.options.micro_batch
        )
        last = _last_step(total, epochs, data)
        registered = self._session.register_state(app_state, mesh, self._values, data)
        self._loop = Loop(last, epochs, data, registered, reducer, scaler, self._session)
        return verified_steps.steps_of(self._loop, self._rank_info)

    def _rewind(self) -> None:
        if self._loop:
            self._loop.app_state.unlisted.rewind()

    def evaluate(
        self,
        dataset: Any,
        score: Callable[[Any], Mapping[str, float | torch.Tensor]],
        *,
        micro_batch: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> dict[str, float]:
        """Return the means of `score(batch)` over a dataset, with the batches split over the ranks.

        Call it on every rank: in the loop but outside `step.micro_batches()`, or after the loop.
        """
        if self._loop is None:
            raise BadInput(
                "run.evaluate was called before run.steps, which is what restores the model. "
                "Call it in the loop's body, or after the loop."
            )
        if self._loop.is_drawing:
            raise BadInput(
                "run.evaluate was called inside step.micro_batches(), where the ranks make "
                "different numbers of passes. Call it before or after that loop."
            )
        if not is_indexed(dataset) or len(dataset) == 0:
            raise BadInput(
                f"run.evaluate: the dataset is a {type(dataset).__name__} with no samples to look "
                "up. It must have __len__ and __getitem__, and at least one sample."
            )
        size = whole_number("run.evaluate: micro_batch", micro_batch, least=1)
        options = DataOptions(
            global_batch=len(dataset),
            micro_batch=size,
            own_micro_batch=size,
            collate=collate_fn or default_collate,
            device=self.device,
            num_workers=whole_number("run.evaluate: num_workers", num_workers, least=0),
        )
        return evaluate(self._loop, IndexedData(dataset, options, kept=False), score)

    def log(self, **metrics: float | torch.Tensor) -> None:
        """Record metrics outside the loop, as `step.log` does inside it."""
        self._session.log(metrics)


def _last_step(total: int | None, epochs: int | None, data: DataSource) -> int:
    if total is None and epochs is None:
        raise BadInput("run.steps: neither total nor epochs is given. Say when the loop ends.")
    limits = [UNKNOWN_TOTAL]
    if total is not None:
        limits.append(whole_number("run.steps: total", total, least=0))
    if epochs is not None:
        epochs = whole_number("run.steps: epochs", epochs, least=0)
        limits += [epochs * len(data)] if isinstance(data, IndexedData) else []
    return min(limits)
