"""Follows one call of `Trainer.train`, to end each step and to take up an earlier process's."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.huggingface.batch import GlobalBatch
from regrow.training.frameworks.huggingface.loader import ResumableLoader
from regrow.training.frameworks.huggingface.own_checkpoints import STATE_FILE, Checkpoint
from regrow.training.frameworks.huggingface.state import TrainerProgress
from regrow.training.protection.protector import Protector
from regrow.training.util import seeds

Method = Callable[..., Any]
# The loss is the protector's own, for every step.
_NO_METRICS = ("loss", "total_flos")


class ProtectedLoop:
    """The hooks on one Trainer. A step ends as the next begins, so its evaluation is part of it.

    The Trainer moves its loop only for a checkpoint, whose `global_step` it divides by an epoch's
    steps. So it is given a folder with just that number, chosen to lead to the saved place.
    """

    def __init__(self, module: ModuleType, trainer: Any, protector: Protector) -> None:
        self._module, self._trainer, self._protector = module, trainer, protector
        self._saved = protector.position or {}
        self._batch = GlobalBatch(
            trainer.args,
            protector.world_size,
            self._saved.get("batch"),
            is_new_run=protector.is_new_run,
        )
        self._patches = Patches()
        self._until_first_epoch = self._patches.enter_context(Patches())
        self._until_first_step = self._patches.enter_context(Patches())
        self._skip_batches = getattr(trainer, "get_resumed_dataloader", module.skip_first_batches)
        self._folder: Path | None = None
        self._epochs = self._max_steps = 0
        self._length: int | None = None  # of an epoch, in batches
        self._max_world_size: int | None = None
        self._epoch_start: dict[str, Any] = {}
        self._is_over = self._is_restored = self._has_epoch_ended = False
        self._counted: int | None = None  # the last step that counts, once the first has begun

    def run(self, train_from: Callable[[Checkpoint], Any], own: Checkpoint) -> Any:
        """Train from the job's last step or, if it has none, from the script's `own` checkpoint."""
        trainer = self._trainer
        with self._patches as patches:
            patches.set(trainer.args, "per_device_train_batch_size", self._batch.per_device)
            patches.set(trainer, "_train_batch_size", trainer.args.train_batch_size)
            self._until_first_epoch.wrap(trainer, "get_train_dataloader", self._make_loader)
            self._until_first_epoch.wrap(trainer, "set_initial_training_values", self._plan)
            patches.wrap(trainer.callback_handler, "call_event", self._on_event)
            patches.wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
            patches.wrap(self._module, "speed_metrics", self._speed_metrics)
            patches.wrap(self._module, "skip_first_batches", self._skip)
            if hasattr(trainer, "get_resumed_dataloader"):
                patches.wrap(trainer, "get_resumed_dataloader", self._skip)
            return train_from(self._stand_in_checkpoint() if self._saved else own)

    # The Trainer's set-up.

    def _stand_in_checkpoint(self) -> str:
        trainer = self._trainer
        self._folder = Path(tempfile.mkdtemp(prefix="regrow-trainer-"))
        self._until_first_epoch.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._write_stand_in(0)
        for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler"):
            self._until_first_epoch.skip(trainer, name)
        self._until_first_step.skip(trainer, "_load_rng_state")
        self._until_first_step.set(trainer.args, "eval_on_start", False)
        self._until_first_step.set(trainer.args, "ignore_data_skip", False)
        return str(self._folder)

    def _write_stand_in(self, step: int) -> None:
        assert self._folder is not None
        trainer = self._trainer
        state = self._module.TrainerState(
            global_step=step,
            train_batch_size=trainer.args.train_batch_size,
            logging_steps=None,  # or the Trainer would warn that they are not the script's
            eval_steps=None,
            save_steps=None,
            stateful_callbacks={},
        )
        state.save_to_json(str(self._folder / STATE_FILE))

    def _make_loader(self, make: Method) -> Any:
        trainer, batch = self._trainer, self._batch
        if hasattr(self, "_loader"):  # a callback wants one of its own
            return make()
        # Samples that are grouped by length are in an order that depends on the accumulation.
        self._patches.set(trainer.args, "gradient_accumulation_steps", batch.first.batches)
        loader = make()
        trainer.args.gradient_accumulation_steps = batch.accumulation
        if self._saved and not self._protector.is_new_run:
            self._max_world_size = self._saved["max_world_size"]
        elif getattr(make, "__func__", None) is self._module.Trainer.get_train_dataloader:
            self._max_world_size = batch.max_world_size(loader)
        self._loader = ResumableLoader(loader, self._protector.world_size, self._skip_batches)
        return self._loader

    def _plan(self, plan: Method, args: Any, loader: Any, *rest: Any) -> Any:
        values = plan(args, self._loader.whole, *rest)
        self._epochs, steps_per_epoch, *_, self._max_steps = values
        self._length = len(loader) if self._module.has_length(loader) else None
        if self._saved:
            epoch, steps = self._find_place()
            self._write_stand_in(epoch * steps_per_epoch + min(steps, steps_per_epoch - 1))
        return values

    def _find_place(self) -> tuple[int, int]:
        """Return the epoch in which training goes on, and how many of its steps are done."""
        protector, saved, batch = self._protector, self._saved, self._batch
        place, before = saved["place"], saved["batch"]
        has_ended = protector.is_finished and not protector.is_new_run
        gave_up = saved["stopped_early_of"] is not None and (
            self._max_steps <= saved["stopped_early_of"]
        )
        is_past_end = protector.step >= self._max_steps or place["epoch"] >= self._epochs
        self._is_over = has_ended or gave_up or is_past_end
        if self._is_over:
            return self._epochs, 0
        if before["samples"] != batch.samples:
            protector.notice(
                f"a step had {before['samples']} samples and now has {batch.samples}, as the "
                "script's batch size or accumulation has changed"
            )
        samples = place["batches"] * before["per_device"] * protector.saved_world_size
        batches = samples // (batch.per_device * protector.world_size)
        self._loader.load(saved, protector.saved_world_size, batches)
        return place["epoch"], samples // batch.samples

    def _skip(self, skip: Method, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if loader is not self._loader:
            return skip(loader, *args, **kwargs)
        if not self._saved:
            self._loader.skip(*args, *kwargs.values())
        return loader

    # The callbacks' events.

    def _on_event(self, call: Method, event: str, *args: Any, **kwargs: Any) -> Any:
        if event == "on_train_begin":
            return self._begin_training(lambda: call(event, *args, **kwargs))
        if event == "on_epoch_begin":
            return self._begin_epoch(lambda: call(event, *args, **kwargs))
        if event == "on_step_begin":
            self._begin_step()
        elif event == "on_step_end":
            self._loader.note_step()
        elif event == "on_epoch_end":
            self._has_epoch_ended = True
        elif event == "on_log" and self._is_restored:
            logs = kwargs["logs"].items()
            self._protector.log(
                {k: one for k, one in logs if isinstance(one, int | float) and k not in _NO_METRICS}
            )
        return call(event, *args, **kwargs)

    def _begin_training(self, tell_callbacks: Method) -> Any:
        trainer, saved = self._trainer, self._saved
        trainer.callback_handler.train_dataloader = self._loader.whole
        self._progress = TrainerProgress(trainer)
        if saved:
            trainer.state.compute_steps(trainer.args, self._max_steps)
            self._progress.load_state(saved, is_new_run=self._protector.is_new_run)
        control = tell_callbacks()
        self._progress.track_attributes()  # as a restart makes these again too
        self._until_first_epoch.close()
        if self._is_over or (saved and not saved["place"]["has_begun"]):
            self._restore()
            self._resume()
        return control

    def _begin_epoch(self, tell_callbacks: Method) -> Any:
        """In an epoch that had begun, callbacks start from what they had then, and are restored."""
        device, attributes = self._trainer.args.device, self._progress.attributes
        if self._has_epoch_ended:
            self._loader.end_epoch()
        self._has_epoch_ended = False
        if self._saved and not self._is_restored:
            self._epoch_start = self._saved["epoch_start"]
            attributes.load(self._epoch_start["attributes"])
            seeds.restore_encoded(self._epoch_start["rng"], device)
        else:
            rng = seeds.RngState(device).encoded()
            self._epoch_start = {"attributes": attributes.save(), "rng": rng}
        control = tell_callbacks()
        if not self._is_restored:
            self._restore()
            if self._protector.is_finished:  # that step ended before the next batches were fetched
                self._resume()
        return control

    def _begin_step(self) -> None:
        self._until_first_step.close()
        if self._counted is None:
            self._resume()
        elif self._trainer.state.global_step > self._counted:
            self._end_step()

    def _log_save_evaluate(self, plain: Method, loss: Any, *args: Any, **kwargs: Any) -> None:
        plain(loss, *args, **kwargs)
        if self._trainer.state.global_step > self._protector.step:  # so it has the saved loss
            self._progress.loss = loss
        is_last = self._trainer.control.should_training_stop or (
            self._loader.epoch + 1 >= self._epochs
        )
        if self._has_epoch_ended and is_last:
            # Before the best model is loaded, so that a later run goes on from the last weights.
            if self._counted is None:
                self._resume()
            self._end_step(last=True)
            self._loader.end_epoch()

    def _speed_metrics(
        self, plain: Method, split: str, start: float, *args: Any, **more: Any
    ) -> Any:
        return plain(split, self._progress.began if split == "train" else start, *args, **more)

    # The protector.

    def _restore(self) -> None:
        trainer, protector = self._trainer, self._protector
        is_parallel = isinstance(trainer.model_wrapped, nn.DataParallel)
        objects = {
            "model": trainer.model if is_parallel else trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
        }
        if self._saved:
            self._progress.load_state(self._saved, is_new_run=protector.is_new_run)
            self._progress.load_rest(protector.positions, protector.rank, protector.world_size)
        objects |= self._progress.held_objects()
        protector.restore(objects, total=self._max_steps, max_world_size=self._max_world_size)
        self._is_restored = True
        if not self._saved:
            return
        self._progress.forget_lost_best(protector.notice)
        is_resized = protector.saved_world_size != protector.world_size
        self._progress.load_evaluation(self._saved, is_resized=is_resized)
        if self._is_over:
            self._progress.add_loss_to_total()
        else:
            self._first_batch = self._patches.enter_context(Patches())
            self._first_batch.wrap(trainer, "training_step", self._add_saved_loss)

    def _add_saved_loss(self, training_step: Method, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's sum of the losses since its last log starts at 0, and may be a local."""
        self._first_batch.close()
        loss = training_step(*args, **kwargs)
        return loss.float() + self._progress.loss

    def _resume(self) -> None:
        self._protector.resume()
        self._counted = self._trainer.state.global_step

    def _end_step(self, *, last: bool = False) -> None:
        progress, step = self._progress, self._trainer.state.global_step
        stopped_early = last and progress.has_stopped_early()
        position = progress.save() | self._loader.save(length=self._length if last else None)
        position |= {
            "batch": self._batch.save(),
            "max_world_size": self._max_world_size,
            "epoch_start": self._epoch_start,
            "stopped_early_of": self._max_steps if stopped_early else None,
        }
        for text in progress.new_warnings():
            self._protector.notice(text)
        self._protector.end_step(position, step=step, last=last)
        self._counted = step
