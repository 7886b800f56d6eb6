"""Loaders, streams and evaluation, in one process that leaves its function and enters it again."""

import os
import signal
import threading
from collections import Counter, namedtuple
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate
from torchdata.stateful_dataloader.stateful import Stateful

import trainer
from harness import FIXTURES, assert_same, wait_for
from regrow.core.common.errors import BadInput
from regrow.training.api import learning_rate
from regrow.training.api.run import Run
from regrow.training.checkpoint.disk import checkpoint_folder
from regrow.training.checkpoint.restore_sources import ReplicaSource
from regrow.training.data import loaders
from regrow.training.distributed.process_group import RankInfo
from regrow.training.runtime.session import Session
from saving import FENCE, store_in


class Left(BaseException):
    pass


class Leaving(Session):
    keeps_state = True

    def __init__(self, start, after):
        super().__init__()
        self.start, self.after, self.held = start and ReplicaSource(start), after, None

    def _on_step_counted(self, state_ref, loss):
        self.held = state_ref.captured.on_host(copy=True)
        if self.held.step == self.after:
            raise Left


@pytest.fixture(autouse=True)
def _group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    loaders.close_kept()
    dist.destroy_process_group()


def enter(dataset, *, start=None, after=None, epochs=3, body=None, **options):
    """The batches that were drawn, and the state after the last step."""
    session, batches = Leaving(start, after), []
    run, model = Run("id", Path(), RankInfo(0, 1, torch.device("cpu")), session), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = run.data(dataset, **{"global_batch": 4, "micro_batch": 2, **options})
    try:
        for step in run.steps(epochs=epochs, data=data, model=model, optimizer=optimizer):
            if body:
                body(run, model)
            for batch in step.micro_batches():
                batches.append((step.number, step.epoch, batch))
                step.backward(model(torch.ones(1)).sum())
            optimizer.step()
    except Left:
        pass
    return batches, session.held


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("after", [1, 2, 3, 4, 9])
def test_a_resume_anywhere_in_an_epoch_keeps_the_order(num_workers, after, tmp_path):
    """An epoch has three steps."""
    first, held = enter(trainer.Samples(11), after=after, num_workers=num_workers)
    loaders.close_kept()
    saved = checkpoint_folder.load(store_in(tmp_path).save(held, lambda: FENCE))
    rest, _ = enter(trainer.Samples(11), start=saved, num_workers=num_workers)
    assert_same(first + rest, enter(trainer.Samples(11))[0])


class Noted:
    def __init__(self, then=lambda index: None):
        self.then = then

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.then(index)
        with Path("loaded").open("a") as file:
            file.write(f"{index} ")
        return index


def loaded():
    return [int(word) for word in Path("loaded").read_text().split()]


def test_what_was_prefetched_before_a_recovery_is_not_loaded_again():
    options = {"num_workers": 2, "shuffle": False, "epochs": 1}
    _, held = enter(Noted(), after=3, **options)
    wait_for(lambda: len(loaded()) > 3 * 4 + 4)
    enter(Noted(), start=held, **options)
    assert sorted(loaded()) == list(range(40))


def test_a_loader_that_is_killed_is_started_again_and_one_that_keeps_dying_is_reported():
    def dies_once(index):
        if index == 7 and not Path("fired").exists():
            Path("fired").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    before = set(psutil.Process().children())
    assert_same(enter(Noted(dies_once), num_workers=2)[0], enter(Noted())[0])
    assert Path("fired").exists()
    loaders.close_kept()
    with pytest.raises(RuntimeError, match="died twice"):
        enter(Noted(lambda _: os.kill(os.getpid(), signal.SIGKILL)), num_workers=1)
    assert set(psutil.Process().children()) <= before


def test_a_dataset_s_error_reaches_the_loop_with_its_type():
    with pytest.raises(ZeroDivisionError):
        enter(Noted(lambda index: 1 / index), num_workers=2)


def test_an_error_in_a_batch_that_was_loaded_ahead_is_forgotten_once_it_is_over():
    def fails_in_an_outage(index):
        if index > 11 and not Path("over").exists():
            Path("fired").touch()
            raise OSError("the disk is away")

    options = {"num_workers": 2, "shuffle": False, "epochs": 1}
    first, held = enter(Noted(fails_in_an_outage), after=3, **options)
    wait_for(Path("fired").exists)
    Path("over").touch()
    rest, _ = enter(Noted(fails_in_an_outage), start=held, **options)
    assert torch.cat([batch for _, _, batch in first + rest]).tolist() == list(range(40))


def test_a_custom_collate_function_gives_the_same_in_a_loader():
    def collate(samples):
        images = torch.rand(len(samples), 3, 2, 2).to(memory_format=torch.channels_last)
        odd = [images[:, 1], images.bfloat16(), torch.empty(0), torch.tensor(True)]
        return {"images": images, "odd": odd, "count": len(samples)}

    options = {"collate_fn": collate, "epochs": 1, "pin_memory": True}
    batches, _ = enter(range(9), num_workers=2, **options)
    assert_same(batches, enter(range(9), **options)[0])
    assert batches[0][2]["images"].is_contiguous(memory_format=torch.channels_last)


class Counting(IterableDataset):
    read = []

    def __init__(self, first=0, end=120):
        self.next, self.end = first, end

    def shard(self, num_shards, index):
        size = self.end // num_shards
        return type(self)(index * size, (index + 1) * size)

    def __iter__(self):
        while self.next < self.end:
            self.next += 1
            self.read.append(self.next - 1)
            yield self.next - 1

    def state_dict(self):
        return {"next": torch.tensor(self.next)}

    def load_state_dict(self, state):
        self.next = int(state["next"])


