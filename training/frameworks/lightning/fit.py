"""Protects one call of Lightning's `Trainer.fit`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.job.fault_signs import mentions_lost_peer
from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.common.position_values import Position
from regrow.training.frameworks.lightning import loggers
from regrow.training.frameworks.lightning.callbacks import (
    CheckpointFiles,
    DeclaredState,
    HookOwners,
)
from regrow.training.frameworks.lightning.counters import Counters
from regrow.training.frameworks.lightning.data import TrainingData
from regrow.training.frameworks.lightning.metrics import LoggedValues, MetricStates, shares_of
from regrow.training.frameworks.lightning.sizes import BatchCounts
from regrow.training.protection.pending_gradients import PendingGradients
from regrow.training.protection.protector import Protector

Method = Callable[..., Any]


class ProtectedFit:
    """Ends the protector's steps from inside Lightning's loops, and moves those to a saved step.

    A step ends as the next batch is about to be fetched, so a saved place is always inside an
    epoch, after that epoch's first hooks. A restarted script repeats its set-up as far as
    `on_train_start`, on its initial state. It is then restored, and goes on with that batch.
    """

    def __init__(self, trainer: Any, protector: Protector, package: str, patches: Patches) -> None:
        self._trainer, self._protector, self._package = trainer, protector, package
        self._loop, self._patches, self._saved = trainer.fit_loop, patches, protector.position
        self._sizes = BatchCounts(trainer, protector.world_size)
        self._data = TrainingData(trainer, patches, is_resuming=self._saved is not None)
        self._files = CheckpointFiles(trainer, patches)
        self._manual: PendingGradients | None = None
        self._delayed: int | None = None
        self._has_begun = False
        self._is_in_saved_epoch = False
        self._is_epoch_new = True
        self._global_step = 0  # when the last step ended
        self._reported: set[str] = set()
        self._patch_lightning()
        if self._saved is not None:
            self._prepare_resume(self._saved)

    def _patch_lightning(self) -> None:
        trainer, loop, patches = self._trainer, self._loop, self._patches
        patches.wrap(trainer, "_fit_impl", self._fit)
        patches.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load)
        patches.wrap(trainer, "_run_sanity_check", self._check_sanity)
        patches.wrap(loop._data_source, "dataloader", self._sizes.on_loader)
        patches.wrap(loop, "on_run_start", self._start_training)
        patches.wrap(loop, "on_advance_start", self._start_epoch)
        patches.wrap(loop.epoch_loop, "reset", self._unless_in_saved_epoch)
        patches.wrap(loop.epoch_loop, "on_run_start", self._unless_in_saved_epoch)
        patches.wrap(loop.epoch_loop, "advance", self._train_batch)
        patches.wrap(loop, "on_run_end", self._end_training)
        # Lightning's SIGTERM handler runs a collective wherever it lands, and saves nothing.
        patches.skip(trainer._signal_connector, "register_signal_handlers")
        patches.skip(loop.epoch_loop, "_broadcast_sigterm_tensor")

    def _prepare_resume(self, saved: Position) -> None:
        protector, first = self._protector, self._protector.positions[0]
        self._sizes.load(saved, is_new_run=protector.is_new_run)
        # What was logged after training, such as a test's result, is no lost step's.
        rows = {} if protector.is_finished and protector.is_new_run else first["loggers.rows"]
        loggers.reopen(self._trainer, first["loggers.versions"], rows)
        # The script's own checkpoint is older, and may be incomplete or on a lost node.
        self._patches.skip(self._trainer._checkpoint_connector, "_select_ckpt_path")

    def _fit(self, fit: Method, *args: Any, **kwargs: Any) -> Any:
        try:
            return fit(*args, **kwargs)
        except Exception as error:
            # Lightning would close the logs as failed, and may save a checkpoint of half a step.
            if self._protector.session.interrupted or mentions_lost_peer(repr(error)):
                self._protector.fail(error)
            raise

    def _load(self, load: Method, *args: Any, **kwargs: Any) -> None:
        """A resume does not load the script's checkpoint, so what that changes must be saved."""
        self._owners = HookOwners(self._trainer, self._package)
        self._data.hook_attributes = self._owners.attributes
        load(*args, **kwargs)
        self._owners.attributes.save()

    def _check_sanity(self, check: Method) -> None:
        """On a resume, its hooks would see the initial weights, and might save them as the best."""
        if self._saved is None:
            self._owners.attributes.rebase()
            check()
            self._owners.attributes.save()

    def _start_training(self, start: Method) -> None:
        start()
        trainer, protector = self._trainer, self._protector
        self._owners.attributes.rebase()
        self._counters, self._logged = Counters(trainer), LoggedValues(trainer)
        self._metrics = MetricStates(self._owners.modules())
        self._loggers = loggers.Loggers(trainer, self._patches)
        self._declared = DeclaredState(trainer, self._package, protector.notice)
        if not trainer.lightning_module.automatic_optimization:
            learned = self._saved["gradients"] if self._saved else ()
            self._manual = PendingGradients(trainer.optimizers, learned)
            self._patches.callback(self._manual.close)
        if self._saved is None:
            self._restore(is_resizable=self._data.is_resizable())
        else:
            self._resume(self._saved)
        self._global_step = trainer.global_step

    def _restore(self, *, is_resizable: bool) -> None:
        trainer = self._trainer
        objects = {
            "model": trainer.model,
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", [one.scheduler for one in trainer.lr_scheduler_configs]),
            "scaler": trainer.scaler,
            "callbacks": self._owners.holder(),
            "checkpoint": self._declared,
            "globals": self._owners.large_globals(),
        }
        size = self._sizes.max_world_size(self._data.loaders)
        total = trainer.estimated_stepping_batches
        counts_alike = self._manual is None or trainer.max_steps == -1
        self._protector.restore(
            objects,
            total=total if counts_alike and 0 < total < math.inf else None,
            max_world_size=size if is_resizable else None,
        )
        # It maps the ids of the metrics in the process that made it.
        trainer.lightning_module._metric_attributes = None

    def _resume(self, saved: Position) -> None:
        trainer, protector = self._trainer, self._protector
        scale = self._batch_scale(saved)
        self._counters.load(saved, scale)
        self._data.reload(saved)
        self._owners.attributes.load(saved)
        # A later run goes on after an early stop only if the script now asks for more.
        trainer.should_stop = saved["should_stop"] and saved["limits"] == self._limits()
        is_done = protector.is_finished and self._loop.done
        is_reopened = protector.is_finished and not is_done and saved["counters.is_cut"]
        self._is_in_saved_epoch = is_reopened or not protector.is_finished
        if is_reopened:
            self._counters.reopen_epoch()
        if self._is_in_saved_epoch:
            self._owners.start_epoch_again(saved)
        self._restore(is_resizable=saved["is_resizable"])
        self._declared.load(saved)
        self._owners.attributes.load(saved)
        self._sizes.resume()
        self._files.load(protector.positions[0])
        shares = shares_of(protector.positions, protector.rank, protector.world_size)
        self._metrics.load(shares)
        self._logged.load(saved, shares)
        trainer.ckpt_path, trainer._checkpoint_connector._user_managed = saved["ckpt_path"], False
        if self._is_in_saved_epoch:
            self._data.resume(saved, protector.saved_world_size, scale)
        elif not is_done:
            # The ended pass leaves the loaders as the next one finds them, if they are unedited.
            with contextlib.suppress(BadInput):
                self._data.resume(saved, protector.saved_world_size, scale)
        self._has_begun = True
        protector.resume()

    def _batch_scale(self, saved: Position) -> float:
        """How many of a rank's batches hold the samples that one held before a resize."""
        if self._protector.saved_world_size == self._protector.world_size:
            return 1
        return float(self._trainer.accumulate_grad_batches / saved["counters.accumulate"])

    def _start_epoch(self, start: Method) -> None:
        if not self._is_in_saved_epoch:
            self._is_epoch_new = True
            with self._owners.starting_epoch():
                start()

    def _unless_in_saved_epoch(self, method: Method, *args: Any) -> None:
        if not self._is_in_saved_epoch:
            method(*args)

    def _train_batch(self, advance: Method, *args: Any) -> None:
        if self._is_epoch_new and not self._is_in_saved_epoch:
            self._data.begin_epoch()
        self._is_in_saved_epoch = self._is_epoch_new = False
        if not self._has_begun:
            self._has_begun = True
            self._protector.resume()
        elif self._has_stepped() and not self._holds_gradients():
            self._end_step()
        advance(*args)

    def _end_training(self, end: Method) -> None:
        """`on_train_end` comes after the last step, so a resume repeats it on the same state."""
        if self._has_begun and (self._has_stepped() or not self._protector.is_finished):
            self._end_step(last=True)
        end()

    def _has_stepped(self) -> bool:
        return self._protector.has_updated or self._trainer.global_step != self._global_step

    def _holds_gradients(self) -> bool:
        if self._manual is None:
            return False
        if (step := self._trainer.global_step) == self._delayed:  # no update since it was asked
            return True
        with self._protector.operation():
            self._delayed = step if self._manual.delay_step() else None
        return self._delayed is not None

    def _end_step(self, *, last: bool = False) -> None:
        trainer, protector = self._trainer, self._protector
        position = {
            **self._counters.save(),
            **self._data.save(),
            **self._declared.save(),
            **self._owners.save(),
            **self._logged.save(),
            **self._metrics.save(),
            **self._loggers.save(),
            **self._files.save(),
            **self._sizes.save(),
            "is_resizable": self._data.is_resizable(),
            "ckpt_path": trainer.ckpt_path and str(trainer.ckpt_path),
            "should_stop": bool(trainer.should_stop),
            "limits": self._limits(),
            "gradients": self._manual.learned() if self._manual else [],
        }
        for text in sorted(self._owners.warnings() | self._data.warnings()):
            if text not in self._reported:
                self._reported.add(text)
                protector.notice(text)
        protector.log(self._logged.latest())
        # With several optimizers, Lightning's `global_step` counts each one's updates.
        batches = self._loop.epoch_loop.batch_progress.total.completed
        self._global_step = trainer.global_step
        protector.end_step(position, step=batches if self._manual else self._global_step, last=last)

    def _limits(self) -> list[int | None]:
        return [self._trainer.max_epochs, self._trainer.max_steps]


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}{index or ''}": one for index, one in enumerate(objects)}
