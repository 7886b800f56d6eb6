import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import audited
import bucketed
import regrow
import trainer
from harness import SCRIPTS, assert_same, on_ranks, read_lines, undisturbed
from regrow.training.state import numerics

SHAPES = {
    "uneven shares and a short last batch": {},
    "more ranks than micro-batches": {"global_batch": 8, "micro_batch": 4},
    "a deep tree": {"global_batch": 27, "micro_batch": 2},
    "mixed precision that overflows": {"amp": True, "global_batch": 8},
    "an uneven stream, and evaluations": {"shards": [9, 0, 31, 14], "evaluate": True},
}


def result_on(world_size, options, folder):
    on_ranks(world_size, trainer.main, json.dumps({**options, "out": str(folder)}))
    return torch.load(folder / "result.pt")


@pytest.mark.parametrize("world_size", [2, 3, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_number_of_ranks_gives_the_bits_of_one_process(world_size, shape, tmp_path):
    assert_same(result_on(world_size, SHAPES[shape], tmp_path), undisturbed(SHAPES[shape]))


TRANSPORTS = pytest.mark.parametrize("tagged", [True, False], ids=["messages", "collectives"])


@TRANSPORTS
def test_buckets_leave_during_the_backward_pass_and_change_no_bit(tagged):
    on_ranks(3, bucketed.main, tagged)


@pytest.mark.extended
@TRANSPORTS
@pytest.mark.parametrize("shape", SHAPES)
def test_small_buckets_give_the_bits_of_one_process(shape, tagged, tmp_path):
    options = json.dumps({**SHAPES[shape], "out": str(tmp_path)})
    on_ranks(2, bucketed.run_trainer, options, tagged)
    assert_same(torch.load(tmp_path / "result.pt"), undisturbed(SHAPES[shape]))


@pytest.mark.extended
def test_a_compiled_model_s_buckets_change_no_bit():
    on_ranks(2, bucketed.compiled)


def test_step_totals_are_summed_through_several_levels():
    on_ranks(4, bucketed.small_sum, 2)


@pytest.mark.parametrize("parts", [1, 2, 3, 7, 40])
def test_ranks_that_share_out_the_looking_miss_no_value(parts):
    values = torch.arange(1.0, 32)
    first, second, third, fourth, fifth = values.split([11, 1, 0, 12, 7])
    tensors = [first, second[0], third, fourth.view(3, 4).t(), fifth.to_sparse()]
    found = [one for part in range(parts) for one in numerics.part_of(tensors, part, parts)]
    assert {x for one in found for x in one.to_dense().flatten().tolist()} == set(values.tolist())


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError):
        assert_same(undisturbed({"seed": 1}), undisturbed({}))


def test_the_mixed_precision_case_does_skip_steps():
    result = undisturbed(SHAPES["mixed precision that overflows"])
    assert 0 < result["optimizer"][0]["step"] < result["values"]["step"]


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if "amp" not in SHAPES[shape]])
def test_ddp_agrees_within_rounding(shape, tmp_path):
    options = {**SHAPES[shape], "ddp": True}
    assert_same(result_on(3, options, tmp_path), undisturbed(options), exact=False)


def test_every_sample_is_used_once_in_each_epoch(tmp_path):
    result_on(3, {"steps": None, "epochs": 2}, tmp_path)
    epochs = [Counter(), Counter()]
    for note in read_lines(tmp_path / "samples.jsonl"):
        epochs[(note["step"] - 1) // 3].update(note["seen"])
    assert epochs == [Counter(range(53))] * 2


@pytest.mark.extended
def test_the_same_script_runs_under_torchrun(tmp_path):
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [SCRIPTS / "trainer.py", json.dumps({"out": str(tmp_path)})]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *flags]
    subprocess.run([*torchrun, *script], check=True)
    assert_same(torch.load(tmp_path / "result.pt"), undisturbed({}))
    assert len({entry["id"] for entry in read_lines(tmp_path / "entries.jsonl")}) == 1


