"""Keeps a Lightning trainer's place in its training loaders, through a cursor for each."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from regrow.training.cursors.cursor import Cursor
from regrow.training.cursors.idle_loaders import IdleLoaders
from regrow.training.discovery.trackers import SCALARS
from regrow.training.frameworks.common.changed_attributes import ChangedAttributes
from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.common.position_values import Position
from regrow.training.state.flat_values import prefixed, under
from regrow.training.util.seeds import RngState, restore_encoded

_MAX_DATASET_BYTES = 2**23


class _Passes(Iterator[Any]):
    """Stands in for a loader. Beside a longer one, it may be iterated several times in an epoch."""

    def __init__(self, loader: Any, saved: Position | None, sizes: tuple[int, int]) -> None:
        self._loader, self._saved, self._sizes = loader, saved, sizes
        self.cursor: Cursor | None = None
        self._passes = 0
        self._has_ended = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        saved, self.cursor, self._has_ended = self._saved, None, False
        self._passes += 1
        # Lightning ends an epoch of streams once each has run out, so it must see that this has.
        if saved and saved["cycled"] and self._passes == 1:
            return iter(())
        self._saved = None
        state = saved and {key: one for key, one in saved.items() if key != "cycled"}
        self.cursor = Cursor(self._loader, state, *self._sizes)
        return self

    def __next__(self) -> Any:
        assert self.cursor
        try:
            return next(self.cursor)
        except StopIteration:
            self._has_ended = True
            raise

    def state(self, ahead: int) -> Position:
        """Return the place, if Lightning holds `ahead` batches that it has not trained on."""
        if self.cursor is None:
            return self._saved or {}
        done = self.cursor.taken - (0 if self._has_ended else ahead)
        return self.cursor.state(done) | {"cycled": self._passes > 1}


class _NotYet:
    """Stands in for a loader until a resume, so that no loader process is started in vain."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class TrainingData:
    """The training loaders' places, and what the script has changed in their datasets."""

    def __init__(self, trainer: Any, patches: Patches, *, is_resuming: bool) -> None:
        self._trainer, self._loop, self._is_resuming = trainer, trainer.fit_loop, is_resuming
        self._passes: list[_Passes] = []
        self._saved: tuple[list[Position], int] | None = None  # and the world size that they had
        self._patched: set[type] = set()
        self._patches = patches
        self._attributes = ChangedAttributes("data", _MAX_DATASET_BYTES)
        self._at_epoch_start: Position = {}
        self._is_early = False  # the pass began before the epoch's hooks ran
        self._is_setting_up = False
        self._epoch = 0
        self._reload: Position | None = None
        self.hook_attributes: ChangedAttributes | None = None  # which `train_dataloader` may read
        self._validation = IdleLoaders(self._validation_loaders)
        patches.wrap(self._loop, "setup_data", self._set_up)

    @property
    def loaders(self) -> list[Any]:
        """The training loaders, with the samplers that Lightning has given them."""
        return list(self._loop._combined_loader.flattened)

    def warnings(self) -> set[str]:
        """Name the attributes of datasets that have changed, and are not saved."""
        return self._attributes.warnings(lambda _: False)

    def is_resizable(self) -> bool:
        """Whether the rest of an epoch can be dealt out to another number of ranks."""
        return all(one.cursor and one.cursor.is_resizable for one in self._passes)

    def begin_epoch(self) -> None:
        """Note the datasets' attributes, once the epoch's hooks have run."""
        self._at_epoch_start = self._attributes.save()
        self._epoch = self._loop.epoch_progress.current.processed

    def save(self) -> Position:
        """Return this rank's entries."""
        fetcher, validation = self._loop._data_fetcher, self._loop.epoch_loop.val_loop
        ahead = len(getattr(fetcher, "batches", ()))
        # Larger values may be caches that grow with every sample.
        position = self._attributes.save(only=SCALARS) | {
            "data.at_epoch_start": self._at_epoch_start,
            "data.epoch": self._epoch,
            "data.fetched": fetcher.fetched - ahead,
            "data.loaders": len(self._passes),
            "data.is_early": self._is_early,
            "data.reload": self._reload,
            "data.has_validated": validation._has_run,
            "data.val_is_set_up": validation._combined_loader is not None,
            "data.val_reload": str(validation._last_val_dl_reload_epoch),
            **prefixed("validation", self._validation.state(())),
        }
        for index, passes in enumerate(self._passes):
            position |= prefixed(f"cursor{index}", passes.state(ahead))
        return position

    def reload(self, position: Mapping[str, Any]) -> None:
        """Ask the script for the loaders that it gave last, if Lightning asks it more than once."""
        trainer, validation = self._trainer, self._loop.epoch_loop.val_loop
        if not trainer.reload_dataloaders_every_n_epochs:
            return
        with Patches() as patches:
            progress = self._loop.epoch_progress.current
            if reload := position["data.reload"]:
                patches.set(progress, "completed", reload["epoch"])
                if self.hook_attributes:
                    self.hook_attributes.load(reload)
                restore_encoded(reload["random"], trainer.strategy.root_device)
                self._loop.setup_data()
            if (epoch := float(position["data.val_reload"])) > 0:
                patches.set(progress, "completed", int(epoch))
                self._set_up_validation(validation)

    def resume(self, position: Mapping[str, Any], saved_world_size: int, scale: float) -> None:
        """Go on with the saved pass, whose batches so far now count `scale` times as many."""
        self._is_resuming, loaders = False, self.loaders
        self._resume_validation(position, is_resized=saved_world_size != self._trainer.world_size)
        if position["data.loaders"] == len(loaders):
            states = [under(f"cursor{index}", position) for index in range(len(loaders))]
            self._saved = states, saved_world_size
        is_early = position["data.is_early"]
        # Loader processes see a dataset as it was when they were started.
        if not is_early and not any(getattr(one, "persistent_workers", 0) for one in loaders):
            self._attributes.load(position["data.at_epoch_start"])
        epoch = position["data.epoch"]
        for loader in () if is_early else loaders:
            _set_epoch(loader, epoch)
        iter(fetcher := self._loop._data_fetcher)
        fetcher.fetched += round(position["data.fetched"] * scale)
        self._is_early, self._at_epoch_start = is_early, position["data.at_epoch_start"]
        self._attributes.load(self._at_epoch_start)
        self._attributes.load(position)
        self._epoch = epoch
        # Lightning begins its first pass before it tells the sampler the epoch.
        for loader in loaders if is_early else ():
            _set_epoch(loader, epoch)

    def _resume_validation(self, position: Mapping[str, Any], *, is_resized: bool) -> None:
        validation = self._loop.epoch_loop.val_loop
        if position["data.val_is_set_up"] and self._trainer.enable_validation:
            validation._has_run = position["data.has_validated"]
            if validation._combined_loader is None:
                self._set_up_validation(validation)
            self._validation.restore(under("validation", position), (), is_resized=is_resized)

    def _set_up_validation(self, validation: Any) -> None:
        self._trainer.validating = True
        validation.setup_data()
        self._trainer.training = True

    def _validation_loaders(self) -> dict[str, Any]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        loaders = () if combined is None else combined.flattened
        return {str(index): one for index, one in enumerate(loaders)}

    def _set_up(self, set_up: Callable[[], None]) -> None:
        trainer, before = self._trainer, self._loop._combined_loader
        inputs = None
        if before is not None and trainer.reload_dataloaders_every_n_epochs:
            inputs = self.hook_attributes.save() if self.hook_attributes else {}
            inputs["random"] = RngState(trainer.strategy.root_device).encoded()
        with Patches() as patches:
            patches.set(self, "_is_setting_up", True)
            # It is called between making the combined loader and iterating over it.
            patches.wrap(self._loop, "_load_combined_loader_states", self._watch)
            set_up()
        if inputs and self._loop._combined_loader is not before:
            self._reload = inputs | {"epoch": trainer.current_epoch}

    def _watch(self, load_states: Callable[[], None]) -> None:
        load_states()
        for index, loader in enumerate(self.loaders):
            if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
                self._attributes.track(f"dataset{index}", loader.dataset, datasets=True)
        if (kind := type(self._loop._combined_loader)) not in self._patched:
            self._patched.add(kind)
            plain = kind.__iter__
            self._patches.set(kind, "__iter__", lambda combined: self._iterate(plain, combined))

    def _iterate(self, iterate: Callable[[Any], Any], combined: Any) -> Any:
        if combined is not self._loop._combined_loader:
            return iterate(combined)
        loaders, size = combined.flattened, self._trainer.world_size
        if self._is_resuming:
            stand_ins: list[Any] = [_NotYet(one) for one in loaders]
        else:
            (states, was), self._saved = self._saved or ([{}] * len(loaders), size), None
            pairs = zip(loaders, states, strict=True)
            stand_ins = self._passes = [_Passes(one, at or None, (was, size)) for one, at in pairs]
            self._is_early = self._is_setting_up
        combined.flattened = stand_ins
        try:
            return iterate(combined)
        finally:
            combined.flattened = loaders


def _set_epoch(loader: Any, epoch: int) -> None:
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    for sampler in {id(one): one for one in (getattr(loader, "sampler", None), inner)}.values():
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
