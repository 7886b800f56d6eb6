"""Rank 0 works on long after the other ranks have left."""

import time

import pytest

from harness import wait_for
from without_prefect import controlled

pytestmark = pytest.mark.soak

SHORTEST = {"heartbeat_timeout": 3, "rejoin_timeout": 2, "stop_timeout": 1, "orphan_timeout": 2}
UPLOAD = """
import os, pathlib, time, regrow

def upload(run=None):
    if os.environ["RANK"] == "0":
        with open("upload", "w", buffering=1) as file:
            while not pathlib.Path("go").exists():
                print("x" * 10_000, file=file)
                time.sleep(0.02)
            print("whole", file=file)
"""


@pytest.mark.parametrize(
    ("call", "left"),
    [("upload()", "worker_finished"), ("regrow.resilient(upload)()", "worker_returned")],
    ids=["unmodified", "resilient"],
)
def test_rank_0_s_last_upload_may_outlast_every_timeout(bare_site, call, left):
    job = bare_site.script(UPLOAD + call, nodes=3, recovery=SHORTEST, health={"hang_timeout": 2})
    with controlled(job):
        wait_for(lambda: len(job.events(left)) == 2)
        end = time.monotonic() + 4 * max(SHORTEST.values())
        wait_for(lambda: time.monotonic() > end)
        (bare_site.folder / "go").touch()
    assert (bare_site.folder / "upload").read_text().endswith("x\nwhole\n")
    assert job.values("generation_started", "generation") == [1]
