"""The tests share one cluster, so none may leave a mark on it."""

from pathlib import Path

import pytest

from harness import wait_for

pytestmark = pytest.mark.extended


def test_a_machine_that_was_down_takes_one_job_after_another(cluster):
    cluster.allocate(2)
    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME", check=False)
    cluster.reset()

    other = cluster.occupy("--nodelist=n2", "--wrap=touch started; exec sleep 3000")
    wait_for(Path("started").exists)
    cluster.run("scancel", other)
    wait_for(lambda: not cluster.jobs())
    shown = cluster.run("srun", "--immediate", "--nodelist=n2", "printenv", "SLURMD_NODENAME")
    assert shown == "n2"
