"""Pauses, exits, steps and resizes of scripts that keep their own loop, on real processes."""

import json
import os
import signal

import pytest
import torch

import without_prefect
from elasticity import NEVER
from harness import SCRIPTS, assert_same, wait_for
from regrow.core.common.errors import BadInput
from regrow.core.goodput import summary
from regrow.core.goodput.ledger import LedgerBuilder
from regrow.core.health import hangs
from regrow.infra.jobs import resizing
from regrow.infra.jobs.status import read_status
from regrow.infra.state import journal
from regrow.infra.state.home import JobFolder

pytestmark = pytest.mark.extended

TIMEOUT = 3


@pytest.fixture
def quick(monkeypatch):
    """The default timeout, shorter. The controller runs in this process."""
    monkeypatch.setattr(hangs, "_LEAST_SECONDS", TIMEOUT)


def plain(site, name="job", fields=(), **options):
    (out := site.folder / f"{name}-out").mkdir(exist_ok=True)
    command = [SCRIPTS / "plain_ddp.py", json.dumps({"out": str(out), **options})]
    job = site.job(command, name, **{"nodes": 2, **dict(fields)})
    job.out = out
    return job


def undisturbed(steps):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        x = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))
        net.zero_grad()
        (net(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return net.state_dict()


def assert_undisturbed(job):
    step, weights = torch.load(job.out / "saved.pt")
    assert_same(weights, undisturbed(step), exact=False)


def fired(job):
    return {path.name.removeprefix("fired-") for path in job.out.glob("fired-*")}


def ledger_of(job):
    return LedgerBuilder(journal.JournalReader(JobFolder(job.name).journal).read()).build().ledger


def test_a_pause_is_left_alone_a_hang_is_healed_and_each_restart_has_its_cost(bare_site, quick):
    at = {"0:0:15": 2 * TIMEOUT, "0:1:26": "hang", "1:0:34": "raise", "2:0:48": "raise"}
    job = plain(bare_site, fields={"recovery": {"max_restarts": 1}}, steps=60, at=at)
    without_prefect.run(job)
    assert fired(job) == set(at)
    assert_undisturbed(job)
    assert job.values("diagnosed", "cause") == ["hang", "script_error", "script_error"]
    assert "in forward" in job.values("diagnosed", "evidence")[0]
    assert job.values("steps_began", "step") == [0, 20, 30, 40]
    assert job.values("recovered", "steps_redone") == [6, 4, 8]
    assert read_status(JobFolder("job")).step == 60


def test_a_script_that_never_resumes_is_reported_with_all_that_it_loses(bare_site):
    job = plain(bare_site, steps=50, resumes=False, at={"0:0:41": "kill"}, pause=0.02)
    without_prefect.run(job)
    assert fired(job) == {"0:0:41"}
    assert_undisturbed(job)
    ledger = ledger_of(job)
    [incident] = ledger.incidents
    assert (ledger.step, ledger.knows_steps, incident.rung, incident.steps_redone) == (
        50,
        True,
        "new",
        41,
    )
    assert job.values("steps_flowing", "step")[-1] == 41  # and only then is the incident over
    assert ledger.seconds["redone"] > 0
    assert "Its restarts went back by 41 steps in all." in summary.summary(ledger)


WITH_THE_API = f"""
import ctypes, pathlib, time, torch, regrow

@regrow.resilient
def train(run):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    start = model.weight.item()
    data = run.data(torch.ones(8, 1), global_batch=8, micro_batch=4)
    for step in run.steps(12, data=data, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        for x in step.micro_batches():
            if (run.rank, step.number) == (1, 9) and not pathlib.Path("fired").exists():
                pathlib.Path("fired").touch()
                ctypes.PyDLL(None).pause()
            step.backward(model(x).mean())
        optimizer.step()
        if run.rank == 0 and step.number in (3, 5):
            (time.sleep if step.number == 3 else ctypes.PyDLL(None).sleep)({2 * TIMEOUT})
            pathlib.Path(f"uploaded-{{step.number}}").touch()
    assert round(start - model.weight.item(), 3) == 12
train()
"""


def test_with_the_api_only_the_micro_batch_has_the_short_timeout(bare_site, quick):
    job = bare_site.script(WITH_THE_API, nodes=2)
    without_prefect.run(job)
    assert len(list(bare_site.folder.glob("uploaded-*"))) == 2
    assert (bare_site.folder / "fired").exists()
    assert job.verdicts() == [("hang", "restart", "node-2")]


ENDS = f"""
import gc, os, pathlib, time, torch, torch.distributed as dist

def train():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 2))
    for _ in range(20):
        model(torch.randn(32, 16)).square().mean().backward()
    dist.destroy_process_group()

class Stuck:
    def __del__(self, sleep=time.sleep):
        sleep(10**6)

train()
gc.collect()
# Had the reducer had the last reference, it would have joined these with the GIL held.
threads = pathlib.Path("/proc/self/task").glob("*/comm")
assert any("gloo_runloop" in one.read_text() for one in threads)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
    stuck = Stuck()
elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and os.environ["RANK"] == "0":
    time.sleep({2 * TIMEOUT})
    pathlib.Path("uploaded").touch()
"""


def test_a_rank_that_cannot_exit_is_found_and_one_that_uploads_is_not(bare_site, quick):
    job = bare_site.script(ENDS, nodes=2)
    without_prefect.run(job)
    assert job.verdicts() == [("hang", "restart", "node-2")]
    assert "after 1 rank had finished" in job.values("diagnosed", "reason")[0]
    assert (bare_site.folder / "uploaded").exists()


def sizes_saved_at(job):
    path = job.out / "sizes"
    return path.read_text().split() if path.exists() else []


ELASTIC = {"elastic": {"min_nodes": 1, "max_nodes": 2, **NEVER}}


def test_a_script_that_divides_its_batch_is_resized(bare_site):
    job = plain(bare_site, fields=ELASTIC, steps=300, pause=0.01)
    with without_prefect.controlled(job) as controller:
        wait_for(lambda: sizes_saved_at(job))
        resizing.request(controller.folder, 1)
    assert (job.sizes(), sizes_saved_at(job)[-1]) == ([(2, 1)], "1")
    assert not job.events("size_pinned")
    assert_undisturbed(job)


def test_a_resize_that_turns_out_to_change_the_batch_is_undone_in_its_first_step(bare_site):
    job = plain(bare_site, fields={"nodes": 1, **ELASTIC}, steps=300, pause=0.02, divides=False)
    with without_prefect.controlled(job) as controller:
        wait_for(lambda: sizes_saved_at(job))
        resizing.request(controller.folder, 2)
    assert "from 1 x 12 to 2 x 12" in job.values("diagnosed", "reason")[0]
    assert job.values("diagnosed", "counted") == [False]
    assert (job.sizes(), set(sizes_saved_at(job))) == ([], {"1"})
    assert_undisturbed(job)


BY_RANK = """
import os, pathlib, time, torch
pathlib.Path("size-" + os.environ["WORLD_SIZE"]).touch()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
while not pathlib.Path("finish").exists():
    model(torch.ones(4, 1)).mean().backward()
    optimizer.step()
    time.sleep(0.02)
"""


def test_a_script_with_a_batch_for_each_rank_keeps_its_size_also_after_a_fault(bare_site):
    policy = {"min_nodes": 1, "max_nodes": 3, "scale_up_after": 0, "shrink_after": 0}
    job = bare_site.script(BY_RANK, nodes=2, elastic=policy)
    with without_prefect.controlled(job) as controller:
        without_prefect.until_steps_flow(controller, size=2, generation=1)
        with pytest.raises(BadInput, match="would change the script's batch"):
            resizing.request(controller.folder, 3)
        os.killpg(controller.state.nodes[controller.state.members[1]].pid, signal.SIGKILL)
        without_prefect.until_steps_flow(controller, size=2, generation=2)
        (bare_site.folder / "finish").touch()
    assert [path.name for path in bare_site.folder.glob("size-*")] == ["size-2"]
    assert job.values("diagnosed", "cause") == ["node_lost"]
