"""benchmarks/llama.py as a row."""

import json
import os
import subprocess
import sys

from gpu.table import GoalMissed
from harness import ROOT


def llama(bench, layout):
    folder = bench.site.folder / "benchmark"
    flags = ["--layout", layout, "--backend", bench.backend, "--keep", folder]
    flags += [] if bench.gpus else ["--cpu"]
    command = [sys.executable, ROOT / "benchmarks" / "llama.py", *flags]
    code = subprocess.run(command, env=os.environ | bench.environment()).returncode
    results = folder / "results.json"
    assert results.exists(), f"it ended with code {code} and no figures; see row.log"
    found = json.loads(results.read_text())
    text = ". ".join([f"{found['setting']}, {bench.describe()}", *found["lines"]])
    if not found["met"]:
        raise GoalMissed(text)
    return text
