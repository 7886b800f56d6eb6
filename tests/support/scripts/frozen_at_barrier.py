"""Rank 0 freezes once it has reached the end of a step, and the others arrive after that."""

import os
import signal
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from harness import wait_for
from regrow.training.distributed import transfer


def check():
    dist.init_process_group("gloo")
    rank, barrier, wait = dist.get_rank(), transfer.StepBarrier(), transfer.wait_for
    first = psutil.Process(transfer.from_rank_zero(os.getpid()))

    def freeze_and_wait(works):
        os.kill(os.getpid(), signal.SIGSTOP)
        wait(works)

    barrier.expect()
    dist.all_to_all_single(torch.empty(3), torch.zeros(3))  # as the gradients are exchanged
    if rank:
        wait_for(lambda: first.status() == psutil.STATUS_STOPPED)
    with mock.patch.object(transfer, "wait_for", wait if rank else freeze_and_wait):
        assert barrier.sum(rank, 10) == [3, 30]
    if rank == 1:
        first.resume()
    assert barrier.sum(1, -rank) == [3, -3]
    dist.barrier()
    barrier.close()
    dist.destroy_process_group()
