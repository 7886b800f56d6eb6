"""In-process recovery, with real processes and real signals."""

import os
import signal
from collections import Counter

import psutil
import pytest

from harness import ENDLESS, fault, nodes_with, wait_for

NO_SNAPSHOTS = {"snapshot_every": "never"}


@pytest.mark.parametrize("kind", [{}, {"amp": True}, {"ddp": True}], ids=["plain", "amp", "ddp"])
def test_a_kill_at_any_point_of_a_step_costs_at_most_that_step(site, kind):
    faults = [
        fault(1, 3, "start"),
        fault(0, 5, "forward"),
        fault(2, 7, "backward", "kill-node"),
        fault(0, 9, "reduced", "kill-node"),
        fault(1, 11, "stepped"),
        fault(0, 13, "stepped"),
    ]
    job = site.trainer({"steps": 15, "faults": faults, **kind}, nodes=4, spares=1)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert job.values("state_restored", "rung") == ["new"] + ["in-process"] * len(faults)
    assert job.values("diagnosed", "rank") == [1, 0, None, None, 1, 0]
    entries = job.notes("entries")
    assert len({entry["pid"] for entry in entries}) == 4 + len(faults)
    assert len({entry["pid"] for entry in entries if entry["rank"] == 3}) == 1
    assert len({entry["id"] for entry in entries}) == 1
    assert all(entry["resuming"] == (entry["attempt"] != "0") for entry in entries)
    assert {entry["old_models"] for entry in entries} == {0}
    reduced = Counter(note["step"] for note in job.notes("samples") if note["rank"] == 3)
    assert sum(reduced.values()) <= 15 + len(faults)


@pytest.mark.soak
def test_each_node_can_be_lost_in_turn_and_the_spare_is_refilled(site):
    job = site.trainer(ENDLESS, nodes=3, spares=1).start()
    before = job.until_training(spares=1)
    for generation, victim in enumerate(nodes_with(before, "active"), start=2):
        [spare] = nodes_with(before, "spare")
        os.killpg(victim["pid"], signal.SIGKILL)
        after = job.until_training(spares=1, generation=generation)
        workers = {node["id"]: node["worker_pids"] for node in nodes_with(after, "active")}
        kept = [node for node in nodes_with(before, "active") if node["id"] != victim["id"]]
        assert workers == {node["id"]: node["worker_pids"] for node in [*kept, spare]}
        before = after
    job.finish()
    job.assert_undisturbed_result()
    assert len(job.events("node_requested")) == 3 + 1 + 3
    assert job.values("diagnosed", "node") == ["node-1", "node-2", "node-3"]
    assert all(redone <= 1 for redone in job.values("recovered", "steps_redone"))


def test_with_no_spare_the_survivors_wait_in_their_processes(site):
    faults = [fault(3, 4, "backward", "kill-node"), fault(0, 8, "forward")]
    job = site.trainer({"faults": faults}, nodes=2, procs_per_node=2)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert "no spare" in job.values("waiting", "reason")[-1]
    assert len({entry["pid"] for entry in job.notes("entries") if entry["rank"] == 1}) == 1
    checks = {event["node"]: event["probes"] for event in job.events("node_checked")}
    assert [(probe["name"], probe["passed"]) for probe in checks["node-3"]] == [
        ("gpus", True),
        ("compute", True),
        ("memory", True),
        ("disk", True),
        ("collective", True),
    ]


@pytest.mark.extended
def test_a_frozen_node_is_found_by_its_heartbeats_and_not_by_the_collective_s_timeout(site):
    job = site.trainer(ENDLESS, nodes=3, spares=1).start()
    frozen = nodes_with(job.until_training(spares=1), "active")[0]
    site.regrow("fault", "job", "freeze-node", "--node", frozen["id"])
    job.until_training(spares=1, generation=2)
    wait_for(lambda: frozen["pid"] not in [process.pid for process in site.processes()])
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("diagnosed", "cause") == ["node_silent"]
    assert job.values("state_restored", "rung") == ["new", "in-process"]


@pytest.mark.parametrize(
    ("nodes", "procs", "more"),
    [
        (2, 1, {}),
        pytest.param(2, 2, {"ddp": True}, marks=pytest.mark.extended),
        pytest.param(5, 1, {}, marks=pytest.mark.soak),
    ],
)
def test_a_fault_in_the_user_s_collective_after_the_optimizer_costs_that_step(
    site, nodes, procs, more
):
    options = {"log_collective": True, "faults": [fault(1, 8, "stepped", "kill-node")], **more}
    job = site.trainer(options, nodes=nodes, procs_per_node=procs, checkpoints=NO_SNAPSHOTS)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    restored = job.events("state_restored")[-1]
    assert (restored["rung"], restored["step"]) == ("in-process", 7)


def test_a_second_fault_can_land_in_a_recovery_or_after_the_loop(site):
    faults = [
        fault(2, 4, "forward"),
        fault(0, None, "setup", "kill-node", after=0),
        fault(1, None, "setup", after=1),
        fault(0, None, "end", "kill-node"),
    ]
    job = site.trainer({"faults": faults, "ddp": True}, nodes=3)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert set(job.values("state_restored", "rung")[1:]) == {"in-process"}
    assert not any(job.values("diagnosed", "counted"))


