"""Enters a function again with the state of its last step, with no job around it."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from regrow.core.common.errors import BadInput
from regrow.training.api.run import Run
from regrow.training.checkpoint.restore_sources import DiskSource, ReplicaSource
from regrow.training.distributed.process_group import RankInfo
from regrow.training.runtime.session import Session
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata

SAMPLES = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


class Fault(BaseException):
    pass


class Stored(DiskSource):
    def whole(self):
        return self.snapshot


class Keeping(Session):
    keeps_state = True

    def __init__(self, start=None, fail_after=None):
        super().__init__()
        self.start, self.fail_after, self.notices = start, fail_after, []

    def _on_step_counted(self, state_ref, loss):
        metadata = SnapshotMetadata.model_validate_json(
            state_ref.captured.described().model_dump_json()
        )
        self.kept = Snapshot(metadata, state_ref.captured.on_host(copy=True).tensors)
        if metadata.step == self.fail_after:
            raise Fault

    def notice(self, text):
        self.notices.append(text)


def enter(script, session, **options):
    torch.manual_seed(0)
    rank_info = RankInfo(dist.get_rank(), dist.get_world_size(), CPU)
    return script(Run("id", Path(), rank_info, session), **options)


def state_after(script, step, **options):
    with pytest.raises(Fault):
        enter(script, session := Keeping(fail_after=step), **options)
    return session.kept


def as_new_run(snapshot):
    start = Stored(snapshot.metadata.model_copy(update={"run": "earlier"}), None, None, None, 0)
    start.snapshot = snapshot
    return Keeping(start)


def basics(run, model=None, lr=0.1, **settings):
    model = model or nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
    optimizer = torch.optim.AdamW(model.parameters(), lr, **settings)
    data = run.data(SAMPLES, global_batch=8, micro_batch=4)
    return model, optimizer, {"data": data, "model": model, "optimizer": optimizer}


def learn(step, model, optimizer, shift=0):
    for x in step.micro_batches():
        step.backward((model(x + shift) - x).square().mean())
    optimizer.step()


def draws_by_rank(run):
    model, optimizer, given = basics(run)
    generator = torch.Generator().manual_seed(run.rank)
    for step in run.steps(8, **given):
        learn(step, model, optimizer, torch.randn(4, generator=generator))
    return model.state_dict()


def averages_where_told(run, averages):
    model, optimizer, given = basics(run)
    ema = torch.optim.swa_utils.AveragedModel(model)
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if averages:
            ema.update_parameters(model)


class Best:
    def __init__(self):
        self.score, self.history = 9, [0] * 50

    def offer(self, score, model):
        self.history.append(score)
        if score < self.score:
            self.score, self.bias = score, model[0].bias[0].item()


def keeps_the_best_on_rank_zero(run):
    model, optimizer, given = basics(run)
    lowest, saved, best = 9, [], Best()
    for step in run.steps(8, **given):
        learn(step, model, optimizer)
        if run.rank == 0:
            best.offer(score := abs(step.number - 2), model)
            if score < lowest:
                lowest, saved = score, model.state_dict()["0.bias"].tolist()
    return lowest, saved, best.score, getattr(best, "bias", 0)


def check_on_two_ranks():
    dist.init_process_group("gloo")
    heads = [state_after(draws_by_rank, 3)]
    dist.broadcast_object_list(heads, 0)
    healed, calm = (
        enter(draws_by_rank, Keeping(ReplicaSource(heads[0]))),
        enter(draws_by_rank, Session()),
    )
    torch.testing.assert_close(healed, calm, rtol=0, atol=0)
    heads = [state_after(keeps_the_best_on_rank_zero, 3)]
    dist.broadcast_object_list(heads, 1)
    healed = enter(keeps_the_best_on_rank_zero, Keeping(ReplicaSource(heads[0])))
    assert healed == enter(keeps_the_best_on_rank_zero, Session())
    with pytest.raises(BadInput, match=r"`ema\..*differs between the ranks"):
        enter(averages_where_told, Keeping(fail_after=4), averages=dist.get_rank() == 0)
    dist.destroy_process_group()
