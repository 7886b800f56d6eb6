"""A protected script that seeds nothing still trains on each of its samples once an epoch."""

from pathlib import Path

import pytest

import without_prefect
from harness import Site, read_lines

SCRIPT = """
import json, os, random, signal, numpy as np, torch, torch.distributed as dist, regrow
from torch.utils.data import DataLoader, Subset

dist.init_process_group("gloo")
rank = dist.get_rank()
split = random.sample(range(500), 12) + np.random.default_rng().permutation(500)[:12].tolist()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
guard = regrow.protect(model=model, optimizer=optimizer)
for epoch in guard.loop(range(3)):
    order = np.random.default_rng().permutation(len(split)).tolist()
    for batch in guard.loop(DataLoader(Subset(split, order), 4)):
        if (guard.step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (8, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(batch.float()[:, None]).sum().backward()
        optimizer.step()
        with open(f"notes-{rank}", "a") as file:
            print(json.dumps([guard.step, batch.tolist()]), file=file)
"""


def epochs_of(notes):
    steps = list(dict(read_lines(Path(notes))).values())
    return [[sample for batch in steps[at : at + 6] for sample in batch] for at in (0, 6, 12)]


@pytest.mark.extended
def test_a_split_in_the_set_up_and_a_shuffle_before_an_epoch_come_again_after_a_fault(tmp_path):
    with Site(tmp_path) as site:
        job = site.script(SCRIPT, nodes=2)
        without_prefect.run(job)
    assert len(job.events("recovered")) == 1
    ranks = [epochs_of(f"notes-{rank}") for rank in range(2)]
    for epochs in ranks:
        assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
        assert len(set(map(tuple, epochs))) == 3
    assert sorted(ranks[0][0]) != sorted(ranks[1][0])
