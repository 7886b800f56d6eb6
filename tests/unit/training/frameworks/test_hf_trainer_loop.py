"""The Trainer's adapter takes up each step of a run, and ends as that run did without it.

The engine is replaced by a record of the steps, so that every step can be tried in one process.
"""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from harness import assert_same
from regrow.core.common.errors import BadInput
from regrow.training.frameworks.huggingface import adapter, own_checkpoints
from regrow.training.frameworks.huggingface.batch import GlobalBatch
from regrow.training.protection.protector import Protector
from regrow.training.util import seeds

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")
CPU = torch.device("cpu")


class Record:
    """Stands in for the `Protector` of a job that was restored to the step `saved`."""

    rank, world_size, saved_world_size = 0, 1, 1

    def __init__(self, saved=None, *, is_new_run=False):
        self.saved, self.is_new_run, self.ended, self.notices = saved, is_new_run, [], []
        self.step, self.position = (saved.step, saved.position) if saved else (0, None)
        self.positions, self.is_finished = [self.position], bool(saved and saved.last)
        self.notice, self.log = self.notices.append, lambda _: None

    def restore(self, objects, *, total, max_world_size):
        self.objects, self.max_world_size = objects, max_world_size
        for name, state in self.saved.states.items() if self.saved else ():
            objects[name].load_state_dict(copy.deepcopy(state))

    def resume(self):
        if self.saved:
            seeds.restore_encoded(self.saved.rng, CPU)

    def end_step(self, position, *, step, last):
        states = {name: copy.deepcopy(one.state_dict()) for name, one in self.objects.items()}
        position, rng = json.loads(json.dumps(position)), seeds.RngState(CPU).encoded()
        self.ended.append(
            SimpleNamespace(step=step, last=last, position=position, states=states, rng=rng)
        )
        self.step = step


@pytest.fixture
def protect(monkeypatch):
    """Patches the Trainer, and returns a function that names the next call's protector."""
    module, utils = transformers.trainer, transformers.trainer_utils
    monkeypatch.setattr(Trainer, "train", Trainer.train)
    for one in (module, utils):
        monkeypatch.setattr(one, "get_last_checkpoint", utils.get_last_checkpoint)
    adapter.patch(module)
    own_checkpoints.patch(utils)

    def use(record):
        monkeypatch.setattr(Protector, "attach", lambda _: record)
        return record

    use(None)
    return use


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x)[:, 0], labels)}


class Samples:
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return {"x": torch.randn(2) + index / 10, "labels": torch.tensor(index / 10)}


class Stream(IterableDataset):
    def __iter__(self):
        return (Samples()[index] for index in range(12))


class Counts(TrainerCallback):
    def __init__(self, cuts_epochs=False):
        self.cuts_epochs, self.epochs, self.events = cuts_epochs, 0, []
        self.large = {"average": torch.zeros(2**19)}

    def on_epoch_begin(self, args, state, control, optimizer, **_):
        self.epochs += 1
        self.noise = torch.rand(()).item()
        optimizer.param_groups[0]["eps"] *= 10

    def on_step_end(self, args, state, control, **_):
        self.large["average"] += self.noise
        control.should_epoch_stop = self.cuts_epochs and state.global_step % 2 == 0

    def on_evaluate(self, args, state, control, metrics, **_):
        self.events.append((state.global_step, metrics["eval_loss"]))


class OwnLoader(Trainer):
    """A subclass with a plain loader, and with a count of its own in its logs."""

    batches = 0

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, batch_size=2, shuffle=True)

    def training_step(self, *args):
        self.batches += 1
        return super().training_step(*args)

    def log(self, logs, *args):
        super().log(logs | {"batches": self.batches}, *args)


def train(*, kind=Trainer, data=Samples, cuts_epochs=False, patience=None, resume=None, **flags):
    flags = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "learning_rate": 0.05,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
    } | flags
    arguments = TrainingArguments("out", use_cpu=True, disable_tqdm=True, report_to=[], **flags)
    torch.manual_seed(0)
    model, counts = Net(), Counts(cuts_epochs)
    callbacks = [counts, *([EarlyStoppingCallback(patience)] if patience else [])]
    trainer = kind(model, arguments, None, data(), Samples(), callbacks=callbacks)
    trainer.train(resume)
    history = [
        {key: one for key, one in entry.items() if not key.endswith(("runtime", "second"))}
        for entry in trainer.state.log_history
    ]
    tensors = model.state_dict() | counts.large
    return tensors, {"history": history, "epochs": counts.epochs, "events": counts.events}


def assert_equal(result, expected):
    assert result[1] == expected[1]
    assert_same(result[0], expected[0])