@pytest.mark.extended
@pytest.mark.parametrize(("rank", "call"), [(0, "isend"), (1, "init_process_group")])
def test_a_peer_can_die_while_it_sends_state_or_while_the_ranks_connect(site, rank, call):
    (site.folder / "sitecustomize.py").write_text(DIES_IN_A_CALL.format(rank=rank, call=call))
    faults = [fault(2, 5, "forward")]
    job = site.trainer({"faults": faults}, nodes=3, env={"PYTHONPATH": str(site.folder)})
    job.run()
    job.assert_faults_fired()
    assert (site.folder / "died").exists()
    job.assert_undisturbed_result()
    # On a busy machine, the others can get as far as restoring before the dying one is gone.
    assert set(job.values("state_restored", "rung")[1:]) == {"in-process"}
    assert len(job.events("diagnosed")) == 2


DIES_IN_A_CALL = """
import os, pathlib, signal, torch.distributed as dist
call = dist.{call}
def dying(*args, **kwargs):
    if (os.getenv("TORCHELASTIC_RESTART_COUNT"), os.getenv("RANK")) == ("1", "{rank}"):
        if "{call}" == "init_process_group":  # leave an address for its peers to wait on
            import threading
            threading.Thread(target=call, args=args, kwargs=kwargs).start()
            while kwargs["store"].num_keys() < 3:
                pass
        pathlib.Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return call(*args, **kwargs)
dist.{call} = dying
"""

SWALLOWS = """
import os, pathlib, signal, torch, torch.distributed as dist, regrow

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    data = run.data(torch.ones(4, 1), global_batch=4, micro_batch=2)
    def dies_before(collective, step):
        marker = pathlib.Path(f"fired-{step.number}")
        if run.rank == 1 and step.number == collective and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    try:
        for step in run.steps(12, data=data, model=model, optimizer=optimizer):
            for x in step.micro_batches():
                step.backward(model(x).mean())
            dies_before(4, step)
            dist.all_reduce(torch.ones(1), async_op=True).wait()
            try:
                dies_before(8, step)
                dist.all_reduce(torch.ones(1))
                optimizer.step()
            except Exception:
                print("skipped a step")
    except Exception:
        print("left the loop")
    print("weight", model.weight.item())
train()
"""


def test_a_script_that_swallows_exceptions_neither_skips_a_step_nor_ends_early(site):
    job = site.script(SWALLOWS, nodes=2)
    said = job.run().stdout
    assert len(list(site.folder.glob("fired-*"))) == 2
    assert "left the loop" in said
    assert "skipped a step" not in said
    assert "weight -12.0" in said
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process"]


@pytest.mark.extended
def test_all_ranks_end_on_the_same_step_when_the_data_runs_out(site):
    options = {"steps": None, "epochs": 2, "faults": [fault(1, 6, "reduced")]}
    job = site.trainer(options, nodes=3)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert {(end["rank"], end["step"]) for end in job.notes("ends")} == {(0, 6), (1, 6), (2, 6)}


@pytest.mark.soak
def test_twenty_kills_do_not_touch_a_budget_of_two_restarts(site):
    kinds = ["kill", "kill-node"]
    faults = [fault(n % 3, n + 2, "backward", kinds[n % 2]) for n in range(20)]
    job = site.trainer(
        {"steps": 24, "faults": faults}, nodes=3, spares=1, recovery={"max_restarts": 2}
    )
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert job.values("diagnosed", "counted") == [False] * 20


@pytest.mark.extended
def test_a_spare_that_dies_is_replaced_and_training_never_notices(site):
    job = site.trainer(ENDLESS, nodes=2, spares=1).start()
    [spare] = nodes_with(job.until_training(spares=1), "spare")
    site.regrow("fault", "job", "kill-worker", "--node", spare["id"])
    job.until(
        lambda now: (
            [n["worker_pids"] for n in nodes_with(now, "spare")] not in ([], [spare["worker_pids"]])
        )
    )
    site.regrow("fault", "job", "kill-node", "--node", spare["id"])
    job.until(lambda now: [node["id"] for node in nodes_with(now, "spare")] == ["node-4"])
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("generation_started", "generation") == [1]


@pytest.mark.extended
def test_a_survivor_that_is_stuck_in_its_own_code_is_started_again(site):
    job = site.script(STUCK, nodes=3, recovery={"rejoin_timeout": 1})
    job.run()
    assert any("rank 1 did not come back" in reason for reason in job.values("notice", "reason"))
    assert job.status()["step"] == 5
    assert set(job.values("state_restored", "rung")[1:]) == {"in-process"}


STUCK = """
import os, pathlib, signal, threading, time, torch, regrow
stuck, fired = pathlib.Path("stuck"), pathlib.Path("fired")

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = run.data(torch.ones(6, 1), global_batch=6, micro_batch=2)
    for step in run.steps(5, data=data, model=model, optimizer=optimizer):
        if step.number == 3 and run.rank == 1 and not stuck.exists():
            stuck.touch()
            threading.Event().wait()
        if step.number == 3 and run.rank == 2 and not fired.exists():
            while not stuck.exists():
                time.sleep(0.01)
            fired.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            for x in step.micro_batches():
                step.backward(model(x).mean())
        except Exception:
            raise SystemExit("an interrupt must not be an Exception")
        optimizer.step()
train()
"""


UPLOADS = """
import pathlib, time, regrow

@regrow.resilient
def train(run):
    while run.rank == 0 and not pathlib.Path("go").exists():
        time.sleep(0.02)
    return f"rank {run.rank} has its result"

print(train())
"""


def test_rank_0_may_work_on_in_the_function_after_the_others_have_returned(site):
    job = site.script(UPLOADS, nodes=2).start()
    wait_for(lambda: job.events("worker_returned"))
    [worker] = map(psutil.Process, job.status()["nodes"][1]["worker_pids"])
    wait_for(lambda: not worker.net_connections("tcp"), "rank 1 to leave the group")
    (site.folder / "go").touch()
    job.wait()
    assert "rank 0 has its result" in job.terminal()
    assert not job.events("diagnosed")
