"""One job, and 200 random faults. CHAOS_FAULTS and CHAOS_SEED set their number and their order."""

import os
import random
import time
from collections import Counter

import pytest

from chaos import KINDS, SIZES, USUAL_SIZE, Chaos, plan
from growth import Census
from harness import ENDLESS

FAULTS = int(os.environ.get("CHAOS_FAULTS", "200"))
KEPT = 3
JOB = {
    "nodes": USUAL_SIZE,
    "spares": 1,
    "elastic": {
        "sizes": SIZES,
        **{"scale_up_after": 0, "shrink_after": 0.5, "max_backoff": 0, "grace": 30},
    },
    "checkpoints": {"every": "30 steps", "keep": KEPT},
    "health": {"hang_timeout": 2, "audit_budget": "20%"},
    "recovery": {"max_restarts": 0, "heartbeat_timeout": 2},
}
# What may be added in all, and for each fault.
ALLOWED = {
    "processes": (0, 0),
    "files in /dev/shm": (0, 0),
    # A pool's connection or thread may be there at one count and not at another.
    "descriptors": (2, 0),
    "threads": (1, 0),
    "memory kB": (2000, 0),  # the allocators keep what a peak has made them take
    # One checkpoint, of which a rollback leaves fewer for a while.
    "files": (5, 0),
    "other kB": (150, 0),
    # These are the job's record. The logs are cut back at a size that no test reaches.
    "journal kB": (0, 10),
    "logs kB": (50, 5),
    "curve kB": (float("inf"), 0),  # it grows with the steps, and not with the faults
}


def is_too_much(change):
    slack, each = ALLOWED[change.measure]
    return change.late > change.early + slack + each * change.apart


@pytest.mark.soak
@pytest.mark.timeout(600 + 30 * FAULTS)
def test_random_faults_of_every_kind_change_no_bit_and_leave_nothing_behind(site):
    seed = int(os.environ.get("CHAOS_SEED") or random.SystemRandom().randrange(10**6))
    print(again := f"CHAOS_SEED={seed} CHAOS_FAULTS={FAULTS}")
    (temporary := site.folder / "tmp").mkdir()
    site.env["TMPDIR"] = str(temporary)
    job = site.trainer(ENDLESS | {"audit": True, "batch_seconds": 0.02}, **JOB).start()
    chaos, census = Chaos(job, seed), Census(job, temporary)
    job.until_event("checkpoint_saved")
    began = time.monotonic()
    for number, turn in enumerate(plan(FAULTS, seed), start=1):
        print(f"{time.monotonic() - began:5.0f} s  fault {number}: {turn}", flush=True)
        try:
            chaos.play(turn)
            if number % 10 == 0:
                chaos.resize(USUAL_SIZE)
                chaos.settle()
                census.take(number, chaos.state)
        except BaseException as error:
            error.add_note(f"At fault {number}, {turn.kind}, with {again}:\n{chaos.tail()}")
            raise
    job.finish()
    changes = list(census.changes(least_faults=FAULTS // 5))
    print(f"{time.monotonic() - began:5.0f} s  {job.status()['step']} steps, {chaos.fired}")
    print(f"{len(job.events('resized'))} resizes; cut short: {chaos.overlaps}")
    print("state from", Counter(job.values("state_restored", "rung")), *changes, sep="\n")

    assert (set(chaos.fired), chaos.fired.total()) == (set(KINDS), FAULTS)
    job.assert_undisturbed_result()
    assert not list(filter(is_too_much, changes))
    assert not census.left_in_shared_memory()
    # After corruption, the checkpoints since the last audit are kept for the user to look at.
    assert len(list(job.folder.glob("checkpoints/set-aside/*"))) <= KEPT * chaos.fired["flip-bits"]
    # On a busy machine any node may miss its heartbeats.
    unharmed = [one for one in job.events("node_lost") if one["node"] not in chaos.hit]
    assert not [one for one in unharmed if one["how"] != "silent"]
    for log in [job.folder / "controller.log", *job.folder.glob("nodes/*.log")]:
        assert "Traceback" not in log.read_text(), log
    if FAULTS >= 200:
        assert min(chaos.overlaps["in-a-recovery"], chaos.overlaps["in-a-resize"]) > 0
        assert {"agent", "worker"} <= {change.role for change in changes}
        assert max(one.watched for one in changes if one.role == "controller") > FAULTS / 2