BEST = {"save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
SET_UPS = {
    "epochs": {"eval_on_start": True, "ignore_data_skip": True},
    "steps": {"max_steps": 5, "logging_strategy": "epoch"},
    "stream": {"data": Stream, "max_steps": 5},
    "cut epochs": {"cuts_epochs": True, "num_train_epochs": 3},
    "subclass": {"kind": OwnLoader},
    "plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"},
    "early stop": {"patience": 2, "max_steps": 50, "load_best_model_at_end": True, **BEST},
}


@pytest.mark.parametrize("flags", SET_UPS.values(), ids=SET_UPS)
def test_a_restart_after_any_step_ends_as_the_plain_trainer_does(protect, flags):
    plain = train(**flags)
    ended = protect(Record()).ended
    assert_equal(train(**flags), plain)
    assert [one.step for one in ended] == list(range(1, plain[1]["history"][-1]["step"] + 1))
    assert [one.last for one in ended[-2:]] == [False, True]
    assert len(ended) < 50
    for saved in ended:
        again = protect(Record(saved)).ended
        assert_equal(train(resume=True, **flags), plain)
        assert len(again) == len(ended) - saved.step


@pytest.mark.parametrize("first", [3, 4], ids=["at an epoch's end", "inside an epoch"])
def test_a_later_run_with_more_steps_goes_on_where_the_first_ended(protect, first):
    flags = {"lr_scheduler_type": "constant", "eval_strategy": "no", "logging_steps": 1}
    plain = train(max_steps=8, **flags)
    ended = protect(Record()).ended
    train(max_steps=first, **flags)
    protect(Record(ended[-1], is_new_run=True))
    result = train(max_steps=8, **flags)
    assert result[1] == plain[1]
    assert_same(result[0], plain[0])


def test_the_script_s_own_checkpoint_is_used_until_regrow_has_a_step(protect):
    flags = {"save_strategy": "steps", "save_steps": 1}
    train(**flags)
    plain = train(resume="out/checkpoint-1", **flags)
    record = protect(Record())
    assert_equal(train(resume="out/checkpoint-1", **flags), plain)
    assert ([one.step for one in record.ended], record.max_world_size) == ([2, 3, 4, 5, 6], 3)
    protect(Record(record.ended[0]))
    assert_equal(train(resume="out/checkpoint-1", **flags), plain)


@pytest.mark.parametrize(
    ("flags", "largest"),
    [
        ({}, 3),
        ({"dataloader_drop_last": True, "gradient_accumulation_steps": 4}, 2),
        ({"data": Stream}, None),
        ({"kind": OwnLoader}, None),
    ],
)
def test_only_sizes_that_keep_the_steps_are_declared(protect, flags, largest):
    record = protect(Record())
    train(max_steps=1, **flags)
    assert record.max_world_size == largest


def test_the_global_batch_stays_unless_a_later_run_s_script_changes_it():
    def batch(size, per_device, accumulation, saved=None, *, is_new_run=False):
        args = SimpleNamespace(
            per_device_train_batch_size=per_device, gradient_accumulation_steps=accumulation
        )
        return GlobalBatch(args, size, saved, is_new_run=is_new_run)

    saved = batch(2, 4, 3).save()
    assert batch(3, 4, 3, saved).accumulation == 2
    assert batch(6, 4, 3, saved, is_new_run=True).accumulation == 1
    assert batch(1, 8, 3, saved).samples == 24  # a script that divides its batch by the size
    assert batch(2, 4, 6, saved, is_new_run=True).samples == 48
    with pytest.raises(BadInput, match="a number of ranks that divides 6"):
        batch(4, 4, 3, saved, is_new_run=True)


def test_an_unknown_release_resumes_from_the_newest_whole_checkpoint_of_this_job(
    protect, monkeypatch
):
    flags = {"save_strategy": "steps", "save_steps": 1}
    monkeypatch.setattr(adapter, "KNOWN", adapter.KnownReleases((1, 0), (1, 1)))
    notices = []
    monkeypatch.setattr(adapter, "_notify_once", notices.append)
    monkeypatch.setattr(own_checkpoints, "notify", notices.append)

    def start(job):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
        monkeypatch.setattr(own_checkpoints, "_calls", iter([1]))
        notices.clear()
        train(**flags)
        assert f"transformers {transformers.__version__} is outside" in notices[0]
        return notices[1:]

    assert start("first") == []
    shutil.copytree("out/checkpoint-6", "out/checkpoint-900")
    assert start("second") == []
    Path("out/checkpoint-6/trainer_state.json").write_text("{")
    Path("out/checkpoint-5/rng_state.pth").unlink()
    for name in ("4/optimizer.pt", "3/model.safetensors"):
        path = Path(f"out/checkpoint-{name}")
        path.write_bytes(path.read_bytes()[:-9])
    assert start("second") == ["the Trainer resumes from out/checkpoint-2"]
