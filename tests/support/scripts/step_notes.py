"""Tells a test which step a script is in, and keeps the script from ending before its faults."""

import json
import os
import time
from pathlib import Path


def note_step(out, step, **facts):
    """Call it once in each step, on every rank. `out` is the script's output folder."""
    note = {"step": step, "rank": int(os.environ.get("RANK", 0)), **facts}
    with Path(out, "steps.jsonl").open("a") as file:
        file.write(json.dumps(note) + "\n")
    limit = Path(out, "limit")
    while limit.exists() and step > int(limit.read_text()):
        time.sleep(0.005)
