"""Jobs that grow and shrink, with real processes."""

import os
import signal

import pytest

from elasticity import AT_ONCE, NEVER, Capacity, kill
from harness import ENDLESS, assert_each_sample_once, fault, history, nodes_with, wait_for

AUDITED = {**ENDLESS, "audit": True}


def workers(status):
    return {node["id"]: node["worker_pids"] for node in nodes_with(status, "active")}


@pytest.mark.parametrize(
    "data",
    [
        {"samples": 307, "num_workers": 2},
        pytest.param({"shards": [40, 0, 77, 3, 61, 90, 36]}, marks=pytest.mark.extended),
    ],
    ids=["map-style", "stream"],
)
def test_from_4_to_2_to_3_nodes_with_the_samples_rates_and_bits_of_one_process(site, data):
    job = site.trainer(AUDITED | data, nodes=4, elastic={"min_nodes": 2, **NEVER}).start()
    before = workers(job.until_training())
    assert "from 4 to 2 nodes" in site.regrow("scale", "job", 2).stdout
    job.until_size(2, resizes=1)
    assert "allows 2, 3, 4" in site.regrow("scale", "job", 5, code=2).stderr
    site.regrow("scale", "job", 3)
    after = workers(job.until_size(3, resizes=2, steps=40))
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert_each_sample_once(history(job.out), 307)
    assert job.sizes() == [(4, 2), (2, 3)]
    assert [after[node] for node in ("node-1", "node-2")] == [before["node-1"], before["node-2"]]
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process"]
    assert job.values("checkpoint_saved", "step") == [1, job.status()["step"]]
    assert not job.events("diagnosed")
    assert job.status()["wanted_nodes"] == 3
    assert "is not running" in site.regrow("scale", "job", 2, code=2).stderr


@pytest.mark.extended
def test_ddp_is_resized_within_rounding_and_on_several_workers_a_node(site):
    options = {**ENDLESS, "ddp": True, "global_batch": 27}
    job = site.trainer(options, procs_per_node=2, elastic={"max_nodes": 2, **NEVER}).start()
    job.until_training()
    for resizes, size in enumerate([2, 1], start=1):
        site.regrow("scale", "job", size)
        job.until_size(size, resizes=resizes)
    job.finish()
    job.assert_no_step_redone()
    assert job.sizes() == [(1, 2), (2, 1)]
    job.assert_undisturbed_result()


@pytest.mark.extended
def test_nodes_that_arrive_apart_cause_one_resize_and_useless_ones_are_not_taken(site):
    capacity = Capacity(site, 2)
    policy = {"min_nodes": 2, "max_nodes": 8, "scale_up_after": 10, "stable_for": 0}
    options = {**ENDLESS, "global_batch": 16}
    job = site.trainer(options, elastic=policy, provider=capacity.provider).start()
    job.until_training()
    capacity.set(3)
    job.until(lambda status: nodes_with(status, "spare"))
    capacity.set(8)
    job.until_size(4, resizes=1)
    wait_for(lambda: job.events("growth_held"))
    job.finish()
    job.assert_undisturbed_result()
    assert job.sizes() == [(2, 4)]
    assert len(job.events("node_joined")) == 4
    assert "only 4 micro-batches" in job.terminal()


@pytest.mark.extended
def test_a_fault_shrinks_the_job_and_below_the_minimum_it_waits_even_with_no_node(site):
    capacity = Capacity(site, 3)
    policy = {"min_nodes": 2, **AT_ONCE}
    job = site.trainer(AUDITED, nodes=3, elastic=policy, provider=capacity.provider).start()
    first, second, third = nodes_with(job.until_training(), "active")
    capacity.set(0)
    kill([first])
    job.until_size(2, resizes=1)
    kill([second])
    status = job.until(lambda now: "1 of the minimum of 2 nodes" in (now["reason"] or ""))
    assert status["state"] == "waiting"
    wait_for(lambda: len(job.events("checkpoint_saved")) == 2)
    kill([third])
    status = job.until(lambda now: "0 of the minimum" in (now["reason"] or ""))
    assert "room for 0 nodes" in status["reason"]
    capacity.set(2)
    job.until(lambda now: now["state"] == "training")
    capacity.set(3)
    job.until_size(3, resizes=2)
    job.finish()
    job.assert_undisturbed_result()
    assert job.sizes() == [(3, 2), (2, 3)]
    assert all(redone <= 1 for redone in job.values("recovered", "steps_redone"))


