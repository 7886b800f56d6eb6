"""Many nodes, and much output."""

import json
import subprocess
import sys

import pytest

from harness import ROOT, wait_for
from regrow.infra.system import log_files


@pytest.mark.extended
def test_prefect_gets_task_runs_for_each_incident_and_not_for_each_node(site):
    words = [ROOT / "benchmarks/scale.py", "--control=128", "--faults=1", "--calm-seconds=0.1"]
    got = json.loads(subprocess.check_output([sys.executable, *words], env=site.env))
    assert got["lost"] == 1 + 32
    assert got["journal_bytes"] < 10_000
    assert max(got["tasks"].values()) <= 8, got["tasks"]


@pytest.mark.soak
def test_a_flood_of_output_costs_no_node_and_only_so_much_disk(site):
    job = site.script(
        "import os\n"
        "while not os.path.exists('finish'): print(('x' * 999 + '\\n') * 1000, end='')\n"
        "print('the last line')\n",
        nodes=2,
    ).start(stdout=subprocess.DEVNULL)
    job.until_training(step=0)
    wait_for(log_files.parts(job.folder / "workers.log")[-2].exists, "workers.log to rotate")
    (site.folder / "finish").touch()
    job.wait()
    assert not job.events("node_lost")
    assert all(one.stat().st_size < 2 * log_files.PART_BYTES for one in job.folder.rglob("*.log*"))
    everything = list(job.folder.glob("workers.log*"))
    assert sum(one.read_bytes().count(b"] the last line\n") for one in everything) == 2
    for one in everything:
        one.unlink()
