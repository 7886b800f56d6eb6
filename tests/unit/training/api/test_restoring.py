"""A function is entered again with the state of its last step, as after a fault or in a new run."""

import copy
import dataclasses
import itertools
import json
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler as schedulers
from tqdm import tqdm

from harness import FIXTURES, assert_same, on_ranks
from reentry import (
    CPU,
    SAMPLES,
    Fault,
    Keeping,
    as_new_run,
    basics,
    check_on_two_ranks,
    enter,
    learn,
    state_after,
)
from regrow.core.common.errors import BadInput
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.checkpoint.restore_sources import ReplicaSource
from regrow.training.distributed.process_group import start_unsupervised
from regrow.training.runtime.session import Session
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata


@pytest.fixture
def _group():
    start_unsupervised(CPU)
    yield
    dist.destroy_process_group()


class Warming(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("gain", torch.ones(()), persistent=False)
        self.config, self.cache = SimpleNamespace(offset=0.0), None

    def forward(self, x):
        self.activation = super().forward(x)
        return self.activation * self.gain + self.config.offset


def changes_the_model(run):
    model, optimizer, given = basics(
        run, nn.Sequential(Warming(), nn.BatchNorm1d(4), nn.Dropout(0.1))
    )
    model[0].bias.requires_grad_(False)
    for step in run.steps(8, **given):
        if step.number == 2:
            model[0].bias.requires_grad_(True)
            model[1].eval()
            model[2].p, model[0].config.offset = 0.5, 0.3
            model[0].gain.data.mul_(0.5)
        learn(step, model, optimizer)
    return model.state_dict()


def adds_groups(run):
    model, _, given = basics(run, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    first, second = (torch.optim.Adam([layer.weight], 0.1) for layer in model)
    group = first.param_groups[0]
    for step in run.steps(8, **given | {"optimizer": first}):
        if step.number == 2:
            first.add_param_group({"params": [model[0].bias], "lr": 0.01})
            second.param_groups[0]["params"].append(model[1].bias)
        group["lr"] *= 0.9
        learn(step, model, first)
        second.step()
    return model.state_dict()


def trains_a_head(run):
    model, _, given = basics(run)
    head = nn.Linear(4, 4)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.1)
    for step in run.steps(8, **given | {"optimizer": optimizer}):
        head.zero_grad()
        learn(step, lambda x: head(model(x)), optimizer)
    return model.state_dict(), head.state_dict()


def carries_variables(run):
    model, optimizer, given = basics(run)
    steps = run.steps(8, **given)
    lr, factor, recent, best = 0.1, 1.0, [], None
    schedule = schedulers.LambdaLR(optimizer, lambda _: factor)
    for step in tqdm(steps, disable=True):
        lr = lr * 0.5 if len(recent) > 1 and recent[-1] > recent[0] / 2 else lr
        optimizer.param_groups[0]["weight_decay"] = lr
        learn(step, model, optimizer)
        recent.append(step.loss)
        factor *= 0.8
        schedule.step()
        if step.number == 2:
            best = copy.deepcopy(model)
    model[0].load_state_dict(best[0].state_dict())
    return model.state_dict(), lr, optimizer.param_groups[0]["lr"]


def counts_in_a_closure(run):
    model, optimizer, given = basics(run)
    calls, generator = 0, None

    def warm_up():
        nonlocal calls
        calls += 1
        optimizer.param_groups[0]["lr"] = calls / 100

    for step in run.steps(8, **given):
        warm_up()
        if generator is None:
            generator = np.random.default_rng(step.number)
        learn(step, model, optimizer, generator.normal())
    return model.state_dict()


class Trainer:
    def __init__(self, run):
        self.model, self.optimizer, self.given = basics(run)
        self.schedule = schedulers.StepLR(self.optimizer, 2, 0.5)
        self.average = {name: one.clone() for name, one in self.model.named_parameters()}
        self.target, self.dice = copy.deepcopy(self.model), random.Random(0)
        self.legacy, self.seen = np.random.RandomState(0), 0

    @torch.no_grad()
    def follow(self):
        for name, one in self.model.named_parameters():
            self.average[name] = 0.9 * self.average[name] + 0.1 * one
            self.target.get_parameter(name).data.lerp_(one, 0.1)

    def fit(self, run):
        for step in run.steps(8, **self.given):
            self.seen += 1
            shift = self.dice.random() + self.legacy.rand() + 1 / self.seen
            learn(step, self.model, self.optimizer, shift)
            self.schedule.step()
            self.follow()
        return self.model.state_dict(), self.average, self.target.state_dict()


def keeps_attributes(run):
    return Trainer(run).fit(run)


def learns_a_temperature(run):
    model, _, given = basics(run)
    scale = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale], 0.1)
    for step in run.steps(8, **given | {"optimizer": optimizer}):
        learn(step, lambda x: model(x) * scale, optimizer)
    return model.state_dict(), scale


