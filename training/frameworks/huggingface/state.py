"""What a Trainer and its callbacks hold besides the model, the optimizer and the data's place."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from regrow.core.common.errors import BadInput
from regrow.training.cursors.idle_loaders import IdleLoaders
from regrow.training.discovery.change_codec import MAX_INLINE_BYTES
from regrow.training.frameworks.common.changed_attributes import ChangedAttributes
from regrow.training.frameworks.common.held_objects import (
    LargeAttributes,
    holder_of,
    stateful_attributes,
)
from regrow.training.frameworks.common.position_values import Position, ValueEncoder, read_value
from regrow.training.frameworks.common.script_globals import track_globals
from regrow.training.state.flat_values import prefixed, under

_OF_THE_RANK = {"is_local_process_zero", "is_world_process_zero"}
_OF_THE_SCRIPT = {
    *("max_steps", "num_train_epochs", "train_batch_size"),
    *("logging_steps", "eval_steps", "save_steps"),
}
# The Trainer's sums for its logs. Not all releases have all of them.
_COUNTERS = (
    *("_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)
_SAVED_ELSEWHERE = {
    *_COUNTERS,
    *("_tr_loss", "current_flos", "current_gradient_accumulation_steps", "_eval_dataloaders"),
    *("train_dataset", "eval_dataset", "data_collator", "processing_class", "args"),
    *("model", "model_wrapped", "optimizer", "lr_scheduler", "state", "control"),
}
_SET_BY_REGROW = {
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("eval_on_start", "ignore_data_skip"),
}


class TrainerProgress:
    """The `TrainerState`, the sums behind the logs, and the attributes that training changes."""

    def __init__(self, trainer: Any) -> None:
        """Make it before the callbacks hear that training begins."""
        self._trainer = trainer
        self._encoders: dict[str, ValueEncoder] = {}
        self._callbacks = _named(trainer.callback_handler.callbacks)
        self.attributes = ChangedAttributes("attributes", 16 * MAX_INLINE_BYTES)
        # transformers' own callbacks hold progress bars and clients, or else export their state.
        self.owners = {"trainer": trainer} | {
            name: one
            for name, one in self._callbacks.items()
            if not type(one).__module__.startswith("transformers.")
        }
        self.track_attributes()
        hooked = [*self.owners.values(), *trainer.model.modules()]
        self._globals = track_globals(self.attributes, hooked)
        self._evaluation = IdleLoaders(lambda: _kept_loaders(trainer))
        self._held: dict[int, Any] = {}
        self._warned: set[str] = set()
        self.began = time.time()  # as if there had been no fault
        # This rank's sum of the losses since the last log.
        self.loss: torch.Tensor | float = 0.0

    def track_attributes(self) -> None:
        """Track the objects that the Trainer and its callbacks hold now."""
        trainer = self._trainer
        self.attributes.track("trainer", trainer, _SAVED_ELSEWHERE.__contains__)
        self.attributes.track("args", trainer.args, _SET_BY_REGROW.__contains__)
        for name, one in self.owners.items():
            if one is not trainer:
                self.attributes.track(name, one)

    def save(self) -> Position:
        """Return this rank's values as entries of a position."""
        trainer, position, fields = self._trainer, self.attributes.save(), []
        for name, value in vars(trainer.state).items():
            with suppress(BadInput):  # a callback may keep any object there
                position |= self._entries(f"state.{name}", value)
                fields.append(name)
        counters = {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)}
        exported = {
            name: one.state()["attributes"]
            for name, one in self._callbacks.items()
            if name not in self.owners and hasattr(one, "from_state")
        }
        sums = [float(self.loss), trainer.current_flos, time.time() - self.began]
        for key, value in (("counters", counters), ("exported", exported), ("sums", tuple(sums))):
            position |= self._entries(key, value)
        position |= prefixed("evaluation", self._evaluation.state(()))
        return position | {"state": fields, "evaluated": list(_kept_loaders(trainer))}

    def load_state(self, position: Mapping[str, Any], *, is_new_run: bool) -> None:
        """Restore the `TrainerState`. A later run keeps its script's limits and intervals."""
        kept = _OF_THE_RANK | _OF_THE_SCRIPT if is_new_run else _OF_THE_RANK
        state = self._trainer.state
        callbacks = state.stateful_callbacks
        for name in set(position["state"]) - kept:
            setattr(state, name, read_value(position, f"state.{name}"))
        # The Trainer looks each callback up as it saves, and a later run may have added one.
        state.stateful_callbacks = callbacks | state.stateful_callbacks
        for name, value in read_value(position, "counters").items():
            setattr(self._trainer, name, value)

    def load_rest(self, positions: Sequence[Mapping[str, Any]], rank: int, size: int) -> None:
        """Restore the attributes and the sums, for a rank among `size`."""
        position = positions[rank if rank < len(positions) else 0]
        self.attributes.load(position)
        for name, attributes in read_value(position, "exported").items():
            if name in self._callbacks:
                vars(self._callbacks[name]).update(attributes)
        loss, flos, seconds = read_value(position, "sums")
        if size != len(positions):  # the logs take the ranks' mean loss, and their total work
            losses, work, _ = zip(*(read_value(one, "sums") for one in positions), strict=True)
            loss, flos = sum(losses) / len(losses), 0 if rank else sum(work)
        self.loss, self._trainer.current_flos, self.began = loss, flos, time.time() - seconds

    def held_objects(self) -> dict[str, Any]:
        """Return what the callbacks and a subclass hold that the protector must save, by name."""
        trainer, attributes = self._trainer, self.attributes
        own = [trainer.model_wrapped, *trainer.model.modules()]
        own += [trainer.optimizer, trainer.optimizer.optimizer, trainer.lr_scheduler]
        holder = holder_of(self.owners, own, _SAVED_ELSEWHERE)
        self._held = {id(one): one for one in [*own, *vars(holder).values()]}
        # What is large in a subclass, such as the completions that it has sampled, is a rank's own.
        callbacks = {name: one for name, one in self.owners.items() if one is not trainer}
        owners = callbacks | self._globals
        large = LargeAttributes(owners, lambda: attributes.too_large, trainer.args.device)
        return {"held": holder, "callbacks": large}

    def new_warnings(self) -> list[str]:
        """Name, once each, what has changed in training and cannot be restored."""
        stateful = stateful_attributes(self.owners, _SAVED_ELSEWHERE)
        texts = {
            f"`{path}` was made during training, so it is lost in a fault. Make it in __init__ or "
            "on_train_begin, or keep its state_dict() instead"
            for path, value in stateful
            if id(value) not in self._held
        }
        texts |= self.attributes.warnings(lambda path: not path.startswith("trainer."))
        new, self._warned = sorted(texts - self._warned), self._warned | texts
        return new

    def forget_lost_best(self, notice: Callable[[str], None]) -> None:
        """As the Trainer's own resume does, which would otherwise fail at training's end."""
        state = self._trainer.state
        if (best := state.best_model_checkpoint) and not Path(best).is_dir():
            notice(f"the Trainer's best checkpoint so far, {best}, is gone or on another node")
            state.best_model_checkpoint = None

    def add_loss_to_total(self) -> None:
        """Do for the restored losses what the Trainer does for its own when training ends."""
        self._trainer._total_loss_scalar += self.loss

    def load_evaluation(self, position: Mapping[str, Any], *, is_resized: bool) -> None:
        """Make the evaluation loaders that the Trainer had kept, as its passes had left them."""
        for key in position["evaluated"]:
            self._trainer.get_eval_dataloader(None if key == "eval" else key)
        self._evaluation.restore(under("evaluation", position), (), is_resized=is_resized)

    def has_stopped_early(self) -> bool:
        """Whether an `EarlyStoppingCallback` has run out of patience."""
        return any(
            one.early_stopping_patience_counter >= one.early_stopping_patience
            for one in self._callbacks.values()
            if hasattr(one, "early_stopping_patience_counter")
        )

    def _entries(self, key: str, value: Any) -> Position:
        if key not in self._encoders:
            self._encoders[key] = ValueEncoder(key)
        return self._encoders[key].entries(value)


def _kept_loaders(trainer: Any) -> Mapping[str, Any]:
    """The Trainer keeps an evaluation loader only if it has persistent workers."""
    return getattr(trainer, "_eval_dataloaders", {})


def _named(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Name each callback by its class, so that a later run may add and remove others."""
    counts, named = Counter[str](), {}
    for one in callbacks:
        counts[name := type(one).__name__] += 1
        named[name if counts[name] == 1 else f"{name}-{counts[name]}"] = one
    return named
