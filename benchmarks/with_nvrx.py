"""The workload under nvidia-resiliency-ext's in-process restart, with its ranks and spares."""

import gc
import json
import os
import signal
import sys
from datetime import timedelta

import peer_nodes
import torch
import torch.distributed as dist
import workload
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess import rank_assignment, store
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

SETTINGS = json.loads(sys.argv[1])
PROCESSES = workload.WORKERS + SETTINGS.pop("spares")
GC_FREEZE = SETTINGS.pop("gc_freeze")
GLOO_TIMEOUT = timedelta(seconds=SETTINGS.pop("gloo_timeout"))
HOST, PORT = "127.0.0.1", 29500  # the job has a network of its own


class OutsideStore(store.TCPStore):
    """By default it is in rank 0, whose loss would end the job."""

    TCP_STORE_HOST_RANK = -1


class AbortGloo(inprocess.abort.Abort):
    """The default one asks each group for its CUDA backend, and fails if there is none."""

    def __call__(self, state: inprocess.FrozenState) -> inprocess.FrozenState:
        if dist.is_initialized():
            dist.destroy_process_group()
        return state


@inprocess.Wrapper(
    store_factory=OutsideStore,
    store_kwargs={"host_name": HOST, "port": PORT, "wait_for_workers": False},
    abort=AbortGloo(),
    rank_assignment=inprocess.Compose(
        rank_assignment.MaxActiveWorldSize(workload.WORKERS), rank_assignment.FillGaps()
    ),
    **{name: timedelta(seconds=seconds) for name, seconds in SETTINGS.items()},
)
def train(dataset: torch.utils.data.Dataset, call: inprocess.CallWrapper = None) -> None:
    rank, model = int(os.environ["RANK"]), workload.make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    done = workload.load_if_saved(model, optimizer)
    rendezvous = dist.PrefixStore(f"group {call.iteration}", dist.TCPStore(HOST, PORT))
    rendezvous.set(str(rank), "")
    rendezvous.wait([str(peer) for peer in range(workload.WORKERS)])  # gloo's timeout is too short
    dist.init_process_group(
        "gloo", store=rendezvous, rank=rank, world_size=workload.WORKERS, timeout=GLOO_TIMEOUT
    )
    wrapped = DistributedDataParallel(model)
    for step in range(done + 1, workload.STEPS + 1):
        x, y = workload.batch(dataset, step, rank)
        optimizer.zero_grad()
        mse_loss(wrapped(x), y).backward()
        optimizer.step()
        workload.note_step(rank, step)
        workload.save_if_due(model, optimizer, step, rank)


def become_rank(rank: int) -> None:
    os.setsid()
    peer_nodes.keep_descendants()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(PROCESSES))
    gc.collect()  # which copies the parent's pages now, and not in the first restart
    if GC_FREEZE:
        gc.freeze()
    train(workload.make_data())


torch.optim.AdamW(workload.make_model().parameters())  # a spare is warm only after its imports
for number in range(PROCESSES):
    if os.fork() == 0:
        sys.exit(become_rank(number))
with peer_nodes.ending_descendants():
    server = dist.TCPStore(HOST, PORT, is_master=True, wait_for_workers=False)
    signal.pause()
