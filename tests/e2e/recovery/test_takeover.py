"""The controller can die, and the next one goes on with the same workers."""

import signal

import psutil
import pytest

import elasticity
import without_prefect
from harness import ENDLESS, fault, in_child, nodes_with, wait_for
from regrow.infra.state.home import JobFolder
from regrow.infra.system import processes


def steps_made(job):
    return max((note["step"] for note in job.notes("samples")), default=0)


def steps_go_on(job):
    step = steps_made(job)
    wait_for(lambda: steps_made(job) > step + 3, "steps with no controller")


def kill_controller(job):
    job.process.kill()
    job.wait(code=-signal.SIGKILL)


def take_over(job, times=1):
    job.start().until_event("flow_linked", times + 1)
    assert job.values("taken_over", "term") == [*range(1, times + 1)]


def workers(job):
    return {entry["pid"] for entry in job.notes("entries")}


@pytest.mark.extended
def test_a_second_run_takes_over_and_heals_what_came_meanwhile(site):
    job = site.trainer(ENDLESS, nodes=3, spares=1).start()
    before = job.until_training(spares=1)
    assert "already running" in job.run(code=2).stderr

    kill_controller(job)
    with (job.folder / "journal.jsonl").open("a") as torn:
        torn.write('{"time": 1.0, "kind": "generation_en')
    steps_go_on(job)
    take_over(job)
    after = job.until_more_steps()
    assert (after["generation"], after["nodes"]) == (1, before["nodes"])
    assert len(job.notes("entries")) == 3

    kill_controller(job)
    first, second, _ = nodes_with(after, "active")
    victims = [psutil.Process(first["pid"]), psutil.Process(second["worker_pids"][0])]
    elasticity.kill([first])
    victims[1].kill()
    assert processes.wait_gone(victims, 60)
    take_over(job, times=2)
    job.until_training(spares=1, generation=2)
    job.finish()
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    assert len(workers(job)) == 5
    job.assert_undisturbed_result()


@pytest.mark.extended
def test_of_two_controllers_that_both_hold_a_lock_the_earlier_stands_down(site):
    job = site.trainer(ENDLESS, nodes=2, spares=1).start()
    status, old = job.until_training(spares=1), job.process
    old.send_signal(signal.SIGSTOP)
    JobFolder(job.name).lock.unlink()  # as when a file server forgets its locks
    take_over(job)
    elasticity.kill(nodes_with(status, "active")[:1])
    job.until_training(spares=1, generation=2)

    old.send_signal(signal.SIGCONT)
    assert old.wait(200) == 1
    assert "another controller has taken the job over" in job.terminal()
    job.until_more_steps()
    job.finish()
    assert job.values("generation_started", "generation") == [1, 2]
    assert len(job.events("node_lost")) == len(job.events("job_ended")) == 1
    job.assert_undisturbed_result()


@pytest.mark.extended
@pytest.mark.parametrize(
    "meanwhile", [pytest.param("finishes", marks=pytest.mark.soak), "is killed"]
)
def test_an_unmodified_script_is_taken_over_too(site, meanwhile):
    job = site.script(
        "import os, pathlib, time\n"
        "pathlib.Path(f'started-{os.getpid()}').touch()\n"
        "while not os.path.exists('finish'): time.sleep(0.05)\n",
        nodes=2,
    ).start()
    status = job.until_training(step=0)
    wait_for(lambda: len(list(site.folder.glob("started-*"))) == 2)
    ranks = [psutil.Process(node["worker_pids"][0]) for node in nodes_with(status, "active")]
    kill_controller(job)
    if meanwhile == "is killed":
        ranks[0].kill()
    (site.folder / "finish").touch()
    assert processes.wait_gone(ranks, 60)
    job.run()
    assert len(job.events("taken_over")) == 1
    restarts = meanwhile == "is killed"
    assert job.values("diagnosed", "cause") == ["worker_killed"] * restarts
    assert len(list(site.folder.glob("started-*"))) == 2 + 2 * restarts


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("last_words", ["recorded", "acted on"])
def test_a_controller_may_die_at_every_event_of_a_launch_a_recovery_and_a_resize(
    bare_site, last_words
):
    sizes = {"min_nodes": 1, "max_nodes": 2, **elasticity.NEVER}
    faults = [fault(1, 6, "backward", "kill-node")]
    job = bare_site.trainer({**ENDLESS, "faults": faults}, nodes=2, spares=1, elastic=sizes)
    folder, path = JobFolder(job.name), bare_site.folder / "job.yaml"
    while in_child(without_prefect.run_until_killed, path, last_words, bare_site.env):
        if job.events("recovered") and not job.events("scale_requested"):
            folder.scale_request.write_text('{"nodes": 1, "reason": "a test"}')
        if job.events("resized"):
            (job.out / "finish").touch()
    assert job.values("job_ended", "outcome") == ["succeeded"]
    assert len(job.events("taken_over")) > 20
    assert job.values("state_restored", "rung") == ["new", "in-process", "in-process"]
    assert len(job.events("node_lost")) == 1
    assert len(workers(job)) == 3
    job.assert_faults_fired()
    job.assert_undisturbed_result()
    bare_site.assert_nothing_left()


@pytest.mark.extended
def test_a_successor_whose_flow_cannot_run_saves_before_it_fails(site):
    job = site.trainer(ENDLESS, nodes=2).start()
    job.until_training()
    kill_controller(job)
    steps_go_on(job)
    (broken := site.folder / "broken" / "prefect").mkdir(parents=True)
    (broken / "__init__.py").write_text("raise ImportError('half upgraded')")
    site.env["PYTHONPATH"] = str(broken.parent)
    assert "half upgraded" in job.run(code=1).stderr
    assert job.events("taken_over")
    assert job.checkpoints()[-1] == steps_made(job)
