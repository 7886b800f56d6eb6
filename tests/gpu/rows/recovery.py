"""Small jobs through real faults, each against an undisturbed run."""

import time

import elasticity
import sharding
import without_prefect
from harness import ENDLESS, fault
from regrow.core.job.status import role_of

TWO_KILLS = [fault(1, 4, "backward"), fault(0, 8, "reduced", "kill-node")]
EACH_STEP = {"snapshot_every": "1 step"}


def restore_tiers(job):
    return job.values("state_restored", "rung")[1:]


def pids(job, rank):
    return {entry["pid"] for entry in job.notes("entries") if entry["rank"] == rank}


def finished(job):
    without_prefect.run(job)
    job.assert_faults_fired()
    job.assert_undisturbed_result()


def survives(bench, faults=TWO_KILLS, **options):
    """The trainer draws dropout masks on its device, so equal bits need its generator seeded."""
    job = bench.trainer({"faults": faults, **options}, nodes=2)
    finished(job)
    backend = bench.assert_backend(job)
    assert restore_tiers(job) == ["in-process"] * len(faults), (
        f"state came from {restore_tiers(job)}"
    )
    assert len(pids(job, 0) | pids(job, 1)) == 2 + len(faults), "a survivor was started again"
    assert not any(entry["old_models"] for entry in job.notes("entries")), "a model was kept"
    exact = not options.get("ddp")
    chosen = {end["deterministic"] for end in job.notes("ends")}
    assert chosen == {exact and bool(bench.gpus)}, f"deterministic kernels: {chosen}"
    return f"{'same bits' if exact else 'within rounding'} over {backend}, from a live peer"


def aborts_alone(bench):
    job = bench.trainer({"faults": [fault(0, 5, "forward", "raise")], "ddp": True})
    finished(job)
    backend = bench.assert_backend(job)
    assert restore_tiers(job) == ["in-process"], f"state came from {restore_tiers(job)}"
    assert len(pids(job, 0)) == 1, "the worker was started again"
    return f"{backend} ended and formed again in one process"


def warm_spare(bench):
    def spares(state):
        return [node for node in state.nodes.values() if role_of(state, node) == "spare"]

    job = bench.trainer(ENDLESS, nodes=2, spares=1)
    with without_prefect.controlled(job) as controller:
        without_prefect.until_steps_flow(controller, size=2, generation=1)
        without_prefect.until(controller, spares, "a spare")
        state, killed = controller.state, time.time()
        [pid] = spares(state)[0].worker_pids
        elasticity.kill([{"pid": state.nodes[state.members[1]].pid}])
        without_prefect.until_steps_flow(controller, size=2, generation=2)
        (job.out / "finish").touch()
    job.assert_undisturbed_result()
    [entry] = [entry for entry in job.notes("entries") if entry["pid"] == pid]
    if not bench.gpus:
        return "the spare's worker took the rank"
    assert entry["cuda_started"] < killed, "the spare started CUDA only after the fault"
    assert entry["allocations"], "the spare had computed nothing"
    return f"CUDA started {killed - entry['cuda_started']:.1f} s before the fault"


def broken_context(bench):
    faults = [fault(1, 5, "forward", "break-device")]
    job = bench.trainer({"faults": faults}, nodes=2)
    finished(job)
    bench.assert_backend(job)
    assert (len(pids(job, 0)), len(pids(job, 1))) == (1, 2), "only rank 1 should be a new process"
    assert restore_tiers(job) == ["in-process"], f"state came from {restore_tiers(job)}"
    assert job.values("diagnosed", "counted") == [True], "it should count as one restart"
    return "a new process for that rank, one restart counted, same bits"


def hang(bench):
    """The other rank waits inside a collective, where nothing but an abort reaches it."""
    faults = [fault(1, 6, "forward", "hang")]
    job = bench.trainer({"faults": faults}, nodes=2, health={"hang_timeout": 4})
    finished(job)
    backend = bench.assert_backend(job)
    found = [(one["cause"], one["rank"]) for one in job.events("diagnosed")]
    assert found == [("hang", 1)], f"the diagnoses were {found}"
    assert len(pids(job, 0) | pids(job, 1)) == 3, "the rank that waited was started again"
    return f"the right rank was named, and the other freed from {backend}"


def snapshots(bench):
    """Every worker is killed, so that only the agents hold a step."""
    options = {"faults": [fault("all", 7, "reduced")]}
    job = bench.trainer(options, nodes=2, checkpoints=EACH_STEP)
    finished(job)
    bench.assert_backend(job)
    assert restore_tiers(job) == ["memory"], f"state came from {restore_tiers(job)}"
    return f"same bits, from the snapshot of step {job.values('state_restored', 'step')[1]}"


def shards_survive(bench, layout, nodes, tier):
    options = {"layout": layout, "faults": [fault(1, 6, "forward", "kill-node")]}
    checkpoints = EACH_STEP if tier == "memory" else {"snapshot_every": "never"}
    job = bench.script("sharded.py", options, nodes=nodes, checkpoints=checkpoints)
    without_prefect.run(job)
    job.assert_faults_fired()
    sharding.assert_undisturbed(job)
    backend = bench.assert_backend(job)
    assert restore_tiers(job) == [tier], f"state came from {restore_tiers(job)}"
    assert len({one["pid"] for one in job.notes("entries")}) == nodes + 1, "a survivor was lost"
    return f"within rounding over {backend}, from {'a live replica' if nodes > 2 else 'memory'}"
