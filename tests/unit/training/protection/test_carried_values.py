"""What a protected loop hands from step to step: gradients, large values and its choice of data."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from regrow.core.common.errors import BadInput
from regrow.training.protection.chosen_data import require_independent
from regrow.training.protection.large_values import LargeValues
from regrow.training.protection.pending_gradients import MAX_HELD_STEPS, PendingGradients


def delays(script, passes):
    """After which passes a step cannot end, if `script` is one pass with two optimizers."""
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    first, second = optimizers = [torch.optim.SGD([one], 0.01) for one in weights]
    pending, found = PendingGradients(optimizers), []
    for number in range(passes):
        script(number, first, second, lambda: (weights[0] * weights[1]).sum().backward())
        found += [number] * pending.delay_step()
    return found


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_a_script_clears_delay_only_its_first_step(to_none):
    def gan(number, *optimizers_and_backward):
        *optimizers, backward = optimizers_and_backward
        for one in optimizers:
            one.zero_grad(to_none)
            backward()
            one.step()

    assert delays(gan, 5) == [0]


def test_no_step_ends_while_a_second_optimizer_accumulates():
    def script(number, first, second, backward):
        first.zero_grad()
        backward()
        first.step()
        if number % 3 == 2:
            second.step()
            second.zero_grad()

    assert delays(script, 7) == [0, 1, 3, 4, 6]


def test_an_optimizer_that_never_steps_delays_the_steps_only_once():
    def script(number, first, second, backward):
        first.zero_grad()
        backward()
        first.step()

    assert delays(script, 3 * MAX_HELD_STEPS) == list(range(MAX_HELD_STEPS))


def test_gradients_that_outlast_every_step_are_refused():
    def script(number, first, second, backward):
        for one in (first, second):
            backward()
            one.step()
            one.zero_grad()

    with pytest.raises(BadInput, match="zero_grad before the backward pass"):
        delays(script, 2 * MAX_HELD_STEPS)


def test_a_growing_list_is_encoded_once_and_refused_past_its_limit():
    large, items = LargeValues(), [torch.zeros(2**21)]
    [first] = large.encode("train/outputs", items)
    items.append(torch.ones(2))
    assert large.encode("train/outputs", items)[0] is first
    with pytest.raises(BadInput, match=r"`outputs` .* 40\.0 MiB. At most 32 MiB"):
        large.encode("train/outputs", [*items, torch.zeros(2**23)])
    with pytest.raises(BadInput, match=r"`hidden` .* At most 4 MiB"):
        large.encode("train/hidden", (items[0], items[0]))


class Guard:
    """Checks a loop as `guard.loop` does under `regrow run`."""

    def __init__(self, model):
        self.optimizers, self.state = [torch.optim.SGD(model.parameters())], {}

    def loop(self, iterable):
        require_independent(iterable, [sys._getframe(1)], self.optimizers)
        return ()


def mined(guard, model, x):
    scores = model(x)[:, 0]
    loader = DataLoader(Subset(x, scores.argsort().tolist()))
    for _ in guard.loop(loader):
        pass


def labelled(guard, model, x):
    labels = model(x).detach()
    for _ in guard.loop(DataLoader(TensorDataset(x, labels))):
        pass


def validated(guard, model, x):
    score = model(x).sum()
    loader = DataLoader(x, model.out_features, sampler=WeightedRandomSampler([1, 1], 2))
    for _ in guard.loop(loader):
        score += 1


def kept(guard, model, x):
    guard.state["order"] = model(x)[:, 0].argsort().tolist()
    for _ in guard.loop(DataLoader(Subset(x, guard.state["order"]))):
        pass


@pytest.mark.parametrize("script", [mined, labelled, validated, kept])
def test_only_data_that_a_resume_would_choose_with_later_weights_is_refused(script):
    guard = Guard(model := torch.nn.Linear(2, 1))
    if script in (mined, labelled):
        with pytest.raises(BadInput, match="is computed with the model"):
            script(guard, model, torch.randn(2, 2))
    else:
        assert script(guard, model, torch.randn(2, 2)) is None
