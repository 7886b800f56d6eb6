"""Whether NCCL takes so many ranks here, with none of Regrow's code."""

import json
import os
import re
import subprocess
import sys
import time

from harness import ROOT

_SECONDS = 60
_SCRIPT = ROOT / "tests" / "gpu" / "collectives.py"


def probe(bench):
    """Ranks that hang are left alive, for their stacks."""
    folder, ranks = bench.site.folder, []
    for rank in range(bench.nccl):
        with (folder / f"rank-{rank}.log").open("w") as log:
            command = [sys.executable, "-P", _SCRIPT, bench.backend, str(rank), str(bench.nccl)]
            env = os.environ | bench.environment()
            ranks.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
    deadline, codes = time.monotonic() + _SECONDS, [None]
    while None in codes and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.1)
        codes = [one.poll() for one in ranks]
    seen = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    assert len(seen) == bench.nccl, _what_happened(bench, codes)
    # Trouble in the teardown alone must not keep the rows that need NCCL from running.
    ending = "" if codes == [0] * bench.nccl else f". But {_what_happened(bench, codes)}"
    for one in ranks:
        one.kill()
        one.wait()
    hosts = {one["host"] for one in seen}
    assert len(hosts) == bench.nccl or not bench.shares_a_gpu, f"NCCL_HOSTID was {hosts}"
    network = "".join(f", network {name}" for name in bench.nccl_said(r"Using network (\S+)"))
    return (
        f"{bench.describe()}{network}: five collectives are right, a small all-reduce takes "
        f"{max(one['latency'] for one in seen) * 1000:.1f} ms, and a large one makes "
        f"{min(one['rate'] for one in seen) / 1e9:.2f} GB/s{ending}"
    )


def _what_happened(bench, codes):
    rank = next((at for at, code in enumerate(codes) if code), None)
    how = f"no end in {_SECONDS} s" if rank is None else f"rank {rank} ended with {codes[rank]}"
    log = (bench.site.folder / f"rank-{rank or 0}.log").read_text(errors="replace")
    stages = re.findall(r"^trying (.*)", log, re.MULTILINE) or ["imports"]
    warnings = bench.nccl_said(r"NCCL WARN (.*)")[:3] or ["nothing"]
    errors = re.findall(r"[\w.]*Error: .*", log)[-1:] or ["nothing"]
    return f"{how}, in {stages[-1]}. NCCL warned: {'; '.join(warnings)}. torch raised: {errors[0]}"
