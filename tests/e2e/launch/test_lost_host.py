"""The node that runs the flow is lost, and the other launchers go on."""

import copy
import signal
import sys

import psutil
import pytest

from harness import Site, nodes_with, wait_for
from launchers import codes, rendezvous_flags, start_host, trainer
from namespaces import CONTROLLER, Network, why_unavailable

TAKES_OVER = "so this one takes job over"


def elsewhere(site, prefix=(), **variables):
    there = copy.copy(site)
    there.program = [*prefix, sys.executable, "-m", "regrow"]
    there.env = site.env | variables
    return there


def leader(job):
    return int((job.folder / "controller.pid").read_text().split()[0])


def join(job, site, *words):
    """Returns once the launcher has its turn, so that they join in the order of these calls."""
    before = set(job.folder.glob("launchers/*.turn"))
    launcher = site.start("launch", *words)
    wait_for(lambda: set(job.folder.glob("launchers/*.turn")) - before or launcher.poll())
    assert launcher.poll() is None, job.terminal()
    return launcher


def start(job, *words):
    start_host(job, *words)
    wait_for(lambda: list(job.folder.glob("launchers/*.turn")))
    return job.process


def workers_under(status, launcher):
    family = {process.pid for process in psutil.Process(launcher.pid).children(recursive=True)}
    return {pid for node in status["nodes"] for pid in node["worker_pids"] if pid in family}


def hand_over(job, lost, successor):
    terms = len(job.events("taken_over"))
    for launcher in lost:
        launcher.kill()
    assert codes(lost) == [-signal.SIGKILL] * len(lost)
    job.process = successor
    job.until_event("taken_over", terms + 1)
    wait_for(lambda: leader(job) not in [launcher.pid for launcher in lost])
    assert leader(job) == successor.pid


@pytest.mark.extended
def test_the_next_node_takes_over_twice_and_the_first_command_joins_again(site):
    job, script = trainer(site)
    words = [*rendezvous_flags(2), *script]
    first = start(job, *words)
    second, third = join(job, site, *words), join(job, site, *words)
    workers = workers_under(job.until_training(spares=1), second)

    hand_over(job, [first], second)
    status = job.until_training(generation=2)
    assert workers == workers_under(status, second) != set()
    workers = workers_under(status, third)

    # With no spare, it waits for a node.
    hand_over(job, [second], third)
    late = join(job, site, *words)
    assert workers == workers_under(job.until_training(generation=3), third) != set()
    job.finish()
    assert codes([late]) == [0]
    assert job.values("taken_over", "term") == [1, 2]
    assert len(job.events("job_started")) == 1
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process"]
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_the_lowest_rank_that_lives_leads_a_smaller_job_and_sigterm_to_it_saves(site):
    job, script = trainer(site)
    port = rendezvous_flags(1)[-1].rpartition(":")[2]
    words = ["--nnodes=1:3", f"--master-port={port}", "--fresh", *script]
    words = ["--rdzv-conf=last_call_timeout=600", *words]
    zero = start(job, "--node-rank=0", *words)
    three, two, one = (join(job, site, f"--node-rank={rank}", *words) for rank in (3, 2, 1))
    job.until_training(spares=1)
    twin = site.regrow("launch", "--node-rank=0", *words, code=2)
    assert "Another node is the host" in twin.stderr

    hand_over(job, [one, zero], two)
    job.until(lambda now: now["state"] == "training" and len(nodes_with(now, "active")) == 2)
    job.until_more_steps(3)
    zero = join(job, site, "--node-rank=0", *words)
    job.until(lambda now: now["state"] == "training" and len(nodes_with(now, "active")) == 3)
    assert len(job.events("job_started")) == 1

    two.terminate()
    assert codes([zero, two, three]) == [1, 1, 1]
    assert job.values("job_ended", "outcome") == ["stopped"]
    assert job.checkpoints()
    assert job.terminal().count(TAKES_OVER) == 1
    (job.out / "finish").touch()
    site.regrow("launch", *script)
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_host_that_has_lost_the_lock_is_fenced_and_goes_on_as_a_node(site):
    job, script = trainer(site)
    words = [*rendezvous_flags(2), *script]
    first = start(job, *words)
    second = join(job, site, *words)
    job.until_training()

    first.send_signal(signal.SIGSTOP)
    try:
        # Only the workers' own notes show steps while the controller hangs.
        made = len(job.notes("samples"))
        wait_for(lambda: len(job.notes("samples")) > made + 200)
        assert not job.events("taken_over")
        # As when a file server gives up on a machine that hangs.
        (site.home / "locks" / "job").unlink()
        job.process = second
        job.until_event("flow_linked", 2)
    finally:
        first.send_signal(signal.SIGCONT)
    wait_for(lambda: "another controller has taken the job over" in job.terminal())
    job.until_more_steps()
    job.finish()
    assert codes([first]) == [0]
    assert job.values("taken_over", "term") == [1]
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_the_job_outlives_a_machine_that_vanishes_with_its_prefect_server(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network(nodes=2) as network, Site(tmp_path) as site:
        job, script = trainer(site)
        (kernel := tmp_path / "kernel.log").touch()
        (tmp_path / "more.yaml").write_text(f"health: {{kernel_log: {kernel}}}")
        words = ["--job=more.yaml", *rendezvous_flags(2, network.addresses[CONTROLLER]), *script]
        del site.env["GLOO_SOCKET_IFNAME"]
        site.program = elsewhere(site, network.prefix(CONTROLLER)).program
        first = start(job, *words)
        # A server of the user's that does not answer, as if it had been on the lost machine.
        gone = {"PREFECT_API_URL": "http://127.0.0.1:1/api"}
        second = join(job, elsewhere(site, network.prefix("node-1"), **gone), *words)
        third = join(job, elsewhere(site, network.prefix("node-2")), *words)
        workers = workers_under(job.until_training(spares=1), second)

        # No link is closed, and the first server keeps its lock, out of everybody's reach.
        network.cut(CONTROLLER, "peers")
        hand_over(job, [first], second)
        assert workers == workers_under(job.until_training(generation=2), second) != set()
        assert "so Regrow's own Prefect server is used" in job.terminal()

        network.heal()
        stranger = elsewhere(site, network.prefix(CONTROLLER), REGROW_LAUNCH_SECRET="x" * 32)
        assert "does not hold the secret" in stranger.regrow("launch", *words, code=2).stderr
        back = join(job, site, *words)
        job.until_training(generation=2, spares=1)
        job.finish()
        assert codes([third, back]) == [0, 0]
        assert len(job.events("job_started")) == 1
        job.assert_undisturbed_result()


@pytest.mark.extended
def test_with_no_shared_home_the_others_save_and_say_why_they_exit(site):
    job, script = trainer(site)
    words = [*rendezvous_flags(2), *script]
    first = start(job, *words)
    other = elsewhere(site, REGROW_HOME=str(site.folder / "other")).start("launch", *words)
    job.until_training()
    first.kill()
    assert codes([other]) == [1]
    assert "is gone, with the flow" in job.terminal()
    assert f"it does not share its REGROW_HOME ({site.home})" in job.terminal()
    assert not job.events("taken_over")
    assert job.checkpoints()
    site.assert_nothing_left()
