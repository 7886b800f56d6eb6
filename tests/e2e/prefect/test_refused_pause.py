"""A pause that would lose steps is refused."""

import pytest

from harness import wait_for
from prefect_server import Server, state_of, suspend

# Like Lightning, it handles SIGTERM and saves nothing.
SAVES_NOTHING = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
with open("starts", "a") as starts:
    print("started", file=starts)
while not pathlib.Path("finish").exists():
    time.sleep(0.05)
"""


@pytest.mark.extended
def test_a_script_that_cannot_save_goes_on_and_so_does_its_run(site, prefect_api):
    server, job = Server(prefect_api), site.script(SAVES_NOTHING).start()
    wait_for(lambda: (site.folder / "starts").exists() and job.events("flow_linked"))
    for times in (1, 2):
        suspend(server, job, 3600)
        job.until_event("pause_ended", times)
        wait_for(lambda: state_of(server, job) == "RUNNING")
    (site.folder / "finish").touch()
    job.wait(code=0)
    assert (site.folder / "starts").read_text() == "started\n"
    assert sum("the pause is refused" in one for one in job.values("notice", "reason")) == 2
    assert not job.events("ranks_paused") + job.events("diagnosed")
