"""The faults that only NCCL has. The end-to-end tests also run these over a fake of it."""

import json

import sharding
import without_prefect
from gpu.rows.recovery import finished
from harness import fault

QUICK = {"hang_timeout": 2}


def _processes(job):
    return len({entry["pid"] for entry in job.notes("entries")})


def _recovers_step_4(bench, job):
    assert set(sharding.restores(job)) == {("in-process", 4)}, sharding.restores(job)
    bench.assert_backend(job)
    return f"no state lost, in {_processes(job)} processes"


def late_interrupt(bench, layout, stall=None, **fields):
    """One rank aborts while another has yet to hear of the fault.

    This model sends nothing over gloo in a step, which would tell of the fault by itself.
    """
    faults = [fault(2, 5, "start", "stall-agent", **stall or {}), fault(1, 5, "forward")]
    job = bench.script("sharded.py", {"layout": layout, "faults": faults}, nodes=3, **fields)
    without_prefect.run(job)
    job.assert_faults_fired()
    sharding.assert_undisturbed(job)
    assert _processes(job) == 4, "a survivor was started again"
    return _recovers_step_4(bench, job)


def second_fault(bench, point):
    """As NCCL starts, or as its first all-to-all connects every pair of ranks."""
    step = None if point == "nccl-start" else 5
    faults = [fault(2, 5, "forward"), fault(1, step, point, attempt=1)]
    job = bench.trainer({"faults": faults}, nodes=3, checkpoints={"snapshot_every": "never"})
    finished(job)
    assert not any(job.values("diagnosed", "counted")), job.values("diagnosed", "reason")
    return _recovers_step_4(bench, job)


def hung_gpu(bench, point):
    job = bench.trainer({"faults": [fault(1, 5, point, "hang-gpu")]}, nodes=3, health=QUICK)
    finished(job)
    bench.assert_backend(job)
    [reason] = job.values("diagnosed", "reason")
    assert job.verdicts() == [("hang", "restart", "node-2")], reason
    assert sharding.restore_tiers(job) == ["in-process"], sharding.restore_tiers(job)
    assert _processes(job) == 4, "a survivor was started again"
    return reason


def deadlock(bench):
    """No link can be cut on one machine, but this has the nodes probe theirs."""
    job = bench.trainer({"faults": [fault(1, 5, "forward", "deadlock")]}, nodes=3, health=QUICK)
    finished(job)
    assert job.verdicts() == [("hang", "restart", None)], job.values("diagnosed", "reason")
    [reason] = job.values("links_probed", "reason")
    assert "every probe passed" in reason, reason
    return f"{reason}; {_recovers_step_4(bench, job)}"


def admission(bench):
    probes = json.loads(bench.site.regrow("check", "--json", "--seconds", 1).stdout)["probes"]
    assert {one["result"] for one in probes} == {"passed"}, probes
    assert "nccl-network" in [one["name"] for one in probes], probes
    return "; ".join(one["detail"] for one in probes if "nccl" in one["name"])
