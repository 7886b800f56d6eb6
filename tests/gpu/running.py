"""Runs one row in a process of its own, and ends whatever that has started."""

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import time

import psutil

from gpu import evidence
from gpu.table import FAILED, Outcome

_EXIT_SECONDS = 10


def run_row(row, gpus, folder, *, seconds, stop, evidence_folder):
    """Until it ends, `seconds` have passed, or the event `stop` is set."""
    (temporary := folder / "tmp").mkdir(parents=True)
    (folder / "row.pickle").write_bytes(pickle.dumps((row, gpus)))
    began = time.monotonic()
    with (folder / "row.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "gpu.one_row", folder],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(temporary)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C must leave it alive until its stacks are taken
        )
    try:
        while process.poll() is None and time.monotonic() < began + seconds and not stop.wait(0.1):
            pass
        outcome = Outcome(*_result(process, row, folder, seconds, stop), time.monotonic() - began)
        if outcome.result == FAILED:
            evidence.collect(folder, _started_with(temporary), evidence_folder)
    finally:
        _end(process, temporary)
        shutil.rmtree(folder, ignore_errors=True)
    return outcome


def _result(process, row, folder, seconds, stop):
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / "outcome.json").read_text())
    if (code := process.poll()) is not None:
        how = f"signal {-code}" if code < 0 else f"code {code}"
        return FAILED, f"its process ended with {how}"
    why = "no time was left" if seconds < row.seconds else "its limit was reached"
    return (
        FAILED,
        "interrupted" if stop.is_set() else f"still running at {seconds:.0f} s, when {why}",
    )


def _started_with(temporary):
    """Nodes and Prefect's server leave their parents behind, but all keep the row's TMPDIR."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(temporary):
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


def _end(own, temporary):
    """Again and again, as a controller replaces the nodes that it loses."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while (left := _started_with(temporary)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.1)
    own.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # the driver can hold a killed process
        own.wait(1)
