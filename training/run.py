"""The handle that a `@regrow.resilient` function is given."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from regrow.core.errors import BadInput
from regrow.core.sampling import Schedule
from regrow.training.data import Data, length_of, whole_number
from regrow.training.group import Place
from regrow.training.host import Host
from regrow.training.loop import Loop
from regrow.training.parts import Parts, Stateful
from regrow.training.reducers import choose_reducer
from regrow.training.step import Step
from regrow.training.values import Values


class Run:
    """One entry into the function. A recovery makes a new one."""

    def __init__(self, run_id: str, output_dir: Path, place: Place, host: Host) -> None:
        self.id = run_id
        self.rank = place.rank
        self.world_size = place.world_size
        self.device = place.device
        self.resuming = host.start is not None
        self.data_path = host.retraining.data_path
        self.init_from = Path(host.retraining.init_from) if host.retraining.init_from else None
        self._values = Values(place.rank)
        self._values.load(host.start.head.values.now if host.start else {})
        self._output_dir = output_dir
        self._place = place
        self._host = host
        self._loop: Loop | None = None
        self._resumed_at = host.start.step if host.start else 0

    @property
    def state(self) -> dict[str, Any]:
        """Small values that are saved and restored with the model. Rank 0's win."""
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
    ) -> Data:
        """Cut a map-style dataset into steps of `global_batch` samples, whatever the world size."""
        if group is not None and dist.get_world_size(group) != self.world_size:
            raise BadInput(
                "run.data: `group` leaves out some ranks. In this release every rank holds a "
                "whole replica, so leave `group` out."
            )
        schedule = Schedule(
            length=length_of(dataset),
            global_batch=whole_number("run.data: global_batch", global_batch),
            micro_batch=whole_number("run.data: micro_batch", micro_batch),
            seed=whole_number("run.data: seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
        )
        return Data(dataset, schedule, collate_fn or default_collate, self.device)

    def steps(
        self,
        total: int | None = None,
        *,
        epochs: int | None = None,
        data: Data,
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
        if not isinstance(data, Data):
            found = type(data).__name__
            raise BadInput(f"run.steps: data is a {found}. Pass what run.data(...) returns.")
        parts = Parts(model, optimizer, scaler, state or {})
        reducer = choose_reducer(reduce, model, self._place, data.schedule.micro_batch)
        last = _last_step(total, epochs, len(data))
        self._loop = Loop(last, data, parts, reducer, scaler, self._values, self._host)
        return self._loop.restore()

    def log(self, **metrics: float | torch.Tensor) -> None:
        """As `step.log`, outside the loop."""
        self._host.log(metrics)


def _last_step(total: int | None, epochs: int | None, steps_per_epoch: int) -> int:
    limits = []
    for name, value, steps in (("total", total, 1), ("epochs", epochs, steps_per_epoch)):
        if value is not None:
            if whole_number(f"run.steps: {name}", value) < 0:
                raise BadInput(f"run.steps: {name} is {value}. It must not be negative.")
            limits.append(int(value) * steps)
    if not limits:
        raise BadInput("run.steps: neither total nor epochs is given. Say when the loop ends.")
    return min(limits)
