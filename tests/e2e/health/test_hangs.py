"""Ranks that hang, and ranks that only look as if they did."""

import http.server
import threading
import time

import pytest

from harness import ENDLESS, SCRIPTS, fault

TIMEOUT = 3
QUICK = {"hang_timeout": TIMEOUT}
NO_RETRY = {"max_restarts": 0}


@pytest.mark.parametrize(
    ("nodes", "rank", "ddp"),
    [(3, 1, False), pytest.param(8, 5, True, marks=pytest.mark.soak)],
)
def test_the_rank_that_hangs_is_named_with_its_stack_and_none_that_waited(site, nodes, rank, ddp):
    options = {"ddp": ddp, "faults": [fault(rank, 6, "forward", "hang")]}
    job = site.trainer(options, nodes=nodes, health=QUICK, recovery=NO_RETRY)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    [found], members = job.events("diagnosed"), job.values("nodes_placed", "members")[0]
    assert (found["cause"], found["node"], found["rank"]) == ("hang", members[rank], rank)
    assert "in maybe_fail" in found["evidence"]
    assert f"{nodes - 1} ranks waited" in found["reason"]
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    assert not job.events("node_lost")


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["hang", pytest.param("freeze-worker", marks=pytest.mark.soak)])
def test_a_node_that_hangs_again_is_given_up(site, kind):
    job = site.trainer(ENDLESS, nodes=2, health=QUICK, recovery=NO_RETRY).start()
    for generation in (1, 2):
        job.until_training(generation=generation)
        site.regrow("fault", "job", kind, "--node", "node-2")
    job.until_training(generation=3)
    job.finish()
    job.assert_undisturbed_result()
    assert job.verdicts() == [("hang", "restart", "node-2"), ("hang", "replace", "node-2")]
    assert job.values("node_lost", "node") == ["node-2"]


@pytest.mark.soak
def test_a_pause_that_recurs_on_another_node_is_the_job_s_and_costs_one_restart(site):
    pauses = [fault(0, step, "start", "hang", seconds=3 * TIMEOUT, always=True) for step in (4, 8)]
    job = site.trainer({"faults": pauses}, nodes=2, health=QUICK, recovery=NO_RETRY)
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert job.verdicts() == [("hang", "restart", "node-1")]
    assert "long_section" in job.values("timeout_lengthened", "reason")[0]
    assert not job.events("node_lost")


class SlowSink(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        for _ in range(int(self.headers["Content-Length"]) // 2**14):
            self.rfile.read(2**14)
            time.sleep(0.05)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.extended
def test_a_rank_that_works_or_has_declared_its_pause_is_not_hung(site):
    with http.server.HTTPServer(("127.0.0.1", 0), SlowSink) as sink:
        threading.Thread(target=sink.handle_request, daemon=True).start()
        command = [SCRIPTS / "pausing.py", 3 * TIMEOUT, sink.server_port]
        job = site.job(command, nodes=2, health=QUICK)
        job.run()
    assert job.verdicts() == []
    assert site.regrow("logs", "job").stdout.count("long enough") == 7


STUCK = """
import ctypes, os, pathlib, runpy, sys, time, torch.distributed as dist
all_reduce, calls, how = dist.all_reduce, 0, sys.argv.pop(1)
def stuck_in_here(tensor):
    global calls
    calls += 1
    time.sleep(0.035)  # steps of 70 ms
    if calls == 30 and dist.get_rank() == 1 and not os.path.exists("fired"):
        pathlib.Path("fired").touch()
        if how == "holds the interpreter":
            ctypes.PyDLL(None).pause()
        while True:
            pass
    all_reduce(tensor)
dist.all_reduce = stuck_in_here
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    "how", [pytest.param("spins", marks=pytest.mark.soak), "holds the interpreter"]
)
def test_a_hang_is_found_in_a_script_with_its_own_loop(site, how):
    (site.folder / "script.py").write_text(STUCK)
    (calm := site.folder / "calm").mkdir()
    fields = {"nodes": 2, "health": QUICK, "recovery": NO_RETRY}
    job = site.job(["script.py", how, SCRIPTS / "own_loop.py", site.folder], **fields)
    job.run()
    site.job([SCRIPTS / "own_loop.py", calm], "calm", nodes=2).run()
    assert (site.folder / "own.pt").read_bytes() == (calm / "own.pt").read_bytes()
    assert job.verdicts() == [("hang", "restart", "node-2")]
    assert "stuck_in_here" in job.values("diagnosed", "evidence")[0]


DIES_SAVING = """
import os, pathlib, runpy, signal, sys
def watch(event, arguments):
    saving = event == "os.rename" and "step-" in str(arguments[1])
    if saving and pathlib.Path("armed").exists():
        os.remove("armed")
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.soak
def test_a_kill_during_a_save_costs_one_restart_however_long_the_job_goes_on(site):
    job = site.trainer(ENDLESS, nodes=2, health=QUICK, checkpoints={"every": "20 steps"})
    (site.folder / "wrapper.py").write_text(DIES_SAVING)
    path = site.folder / "job.yaml"
    path.write_text(path.read_text().replace('"command": [', '"command": ["wrapper.py", '))
    job.start().until_training()
    (site.folder / "armed").touch()
    job.until_training(generation=2)
    job.until_steps_span(3 * TIMEOUT)
    job.finish()
    job.assert_undisturbed_result()
    assert job.verdicts() == [("worker_killed", "restart", "node-1")]


@pytest.mark.extended
def test_a_hang_after_the_loop_is_found_although_nobody_waits(site):
    job = site.trainer(
        {"faults": [fault(0, None, "end", "hang")]}, nodes=2, health={"hang_timeout": 2}
    )
    job.run()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    assert job.verdicts() == [("hang", "restart", "node-1")]


@pytest.mark.extended
def test_a_stop_does_not_wait_for_a_rank_that_hangs(site):
    job = site.trainer({"faults": [fault(1, 6, "forward", "hang")]}, nodes=2).start()
    job.until(lambda _: list(job.out.glob("fired-*")))
    job.process.terminate()
    job.wait(code=3)
    assert (job.values("worker_failed", "how")[0], job.checkpoints()[-1]) == ("hang", 5)