def returns_its_best_weights(run):
    model, optimizer, given = basics(run)
    best = None
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if step.number == 2:
            best = {name: one.clone() for name, one in model.state_dict().items()}
    return best


@dataclasses.dataclass(slots=True)
class Seen:
    samples: int = 0


def changes_a_class_and_slots(run):
    class Settings:
        lr = 0.1

    model, optimizer, given = basics(run)
    seen = Seen()
    for step in run.steps(8, **given):
        Settings.lr *= 0.9
        seen.samples += 8
        optimizer.param_groups[0]["lr"] = Settings.lr / seen.samples
        learn(step, model, optimizer)
    return model.state_dict()


SCRIPTS = [
    learns_a_temperature,
    returns_its_best_weights,
    changes_a_class_and_slots,
    changes_the_model,
    adds_groups,
    trains_a_head,
    carries_variables,
    counts_in_a_closure,
    keeps_attributes,
]


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize("script", SCRIPTS)
def test_two_recoveries_or_a_new_run_give_the_undisturbed_result(script):
    expected = enter(script, Session())
    with pytest.raises(Fault):
        enter(script, second := Keeping(ReplicaSource(state_after(script, 3)), fail_after=5))
    assert_same(enter(script, Keeping(ReplicaSource(copy.deepcopy(second.kept)))), expected)
    assert_same(enter(script, resumed := as_new_run(second.kept)), expected)
    assert resumed.notices == []


@pytest.mark.usefixtures("_group")
def test_what_is_harmless_or_unchanged_is_neither_refused_nor_saved():
    def script(run):
        model, optimizer, given = basics(run)
        teacher, held_out = nn.Linear(4, 4).eval(), itertools.cycle(SAMPLES.split(4))
        last = {}
        losses, running, began, bar = [], 0.0, time.monotonic(), tqdm(disable=True)
        for step in run.steps(8, **given):
            for x in step.micro_batches():
                loss = (model(x) - teacher(x).detach()).square().mean()
                step.backward(loss)
                running += loss.item()
            optimizer.step()
            x = next(held_out)
            loss = model(x).mean()
            losses.append(loss.item())
            bar.update()
            last["model"] = model.state_dict()
            print(running, time.monotonic() - began, optimizer.param_groups[0]["lr"])
            began = time.monotonic()

    saved = state_after(script, 3).metadata.parts["script"]
    assert (saved["changes"], saved["ranks"]) == ({}, [])


@pytest.mark.usefixtures("_group")
def test_a_batch_under_one_condition_twice_and_a_count_for_the_log_are_no_state():
    def script(run, mixup):
        model, optimizer, given = basics(run)
        for at, step in enumerate(run.steps(8, **given)):
            for x in step.micro_batches():
                if mixup:
                    other = x.flip(0)
                loss = model(x).square().mean()
                if mixup:
                    loss = loss + model(other).mean()
                step.backward(loss)
            optimizer.step()
            if at % 2:
                loss = model(SAMPLES).mean()
                print(loss, len(optimizer.state_dict()))

    saved = state_after(script, 3, mixup=True).metadata.parts["script"]
    assert (saved["changes"], saved["ranks"]) == ({}, [])


def warms_up_by_enumerate(run):
    model, optimizer, given = basics(run)
    for at, step in enumerate(run.steps(8, **given)):
        lr = 0.01 * (at + 1)
        for group in optimizer.param_groups:
            group["lr"] = lr
        learn(step, model, optimizer)


def begins_to_average(run):
    model, optimizer, given = basics(run)
    average = None
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if step.number == 7:
            average = torch.optim.swa_utils.AveragedModel(model)
        if average:
            average.update_parameters(model)


def draws_rates(run):
    model, optimizer, given = basics(run)
    rates = (0.1 / number for number in itertools.count(1))
    for step in run.steps(8, **given):
        lr = next(rates)
        optimizer.param_groups[0]["lr"] = lr
        learn(step, model, optimizer)