def one_step(model, dataset, backward):
    @regrow.resilient
    def train(run):
        optimizer = torch.optim.AdamW(model.parameters())
        data = run.data(dataset, global_batch=len(dataset), micro_batch=4, shuffle=False)
        for step in run.steps(1, data=data, model=model, optimizer=optimizer):
            for batch in step.micro_batches():
                backward(step, *batch)
        return step.loss

    return train()


def test_token_losses_are_weighted_by_their_count():
    torch.manual_seed(0)
    model, x, y = nn.Linear(5, 7), torch.randn(10, 6, 5), torch.randint(7, (10, 6))
    y[:4] = -100  # a whole micro-batch without a token, whose mean loss is NaN
    y[4:8, 1:] = -100

    def loss_of(x, y):
        return nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())

    [expected] = torch.autograd.grad(loss_of(x, y), model.weight)
    loss = one_step(
        model, TensorDataset(x, y), lambda step, x, y: step.backward(loss_of(x, y), (y >= 0).sum())
    )
    assert loss == pytest.approx(loss_of(x, y).item())
    torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.parametrize(
    "wrap", [lambda model: model, DistributedDataParallel], ids=["plain", "ddp"]
)
def test_a_micro_batch_of_weight_zero_adds_nothing_even_if_its_gradient_is_nan(wrap):
    net, mask = nn.Linear(1, 1), torch.tensor([0.0] * 4 + [1.0] * 4)

    @regrow.resilient
    def train(run):
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), 0.1)
        data = run.data(mask[:, None], global_batch=8, micro_batch=4, shuffle=False)
        for step in run.steps(1, data=data, model=model, optimizer=optimizer):
            for kept in step.micro_batches():
                step.backward((model(kept) * kept).sum() / kept.sum(), kept.sum())

    train()
    assert (net.weight.grad.item(), net.bias.grad.item()) == (1, 1)


def test_batchnorm_moves_once_a_step_by_the_mean_over_samples():
    model, x = nn.BatchNorm1d(3, momentum=0.1), torch.randn(10, 3) + 5
    one_step(model, TensorDataset(x), lambda step, x: step.backward(model(x).square().mean()))
    torch.testing.assert_close(model.running_mean, 0.1 * x.mean(0))
    assert model.num_batches_tracked == 1


def test_unused_and_frozen_parameters_get_no_gradient():
    model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)])
    dataset = TensorDataset(torch.randn(8, 2))
    one_step(model, dataset, lambda step, x: step.backward(model[1](model[0](x)).mean()))
    assert [layer.weight.grad is not None for layer in model] == [True, False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_gradients_keep_their_parameter_s_type_and_layout(dtype):
    model = nn.Conv2d(2, 3, 2).to(dtype, memory_format=torch.channels_last)
    x = torch.randn(8, 2, 4, 4, dtype=dtype)
    [expected] = torch.autograd.grad(model(x).mean(), model.weight)
    one_step(model, TensorDataset(x), lambda step, x: step.backward(model(x).mean()))
    assert model.weight.grad.stride() == model.weight.stride()
    torch.testing.assert_close(model.weight.grad, expected, atol=1e-3, rtol=2e-2)


@pytest.mark.parametrize(
    ("shape", "ddp"),
    [(one, ddp) for one in SHAPES for ddp in (False, True) if not (ddp and "amp" in SHAPES[one])],
)
def test_an_audit_leaves_no_trace(shape, ddp, tmp_path):
    options = {**SHAPES[shape], "ddp": ddp}
    on_ranks(2, audited.main, json.dumps({**options, "out": str(tmp_path)}))
    assert len(read_lines(tmp_path / "replays.jsonl")) == 2 * 12
    assert_same(torch.load(tmp_path / "result.pt"), undisturbed(options), exact=not ddp)