@pytest.mark.parametrize("shards", [None, 4])
def test_a_stateful_stream_goes_on_from_its_bookmark_and_not_from_its_start(shards):
    assert isinstance(Counting(), Stateful)
    options = {"shards": shards, "epochs": 1}
    first, held = enter(Counting(), after=23, **options)
    Counting.read.clear()
    rest, _ = enter(Counting(), start=held, **options)
    assert len(Counting.read) == 120 - 20 * 4
    assert_same(first + rest, enter(Counting(), **options)[0])


Sample = namedtuple("Sample", "number")


class Shuffling(Counting):
    def __iter__(self):
        order = torch.randperm(self.end)
        return (Sample(order[place]) for place in super().__iter__())

    def shard(self, num_shards, index):
        yield from range(index, self.end, num_shards)


@pytest.mark.parametrize("shards", [None, 2])
def test_a_stream_whose_state_leaves_out_its_shuffle_is_still_read_exactly_once(shards):
    first, held = enter(Shuffling(), after=12, epochs=1, shards=shards)
    rest, _ = enter(Shuffling(), start=held, epochs=1, shards=shards)
    assert_same(first + rest, enter(Shuffling(), epochs=1, shards=shards)[0])


def test_no_shard_of_an_endless_stream_starves_when_micro_batch_is_raised():
    def endless(shard, epoch):
        return Counting(shard * 10**6, 10**9)

    _, held = enter(endless, shards=4, micro_batch=1, after=3)
    Counting.read.clear()
    rest, _ = enter(endless, shards=4, micro_batch=2, start=held, after=200)
    shares = Counter(int(batch[0]) // 10**6 for _, _, batch in rest)
    assert [shares[shard] for shard in range(4)] == pytest.approx([100] * 4, abs=10)
    assert len(Counting.read) < 2 * 200 * 4


def test_a_stream_s_position_in_a_checkpoint_of_format_1_still_holds():
    saved = checkpoint_folder.load(FIXTURES / "checkpoint-1-stream")
    rest, _ = enter(Counting(), shards=4, start=saved, after=24)
    assert [batch.tolist() for _, _, batch in rest] == [[46, 47], [76, 77]]


@pytest.mark.parametrize(
    ("dataset", "options", "said"),
    [
        (iter([1, 2]), {}, "only once"),
        (lambda shard, epoch: [1], {}, "Say how many"),
        (lambda shard, epoch: [], {"shards": 2}, "no samples in epoch 0"),
        (lambda shard: [1], {"shards": 2}, "other parameters"),
        (lambda shard, epoch: None, {"shards": 2}, "came as a NoneType"),
        (Counting(threading.Lock()), {}, "cannot be copied"),
        (Counting(), {"shards": 0}, "at least 1"),
        (Counting(), {"num_workers": 2}, "only for map-style"),
        ([1, 2], {"shards": 2}, "needs no `shards`"),
        ([1, 2], {"num_workers": -1}, "not be negative"),
        (5, {}, "must be map-style"),
    ],
)
def test_data_that_cannot_be_read_exactly_once_is_refused(dataset, options, said):
    with pytest.raises(BadInput, match=said):
        enter(dataset, **options)


def test_an_evaluation_is_a_weighted_mean_and_leaves_no_trace():
    found = []

    def body(run, model):
        def score(batch):
            assert (model.training, torch.is_grad_enabled()) == (False, False)
            torch.rand(1)
            return {"mean": batch.float().mean()}

        model.train = mock.Mock(wraps=model.train)
        before = torch.get_rng_state()
        found.append(run.evaluate(range(7), score, micro_batch=3))
        found.append(run.evaluate([1, 2], lambda x: {"x": x, "weight": x}, micro_batch=1))
        assert model.training
        assert [call.args for call in model.train.mock_calls] == [(False,), (True,)] * 2
        assert torch.equal(before, torch.get_rng_state())

    enter(range(4), epochs=1, body=body)
    assert found == [{"mean": 3}, {"x": 5 / 3}]


def test_an_evaluation_that_returns_no_dict_is_refused():
    with pytest.raises(BadInput, match="dict of single numbers"):
        enter(range(4), body=lambda run, _: run.evaluate([1], lambda x: 0.5, micro_batch=1))


def test_scale_config_s_rate_is_applied_once_to_an_optimizer_that_calls_its_parent():
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    weight = nn.Parameter(torch.zeros(()))
    torch.optim.SGD([weight], 1)  # from now on, the parent's `step` runs hooks too
    optimizer, weight.grad = Own([weight], 1), torch.ones(())
    learning_rate.scale(optimizer, 2)
    optimizer.step()
    assert (weight.item(), optimizer.param_groups[0]["lr"]) == (-2, 1)


@pytest.mark.parametrize(
    "dataset",
    [
        torch.arange(96.0).view(12, 2, 2, 2),
        torch.arange(96.0).view(12, 2, 2, 2).to(memory_format=torch.channels_last),
        TensorDataset(torch.arange(24.0).view(12, 2), torch.arange(12)),
    ],
    ids=["tensor", "channels-last", "pairs"],
)
def test_tensors_in_memory_give_the_batches_that_collating_their_rows_does(dataset):
    gathered, _ = enter(dataset)
    collated, _ = enter(dataset, collate_fn=lambda rows: default_collate(rows))
    assert gathered
    torch.testing.assert_close(gathered, collated, rtol=0, atol=0, check_stride=True)