def remakes_its_schedule(run):
    model, optimizer, given = basics(run)
    schedule = None
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if step.number == 7:
            schedule = schedulers.StepLR(optimizer, 1)
        if schedule:
            schedule.step()


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize(
    ("script", "said"),
    [
        (draws_rates, r"next\(rates\)"),
        (remakes_its_schedule, "`schedule`"),
        (warms_up_by_enumerate, "`at`"),
        (begins_to_average, "`average`"),
    ],
)
def test_what_cannot_be_restored_is_refused_by_name_before_a_step(script, said):
    with pytest.raises(BadInput, match=said):
        enter(script, Keeping(fail_after=1))


def test_each_rank_gets_its_own_generator_back_and_one_rank_s_weights_are_refused():
    on_ranks(2, check_on_two_ranks)


SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "function": lambda optimizer, total: schedulers.LambdaLR(optimizer, lambda s: 1 - s / total),
    "one cycle": lambda o, total: schedulers.OneCycleLR(o, o.defaults["lr"], total_steps=total + 1),
    "warm-up": lambda o, total: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, 1, 2), schedulers.CosineAnnealingLR(o, total - 2)], [2]
    ),
    "none": lambda optimizer, total: None,
}


def scheduled(run, kind, total=6, listed=True, **settings):
    model, optimizer, given = basics(run, **settings)
    schedule = SCHEDULES[kind](optimizer, total)
    state = {"schedule": schedule} if schedule and listed else {}
    for step in run.steps(total, **given, state=state):
        run.state[str(step.number)] = {
            key: optimizer.param_groups[0][key] for key in ("lr", "betas", "weight_decay")
        }
        learn(step, model, optimizer)
        if schedule:
            schedule.step()
    return run.state, optimizer.state[model[0].weight]["step"].item()


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize(
    "change",
    [{"lr": 0.01}, {"total": 12, "listed": False}, {"betas": (0.9, 0.9), "weight_decay": 0.5}],
)
def test_a_changed_setting_wins_in_a_new_run_and_is_told(kind, change):
    saved = state_after(scheduled, 4, kind=kind, listed=change.get("listed", True))
    used, updates = enter(scheduled, session := as_new_run(saved), kind=kind, **change)
    wanted, _ = enter(scheduled, Session(), kind=kind, **change)
    later = [str(number) for number in range(5, change.get("total", 6) + 1)]
    assert_same([used[number] for number in later], [wanted[number] for number in later])
    assert updates == change.get("total", 6)
    assert bool(session.notices) == (kind != "none" or "total" not in change)


@pytest.mark.usefixtures("_group")
def test_a_recovery_keeps_the_saved_rate_though_set_up_follows_the_world_size():
    saved = state_after(scheduled, 4, kind="none")
    assert enter(scheduled, Keeping(ReplicaSource(saved)), kind="none", lr=0.2)[0]["6"]["lr"] == 0.1


@pytest.mark.usefixtures("_group")
def test_a_scaler_s_new_setting_wins_and_its_scale_is_restored():
    def script(run, interval):
        model, _, given = basics(run)
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=interval)
        for step in run.steps(6, **given, scaler=scaler):
            for x in step.micro_batches():
                step.backward(model(x).square().mean())
            scaler.step(given["optimizer"])
            scaler.update()
        return scaler.get_scale()

    assert enter(script, as_new_run(state_after(script, 4, interval=2)), interval=50) == 16


def of_the_fixture(run, first=1):
    """It was saved after step 3."""
    model, _, given = basics(run, nn.Sequential(nn.Linear(4, 1, bias=False), nn.Dropout(0.5)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule, count, dropout = schedulers.ExponentialLR(optimizer, 0.5), torch.zeros(1), 0.5
    for step in run.steps(4, **given | {"optimizer": optimizer}):
        if step.number == first:
            dropout /= 2
        model[1].p = dropout
        learn(step, model, optimizer, count.add_(1))
        schedule.step()
    return optimizer.param_groups[0]["lr"], dropout, count.tolist()


@pytest.mark.usefixtures("_group")
def test_script_format_1_opens_whole_and_a_later_one_is_refused():
    saved = checkpoint_folder.load(FIXTURES / "checkpoint-1-script")
    head = json.loads(saved.metadata.model_dump_json())
    assert enter(of_the_fixture, as_new_run(saved), first=100) == (0.1 / 2**4, 0.25, [4.0])
    head["parts"]["script"]["format"] = 2
    with pytest.raises(BadInput, match="Upgrade"):
        enter(
            of_the_fixture,
            as_new_run(Snapshot(SnapshotMetadata.model_validate(head), saved.tensors)),
        )
