import dataclasses
import enum
import json
import random
import sys
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from harness import assert_same
from regrow.training.frameworks.common.changed_attributes import ChangedAttributes
from regrow.training.frameworks.common.position_values import ValueEncoder, read_value
from regrow.training.frameworks.common.records import is_the_scripts
from regrow.training.frameworks.common.script_globals import track_globals


class Meter:
    def __init__(self):
        self.total = 0.0


class Owner:
    def __init__(self, patience=3):
        self.patience, self.count, self.is_open = patience, 0, False
        self.rows, self.mean, self.order = [], torch.zeros(3), np.arange(10_000)
        self.meter, self.random = Meter(), random.Random(0)


def tracked(owner, max_bytes=2**20):
    attributes = ChangedAttributes("attributes", max_bytes)
    attributes.track("owner", owner)
    return attributes


def restored(position, **settings):
    attributes = tracked(owner := Owner(**settings))
    attributes.load(json.loads(json.dumps(position)))
    return owner, attributes


def test_what_has_changed_survives_two_restarts_and_an_edited_setting_stands():
    attributes = tracked(owner := Owner())
    owner.count, owner.best = 4, float("inf")
    owner.rows += [torch.ones(2), {"loss": 0.5}]
    owner.mean.data.add_(1)
    owner.meter.total += 2.5
    np.random.default_rng(0).shuffle(owner.order)
    owner.random.random()

    again, _ = restored(restored(attributes.save())[1].save(), patience=9)

    assert (again.patience, again.count, again.best, again.meter.total) == (9, 4, owner.best, 2.5)
    assert_same([again.rows, again.mean, again.order], [owner.rows, owner.mean, owner.order])
    assert again.random.random() == owner.random.random()


def test_a_list_that_was_changed_in_place_keeps_its_identity():
    attributes = tracked(owner := Owner())
    owner.rows.append(1)
    fresh = tracked(again := Owner())
    alias = again.rows
    fresh.load(attributes.save())
    assert alias == [1]


def test_an_open_file_and_the_flag_that_says_so_are_left_to_the_set_up(tmp_path):
    attributes = tracked(owner := Owner())
    with (tmp_path / "log").open("w") as owner.file:
        owner.is_open, owner.count = True, 1
        again, _ = restored(attributes.save())
    assert (hasattr(again, "file"), again.is_open, again.count) == (False, False, 1)


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


class Score(NamedTuple):
    step: int
    phase: Phase


@dataclasses.dataclass(frozen=True)
class Best:
    score: Score
    losses: list


def test_the_script_s_own_objects_are_restored_also_if_training_has_made_them():
    attributes = tracked(owner := Owner())
    owner.meter, owner.phase = Meter(), Phase.MAIN
    owner.rows.append(Best(Score(3, Phase.WARM), [0.5]))
    attributes.save()
    owner.meter.total += 1.5
    again, attributes = restored(attributes.save())
    again.meter.total += 1
    again, attributes = restored(attributes.save())
    assert (again.meter.total, again.phase, again.rows) == (2.5, Phase.MAIN, owner.rows)
    assert again.rows[0].score.phase is Phase.WARM
    assert not attributes.warnings(lambda _: False)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Staged(Owner):
    def __init__(self):
        super().__init__()
        self.stages, self.slotted = [Meter(), Meter()], Slotted()
        self.stage, self.holder = self.stages[0], (self.slotted,)


def test_objects_that_several_attributes_hold_stay_one_object():
    attributes = tracked(owner := Staged())
    owner.stage, owner.slotted.count = owner.stages[1], 2
    owner.history, owner.meter = [], Meter()
    owner.history.append(owner.meter)
    owner.progress = SimpleNamespace(meters=[owner.meter], owner=owner)
    attributes.save()
    owner.history.append(Slotted(5))
    owner.meter.total = torch.eye(2)
    owner.by_phase = defaultdict(Meter, {Phase.MAIN: owner.meter})
    later = tracked(again := Staged())
    later.load(json.loads(json.dumps(attributes.save())))
    assert again.stage is again.stages[1]
    assert again.progress.owner is again
    assert again.holder[0] is again.slotted
    assert (again.slotted.count, again.history[1].count) == (2, 5)
    assert again.meter is again.history[0] is again.progress.meters[0] is again.by_phase[Phase.MAIN]
    assert_same(again.meter.total, torch.eye(2))
    assert again.by_phase[Phase.WARM].total == 0
    assert not attributes.warnings(lambda _: False)


def test_each_closure_of_one_function_is_restored_also_from_an_attribute():
    def counter():
        count = 0

        def add(amount):
            nonlocal count
            return (count := count + amount)

        return add

    def script():
        hooks = SimpleNamespace(first=counter(), second=counter())
        track_globals(attributes := ChangedAttributes("attributes", 2**20), [hooks])
        return hooks, attributes

    (hooks, attributes), (again, later) = script(), script()
    hooks.first(3), hooks.second(4)
    later.load(json.loads(json.dumps(attributes.save())))
    assert (again.first(0), again.second(0)) == (3, 4)


def test_a_new_object_that_holds_no_plain_data_is_named():
    attributes = tracked(owner := Owner())
    owner.meter, owner.is_open = Meter(), True
    owner.meter.total = sys.stdout
    assert not restored(attributes.save())[0].is_open
    assert ["`owner.meter`" in one for one in attributes.warnings(lambda _: False)] == [True]


def test_a_closure_variable_that_a_hook_assigns_is_restored():
    def script():
        best = 9.0

        class Hook:
            def on_step(self, loss):
                nonlocal best
                best = min(best, loss)

        track_globals(attributes := ChangedAttributes("attributes", 2**20), [hook := Hook()])
        return hook, attributes, lambda: best

    (hook, attributes, _), (_, later, best) = script(), script()
    hook.on_step(0.25)
    later.load(json.loads(json.dumps(attributes.save())))
    assert best() == 0.25


def test_a_value_that_is_too_large_is_named():
    attributes = tracked(owner := Owner(), max_bytes=100)
    owner.mean = torch.ones(26)
    assert attributes.save() == {"attributes": []}
    assert attributes.too_large == {"owner.mean"}


@pytest.mark.parametrize("length", [1, 2, 7, 64, 65, 200])
def test_a_list_that_grows_by_one_item_keeps_its_other_chunks(length):
    encoder, items = ValueEncoder("key"), [torch.tensor(one) for one in range(length)]
    before = encoder.entries(items[:-1])
    after = encoder.entries(items)
    assert read_value(after, "key") == items
    assert len([key for key in after.keys() - {"key"} if after[key] is not before.get(key)]) == 1


@pytest.mark.parametrize(("name", "is_own"), [("transformers.trainer", False), ("my.train", True)])
def test_a_framework_that_is_installed_from_a_clone_is_not_the_script(monkeypatch, name, is_own):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__="/home/user/src/trainer.py"))
    assert is_the_scripts(type("Trainer", (), {"__module__": name})) == is_own
