"""The API's contract, in one process."""

import random
import socket
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import regrow
from regrow.core.common.errors import BadInput
from regrow.core.protocol.messages import ARRIVED_KEY, Address
from regrow.training.distributed.process_group import GenerationGroup, RankInfo

ONES = torch.ones(8, 2)


def train_with(body, total=2, dataset=ONES, data=None, model=None, **options):
    @regrow.resilient
    def train(run):
        net = model() if model else nn.Linear(2, 1)
        optimizer = options.pop("optimizer", None) or torch.optim.SGD(net.parameters(), 0.1)
        batches = run.data(dataset, **{"global_batch": 4, "micro_batch": 2, **(data or {})})
        steps = run.steps(total, data=batches, model=net, optimizer=optimizer, **options)
        return [body(step, net) for step in steps]

    return train()


def proper(step, net):
    for x in step.micro_batches():
        step.backward(net(x).mean())
    return step.number, step.epoch


def test_the_public_names():
    assert regrow.__all__ == [
        "Guard",
        "Run",
        "Step",
        "TokenFiles",
        "elastic_event_detected",
        "long_section",
        "protect",
        "resilient",
        "resuming",
        "storage_reader",
        "storage_writer",
    ]


def test_arguments_pass_through_and_the_group_lasts_as_long_as_the_function(tmp_path):
    @regrow.resilient
    def train(run, a, *, b):
        assert (run.rank, run.world_size, run.resuming, run.state) == (0, 1, False, {})
        assert run.output_dir.is_dir()
        assert run.output_dir.is_relative_to(tmp_path)
        return a, b, dist.is_initialized()

    assert train(1, b=2) == (1, 2, True)
    assert not dist.is_initialized()


def test_the_loop_ends_at_whichever_limit_comes_first():
    assert train_with(proper, None, epochs=2) == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert len(train_with(proper, 3, epochs=2)) == 3
    assert train_with(proper, 0) == []


def test_batches_are_collated_as_a_data_loader_does():
    dataset = [{"x": torch.ones(2) * n, "name": f"n{n}", "pair": (n, 0.5)} for n in range(4)]

    def body(step, net):
        batches = []
        for batch in step.micro_batches():
            batches.append(batch)
            step.backward(net(batch["x"]).mean())
        return batches

    [batches] = train_with(body, 1, dataset, {"shuffle": False})
    assert repr(batches) == repr(list(DataLoader(dataset, 2)))
    assert train_with(proper, 1, data={"collate_fn": lambda samples: samples[0]}) == [(1, 0)]


def test_every_generator_is_seeded_for_each_sample_micro_batch_and_step():
    def draw():
        return torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()

    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.tensor(draw(), dtype=torch.float64)

    def body(step, net):
        draws = [*draw()]
        for batch in step.micro_batches():
            draws += [*batch.flatten().tolist(), *draw()]
            step.backward(net(ONES).mean())
        return [*draws, *draw()]

    first, second = train_with(body, dataset=Noise())
    assert len(set(first + second)) == len(first + second)
    assert train_with(body, dataset=Noise()) == [first, second]


def test_set_up_may_keep_hold_of_what_it_put_in_run_state():
    @regrow.resilient
    def train(run):
        net = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        history = run.state.setdefault("history", [])
        sums = run.state.setdefault("sums", defaultdict(int))
        data = run.data(ONES, global_batch=4, micro_batch=2)
        for step in run.steps(3, data=data, model=net, optimizer=optimizer):
            history.append(run.step)
            sums[step.epoch] += 1
            proper(step, net)
        return run.state, run.step

    assert train() == ({"history": [0, 1, 2], "sums": {0: 2, 1: 1}}, 3)


def test_the_optimizer_may_not_step_between_micro_batches():
    net = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def body(step, net):
        for x in step.micro_batches():
            step.backward(net(x).mean())
            optimizer.step()

    with pytest.raises(RuntimeError, match="after that loop"):
        train_with(body, model=lambda: net, optimizer=optimizer)


def clears_gradients(step, net):
    for x in step.micro_batches():
        step.backward(net(x).mean())
        net.zero_grad()


def twice(step, net):
    for x in step.micro_batches():
        step.backward(net(x).mean())
        step.backward(net(x).mean())


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (twice, "exactly once"),
        (clears_gradients, "cleared inside"),
        (lambda step, net: list(step.micro_batches()), "exactly once"),
        (lambda step, net: step.backward(net(ONES).mean()), "exactly once"),
        (lambda step, net: [proper(step, net) for _ in step.micro_batches()], "called again"),
        (lambda step, net: None, "ended before step.micro_batches"),
        (lambda step, net: step.loss, "is known once"),
        (lambda step, net: [step.backward(net(x)) for x in step.micro_batches()], "one element"),
        (lambda step, net: [step.backward(net(x).sum(), -1) for x in step.micro_batches()], "0 or"),
        (lambda step, net: step.log(name="text"), "must be one number"),
    ],
)
def test_a_wrong_step_raises(body, said):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=said):
        train_with(body)


def inside_ddp(kept):
    kept.append(DistributedDataParallel(nn.Linear(2, 1)))
    return kept[0].module


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"total": None}, "neither total nor epochs"),
        ({"total": 1e3}, "whole number"),
        ({"dataset": []}, "empty"),
        ({"dataset": DataLoader(ONES)}, "pass its dataset"),
        ({"data": {"micro_batch": 0}}, "at least 1"),
        ({"data": {"global_batch": 9, "drop_last": True}}, "make no batch"),
        ({"reduce": "fast"}, "auto, exact or external"),
        ({"state": {"best": 1.0}}, "run.state"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters(), 1)}, "not in `model`"),
        ({"model": lambda: DistributedDataParallel(nn.Linear(2, 1)), "reduce": "exact"}, "own"),
        ({"model": lambda: nn.Sequential(DistributedDataParallel(nn.Linear(2, 1)))}, "`0` is a"),
        ({"model": lambda: nn.SyncBatchNorm(2)}, "collectives of its own"),
    ],
)
def test_what_cannot_be_done_right_is_refused(options, said):
    with pytest.raises(BadInput, match=said):
        train_with(proper, **options)


def test_the_module_inside_a_ddp_wrapper_is_refused():
    wrappers = []
    with pytest.raises(BadInput, match="inside a DDP wrapper"):
        train_with(proper, model=lambda: inside_ddp(wrappers))


def test_no_wait_on_a_peer_has_a_short_timeout():
    """gloo's send and recv keep the timeout that the group was made with."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(host="127.0.0.1", port=listener.getsockname()[1])
    store = dist.TCPStore(
        address.host,
        address.port,
        None,
        True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    group = GenerationGroup(address)
    with mock.patch.object(dist, "init_process_group", wraps=dist.init_process_group) as init:
        group.form(RankInfo(0, 1, torch.device("cpu")), None)
    group.close()
    assert store.check([ARRIVED_KEY])
    assert init.call_args.kwargs["timeout"].days >= 1
