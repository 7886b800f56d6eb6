"""torch.compile through a kill and a resize."""

import json
import subprocess
import sys

import torch

import elasticity
import without_prefect
from gpu.rows.recovery import TWO_KILLS
from harness import ENDLESS, SCRIPTS, assert_same


def compiles_once(bench, wrapper):
    # Whether torch compiles again does not depend on the back end, and Inductor is slow on a CPU.
    backend = "inductor" if bench.gpus or wrapper == "plain" else "aot_eager"
    options = {"wrapper": wrapper, "backend": backend, "faults": TWO_KILLS[:1], **ENDLESS}
    sizes = {"min_nodes": 2, "max_nodes": 3, **elasticity.NEVER}
    job = bench.script("compiled.py", options, nodes=2, elastic=sizes)
    with without_prefect.controlled(job) as controller:
        without_prefect.until_steps_flow(controller, size=2, generation=2)
        without_prefect.resize(controller, 3)
        (job.out / "finish").touch()
    job.assert_faults_fired()
    bench.assert_backend(job)
    entries, notes = job.notes("entries"), job.notes("compiled")
    assert not any(entry["old_weights"] for entry in entries), "an old model was kept alive"
    survivor = next(entry["pid"] for entry in entries if entry["rank"] == 0)
    assert sum(entry["pid"] == survivor for entry in entries) == 3, "rank 0 did not survive"
    # DDP's second step takes a path of its own, so the count has settled by the third.
    before, *_, after = [one for one in notes if one["pid"] == survivor and one["step"] >= 3]
    assert before["graphs"], "nothing was compiled"
    more = {count: after[count] - before[count] for count in ("frames", "graphs")}
    assert not any(more.values()), f"a survivor compiled again: {more}"
    newcomers = {entry["pid"] for entry in entries[2:]} - {survivor}
    misses = [one["cache_misses"] for one in notes if one["pid"] in newcomers]
    assert not any(misses), "a new worker did not find the kernels in this machine's cache"
    _assert_as_alone(job, exact=wrapper == "plain")
    return f"graphs: {before['graphs']} at first, none after a kill and a resize"


def _assert_as_alone(job, *, exact):
    """In a new process, as the compiler's helper processes last as long as theirs."""
    result = torch.load(job.out / "result.pt")
    (calm := job.out / "undisturbed").mkdir()
    options = {"out": str(calm), "steps": result["step"], "backend": job.options["backend"]}
    subprocess.run([sys.executable, SCRIPTS / "compiled.py", json.dumps(options)], check=True)
    assert_same(result, torch.load(calm / "result.pt"), exact=exact)