@pytest.mark.extended
def test_after_a_fault_a_spare_comes_first_and_then_a_node_within_shrink_after(site):
    capacity = Capacity(site, 4)
    fields = {"nodes": 3, "spares": 1, "elastic": {"min_nodes": 1, **NEVER}}
    job = site.trainer(ENDLESS, provider=capacity.provider, **fields).start()
    first, second, _ = nodes_with(job.until_training(spares=1), "active")
    capacity.set(0)
    kill([first])
    job.until_training(generation=2)
    kill([second])
    job.until(lambda now: "elastic.shrink_after" in (now["reason"] or ""))
    capacity.set(3)
    job.until_training(generation=3)
    job.finish()
    job.assert_undisturbed_result()
    assert job.sizes() == []


@pytest.mark.soak
def test_nodes_that_come_and_go_between_two_checkpoints_cost_no_step(site):
    capacity = Capacity(site, 2)
    fields = {"nodes": 2, "elastic": {"max_nodes": 3, **AT_ONCE}, "checkpoints": {"every": "1h"}}
    job = site.trainer(AUDITED, provider=capacity.provider, **fields).start()
    job.until_training()
    for turn in range(3):
        capacity.set(3)
        oldest = min(nodes_with(job.until_size(3, resizes=2 * turn + 1), "active"), key=str)
        capacity.set(2)
        os.killpg(oldest["pid"], signal.SIGTERM)
        job.until_size(2, resizes=2 * turn + 2)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.values("resized", "steps_redone") == [0] * 6
    assert job.values("checkpoint_saved", "step") == [1, job.status()["step"]]


@pytest.mark.extended
@pytest.mark.parametrize("rank", [0, 2], ids=["a holder", "the newcomer"])
def test_a_node_may_die_in_the_middle_of_a_resize(site, rank):
    options = AUDITED | {"faults": [fault(rank, None, "setup", "kill-node", after="armed")]}
    job = site.trainer(options, nodes=2, elastic={"max_nodes": 3, **NEVER}).start()
    job.until_training()
    (job.out / "fired-armed-").touch()
    site.regrow("scale", "job", 3)
    job.until_size(3, resizes=1)
    (job.out / "fired-armed-").unlink()
    job.finish()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert set(job.values("state_restored", "rung")[1:]) == {"in-process"}


@pytest.mark.extended
@pytest.mark.parametrize(
    "kind",
    [{}, pytest.param({"ddp": True, "shards": [9, 0, 31]}, marks=pytest.mark.soak)],
    ids=["plain", "ddp"],
)
def test_a_fault_during_an_evaluation_loses_no_step(site, kind):
    faults = [fault(1, 3, "evaluate"), fault(0, 9, "evaluate", "kill-node")]
    job = site.trainer({"evaluate": True, "faults": faults, **kind}, nodes=3)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.values("state_restored", "step") == [0, 2, 8]


SCALED = """
import pathlib, time, torch, regrow

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1, bias=False).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    data = run.data(torch.ones(8, 1).double(), global_batch=8, micro_batch=8)
    for step in run.steps(10**6, data=data, model=model, optimizer=optimizer):
        before = model.weight.item()
        optimizer.zero_grad()
        for x in step.micro_batches():
            step.backward(model(x).mean())
        optimizer.step()
        moved = round(before - model.weight.item(), 6)
        pathlib.Path(f"seen-{run.world_size}-{len(x)}-{moved}").touch()
        time.sleep(0.02)
train()
"""


@pytest.mark.extended
def test_scale_config_sets_the_micro_batch_and_the_rate_for_one_size_only(site):
    policy = {"max_nodes": 2, "scale_config": {2: {"micro_batch": 4, "lr": 2}}, **NEVER}
    job = site.script(SCALED, elastic=policy).start()
    job.until_training()
    for resizes, size in enumerate([2, 1], start=1):
        site.regrow("scale", "job", size)
        job.until_size(size, resizes=resizes)
    site.regrow("stop", "job")
    assert {path.name for path in site.folder.glob("seen-*")} == {"seen-1-8-0.5", "seen-2-4-2.0"}
    assert "scale_config" in job.terminal()
