"""What a loop replaces, draws or keeps by rank is restored, or refused by name."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import by_rank
from harness import assert_same, on_ranks
from reentry import CPU, SAMPLES, Fault, Keeping, basics, enter, learn, state_after
from regrow.core.common.errors import BadInput
from regrow.training.checkpoint.restore_sources import ReplicaSource
from regrow.training.distributed.process_group import start_unsupervised
from regrow.training.runtime.session import Session


@pytest.fixture
def _group():
    start_unsupervised(CPU)
    yield
    dist.destroy_process_group()


def replaces(run, make):
    model, optimizer, given = basics(run)
    criterion = nn.MSELoss()
    for step in run.steps(8, **given):
        if step.number == 2:
            criterion = make()
            model[2] = nn.LeakyReLU(0.3)
        for x in step.micro_batches():
            step.backward(criterion(model(x), x))
        optimizer.step()
    return model.state_dict()


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize("make", [lambda: nn.HuberLoss(delta=0.1), lambda: nn.functional.l1_loss])
def test_a_replaced_loss_and_layer_come_through_two_recoveries(make):
    second = Keeping(ReplicaSource(state_after(replaces, 3, make=make)), fail_after=5)
    with pytest.raises(Fault):
        enter(replaces, second, make=make)
    healed = enter(replaces, Keeping(ReplicaSource(copy.deepcopy(second.kept))), make=make)
    assert_same(healed, enter(replaces, Session(), make=make))


def adds_a_hook(run):
    model, optimizer, given = basics(run)
    for step in run.steps(8, **given):
        if step.number == 7:
            model[0].register_forward_hook(lambda *call: call[2] * 2)
        learn(step, model, optimizer)


def adds_a_layer(run):
    model, optimizer, given = basics(run)
    for step in run.steps(8, **given):
        if step.number == 7:
            model[2] = nn.Linear(4, 4)
        learn(step, model, optimizer)


def changes_in_a_helper(run, change):
    model, optimizer, given = basics(run)
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        change(model)


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize(
    ("script", "options", "said"),
    [
        (adds_a_hook, {}, r"hook of `model\[0\]`"),
        (adds_a_layer, {}, r"`model\[2\]` \(Linear\)"),
        (changes_in_a_helper, {"change": lambda m: m.append(nn.Linear(4, 4))}, "`model.3`"),
        (
            changes_in_a_helper,
            {"change": lambda m: m[0].bias.register_hook(lambda g: -g)},
            "0.bias",
        ),
        (replaces, {"make": lambda: lambda a, b: torch.dist(a, b)}, "`criterion`"),
    ],
)
def test_what_cannot_be_made_again_is_refused_by_name(script, options, said):
    with pytest.raises(BadInput, match=said):
        enter(script, Keeping(fail_after=2), **options)


def draws_in_a_helper(run):
    model, optimizer, given = basics(run)
    extra = itertools.cycle(SAMPLES.split(4))

    def draw():
        batch = next(extra)
        return batch * 2

    for step in run.steps(2, **given):
        learn(step, model, optimizer, draw())


def validates_in_a_helper(run, path):
    model, optimizer, given = basics(run)
    held_out = itertools.cycle(SAMPLES.split(4))

    def validate():
        return model(next(held_out)).mean().item()

    for step in run.steps(2, **given):
        learn(step, model, optimizer)
        if (score := validate()) < 99:
            torch.save([score, optimizer.state_dict()], path)


@pytest.mark.usefixtures("_group")
def test_an_iterator_in_a_helper_is_refused_only_if_it_feeds_the_training(tmp_path):
    with pytest.raises(BadInput, match=r"next\(extra\)"):
        enter(draws_in_a_helper, Keeping(fail_after=1))
    enter(validates_in_a_helper, Keeping(), path=tmp_path / "best.pt")
    assert (tmp_path / "best.pt").exists()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = itertools.cycle(SAMPLES)

    def forward(self):
        return next(self.noise)


class Shifting:
    def __init__(self):
        self.inner = Noisy()

    def __call__(self):
        return self.inner() * 2


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize("kind", [Noisy, Shifting])
def test_an_iterator_in_a_called_object_is_refused(kind):
    def script(run):
        model, optimizer, given = basics(run)
        draw = kind()
        for step in run.steps(2, **given):
            learn(step, model, optimizer, draw())

    with pytest.raises(BadInput, match=r"next\(self.noise\)"):
        enter(script, Keeping(fail_after=1))


class Teacher:
    def __init__(self, held):
        self.held = held

    def shift(self):
        return self.held.bias.detach() if isinstance(self.held, nn.Module) else self.held[:4]


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: torch.rand(2**15)])
def test_a_replaced_object_with_weights_is_restored_or_refused(make):
    def script(run):
        model, optimizer, given = basics(run)
        teacher = Teacher(make())
        for step in run.steps(6, **given):
            if step.number == 2:
                teacher = Teacher(make())
            learn(step, model, optimizer, teacher.shift())
        return model.state_dict()

    if isinstance(make(), nn.Module):
        with pytest.raises(BadInput, match="`teacher`"):
            state_after(script, 3)
    else:
        assert_same(
            enter(script, Keeping(ReplicaSource(state_after(script, 3)))), enter(script, Session())
        )


def test_what_differs_by_rank_comes_back_to_its_rank_or_is_refused():
    on_ranks(2, by_rank.check)


@pytest.mark.usefixtures("_group")
@pytest.mark.parametrize("updates", [True, False])
def test_a_zip_that_leaves_a_pass_unfinished_is_told_its_fix(updates):
    def script(run):
        model, optimizer, given = basics(run)
        for step in run.steps(2, **given):
            for old, x in zip([1, 2], step.micro_batches(), strict=False):
                step.backward(model(x).mean() * old)
            if updates:
                optimizer.step()

    with pytest.raises(RuntimeError, match=r"zip\(step.micro_batches\(\), other\)"):
        enter(script, Session())


@pytest.mark.usefixtures("_group")
def test_an_iterator_many_calls_deep_is_refused():
    def deeper(inner):
        return lambda: inner() + 1

    def script(run):
        model, optimizer, given = basics(run)
        draw = deeper(deeper(deeper(deeper(deeper(Shifting())))))
        for step in run.steps(2, **given):
            learn(step, model, optimizer, draw())

    with pytest.raises(BadInput, match=r"next\(self.noise\)"):
        enter(script, Keeping(fail_after=1))


@pytest.mark.usefixtures("_group")
def test_a_library_s_object_with_no_state_dict_is_restored():
    def script(run):
        model, optimizer, given = basics(run)
        noise = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
        mixing = torch.distributions.Beta(1.0, 1.0)  # it keeps its numbers in an inner object
        for step in run.steps(6, **given):
            noise.scale = noise.scale * 0.5
            mixing._dirichlet.concentration = mixing._dirichlet.concentration + 1
            learn(step, model, optimizer, noise.sample() * mixing.sample())
        return model.state_dict()

    assert_same(
        enter(script, Keeping(ReplicaSource(state_after(script, 3)))), enter(script, Session())
    )


@pytest.mark.usefixtures("_group")
def test_a_seeded_collator_keeps_its_generator_in_another_process(monkeypatch):
    from transformers import BertTokenizer, DataCollatorForLanguageModeling

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(words)})

    def script(run):
        model, optimizer, given = basics(run)
        collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
        for step in run.steps(6, **given):
            learn(step, model, optimizer, collate([[5, 6, 7, 8]])["input_ids"][0] / 8)
        return model.state_dict()

    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        saved = state_after(script, 3)
    assert_same(enter(script, Keeping(ReplicaSource(saved))), enter(script, Session()))
