"""gloo loses a send only in a race, so these stand in for its messages."""

from types import SimpleNamespace

import pytest
import torch

from regrow.training.distributed import control_group
from regrow.training.distributed.process_group import RankInfo
from regrow.training.reduction import exchange

RANK_INFO = RankInfo(1, 2, torch.device("cpu"))


def close_the_connection(monkeypatch, *, arrived):
    """After so many messages have arrived, and before any has left."""
    arrivals = iter(range(arrived))

    def receive():
        if next(arrivals, None) is None:
            raise RuntimeError("Connection closed by peer")

    def send():
        pytest.fail("it waits for a send that gloo has forgotten")

    messages = SimpleNamespace(
        irecv=lambda *_, **__: SimpleNamespace(wait=receive),
        isend=lambda *_, **__: SimpleNamespace(wait=send),
        get_rank=lambda *_: RANK_INFO.rank,
        get_world_size=lambda *_: RANK_INFO.world_size,
    )
    monkeypatch.setattr(exchange, "dist", messages)
    monkeypatch.setattr(control_group, "dist", messages)
    monkeypatch.setattr(RankInfo, "comm_device", RANK_INFO.device)
    monkeypatch.setattr(exchange, "has_tags", lambda: True)


@pytest.mark.parametrize("arrived", range(4))
def test_an_exchange_fails_while_anything_has_yet_to_arrive(monkeypatch, arrived):
    close_the_connection(monkeypatch, arrived=arrived)
    sums = exchange.GradientExchange(RANK_INFO, 2, [slice(0, 4), slice(4, 8)], torch.zeros(8))
    for bucket in (1, 0):
        sums.send(bucket, [torch.ones(8)])
    with pytest.raises(RuntimeError, match="closed by peer"):
        sums.finish(torch.zeros(8))


def test_a_small_sum_fails_while_its_answer_has_yet_to_arrive(monkeypatch):
    close_the_connection(monkeypatch, arrived=0)
    with pytest.raises(RuntimeError, match="closed by peer"):
        exchange.sum_small(torch.ones(2), RANK_INFO)
