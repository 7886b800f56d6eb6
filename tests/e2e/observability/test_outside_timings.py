"""The ledger of a real job, against the times at which its workers say that they made each step."""

import json
import time
from itertools import pairwise

import pytest

from harness import fault
from in_process_cli import regrow

FAULTS = [fault(1, 15, "forward", "freeze-node"), fault("all", 59, "forward", "kill-node")]


def split_from_outside(job):
    """Each pause between two steps is a new step, a repeated one, or holds a fault."""
    ends = [(note["time"], note["step"]) for note in job.notes("samples") if note["rank"] == 0]
    struck = [path.stat().st_mtime for path in job.out.glob("fired-*")]
    split, reached = {"new": [], "repeated": [], "down": []}, 1
    for (before, _), (after, step) in pairwise(ends):
        down = any(before < when < after for when in struck)
        split["down" if down else "new" if step > reached else "repeated"].append(after - before)
        reached = max(reached, step)
    return split, ends[-1][0] - ends[0][0]


@pytest.mark.extended
def test_each_part_agrees_with_the_workers_own_clocks(site):
    options = {"steps": 80, "batch_seconds": 0.04, "faults": FAULTS}
    job = site.trainer(options, nodes=2, spares=1, checkpoints={"every": "30 steps"})
    began = time.time()
    job.run()
    ended = time.time()
    job.assert_faults_fired()
    job.assert_undisturbed_result()

    ledger = json.loads(regrow("report", "job", "--json"))
    seconds, (outside, stepping) = ledger["seconds"], split_from_outside(job)
    assert [one["rung"] for one in ledger["incidents"]] == ["in-process", "storage"]
    assert began < ledger["began"] < ledger["ended"] < ended
    assert sum(seconds.values()) == pytest.approx(ledger["ended"] - ledger["began"])

    # From outside, the step on either side of a fault cannot be told from the recovery.
    slack = 6 * max(outside["new"])

    def total(*parts):
        return pytest.approx(sum(seconds[part] for part in parts), abs=slack)

    assert sum(outside["new"]) == total("kept", "checkpoint")
    assert sum(outside["repeated"]) == total("redone")
    assert sum(outside["down"]) == total("detect", "replace", "waiting", "resume")
    assert ledger["wall_seconds"] - stepping == total("start_up")
    assert sum(outside["down"] + outside["repeated"]) == pytest.approx(
        ledger["down_seconds"], abs=slack
    )
    assert ledger["node_hours"]["kept"] * 3600 == pytest.approx(2 * seconds["kept"])
