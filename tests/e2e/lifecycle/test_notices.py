"""Nodes that are told that they must go, and scripts with their own loop that are told to save."""

import json
import os
import signal
from functools import reduce
from importlib.util import find_spec

import pytest

import own_elastic
from elasticity import AT_ONCE, NEVER, Capacity, kill
from harness import ENDLESS, SCRIPTS, nodes_with, read_lines, wait_for


@pytest.mark.parametrize(
    "fields",
    [{"spares": 1}, pytest.param({}, marks=pytest.mark.soak)],
    ids=["a spare", "no spare"],
)
def test_sigterm_to_the_node_of_rank_0_costs_a_job_of_fixed_size_no_step(site, fields):
    job = site.trainer(ENDLESS, nodes=2, **fields).start()
    first, _ = nodes_with(job.until_training(**fields), "active")
    kill([first], signal.SIGTERM)
    job.until_size(2, resizes=1)
    wait_for(lambda: first["pid"] not in [process.pid for process in site.processes()])
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.values("state_restored", "rung") == ["new", "in-process"]
    assert "node-1 received SIGTERM" in job.values("resized", "reason")
    assert not job.events("diagnosed")


@pytest.mark.extended
def test_a_job_of_fixed_size_that_must_wait_after_a_notice_saves(site):
    capacity = Capacity(site, 2)
    job = site.trainer(ENDLESS, nodes=2, provider=capacity.provider).start()
    first, second = nodes_with(job.until_training(), "active")
    capacity.set(0)
    kill([first], signal.SIGTERM)
    job.until(lambda status: status["state"] == "waiting")
    kill([second])
    capacity.set(2)
    job.until_size(2, resizes=1)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()


@pytest.mark.extended
def test_if_all_nodes_are_going_the_job_saves_first_and_waits(site):
    capacity = Capacity(site, 3)
    fields = {"nodes": 3, "elastic": NEVER, "provider": capacity.provider}
    job = site.trainer(ENDLESS, **fields).start()
    everyone = nodes_with(job.until_training(), "active")
    capacity.set(0)
    for node in everyone:
        os.kill(node["pid"], signal.SIGTERM)
    wait_for(lambda: len(job.events("node_released")) == 3)
    assert job.status()["state"] == "waiting"
    assert job.checkpoints()[-1] == job.notes("samples")[-1]["step"]
    capacity.set(3)
    job.until(lambda status: status["state"] == "training")
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.values("state_restored", "rung")[-1] == "storage"


def own_loop(site, way, save_seconds, grace, **fields):
    command = [SCRIPTS / "own_elastic.py", way, save_seconds]
    return site.job(command, elastic={"max_nodes": 3, "grace": grace, **NEVER}, **fields).start()


def steps_at(site, ranks):
    def is_there():
        last = read_lines(site.folder / "steps.jsonl")[-3:]
        return [line["ranks"] for line in last] == [ranks] * 3

    wait_for(is_there, f"steps on {ranks} ranks")


def assert_every_step_was_made_once(site):
    steps = [line["step"] for line in read_lines(site.folder / "steps.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    saved = json.loads((site.folder / "saved.json").read_text())
    assert saved == [len(steps), reduce(own_elastic.fold, steps, 0)]


@pytest.mark.extended
def test_a_script_written_for_hyperpod_is_restarted_at_each_new_size(site):
    assert find_spec("hyperpod_elastic_agent") is None
    job = own_loop(site, "hyperpod", 0, "1h")
    steps_at(site, 1)
    for size in (3, 2):
        site.regrow("scale", "job", size)
        steps_at(site, size)
    site.regrow("stop", "job")
    assert_every_step_was_made_once(site)
    assert job.sizes() == [(1, 3), (3, 2)]
    assert not job.events("diagnosed")


@pytest.mark.extended
@pytest.mark.parametrize("way", [pytest.param("regrow", marks=pytest.mark.soak), "sigterm"])
def test_a_save_that_takes_most_of_the_grace_completes_on_resize_preemption_and_stop(site, way):
    capacity = Capacity(site, 3)
    job = own_loop(site, way, 8, 14, nodes=3, provider=capacity.provider)
    steps_at(site, 3)
    site.regrow("scale", "job", 2)
    steps_at(site, 2)
    capacity.set(1)
    kill(nodes_with(job.status(), "active")[:1], signal.SIGTERM)
    steps_at(site, 1)
    site.regrow("stop", "job")
    job.wait(code=3)
    assert_every_step_was_made_once(site)
    assert not job.events("diagnosed")


@pytest.mark.extended
def test_a_save_that_outlasts_the_grace_is_cut_off_and_the_job_goes_on(site):
    job = own_loop(site, "regrow", 3600, 1, nodes=2)
    steps_at(site, 2)
    site.regrow("scale", "job", 1)
    steps_at(site, 1)
    site.regrow("stop", "job")
    assert "the script did not exit within 1.0 s, so it is killed" in job.values("notice", "reason")
    assert not job.events("diagnosed")


@pytest.mark.extended
def test_a_node_that_is_killed_before_it_has_drained_costs_at_most_one_step(site):
    job = site.trainer(ENDLESS, nodes=3, elastic={"min_nodes": 2, **AT_ONCE}).start()
    first = nodes_with(job.until_training(), "active")[0]
    os.kill(first["worker_pids"][0], signal.SIGSTOP)  # its step outlasts its notice
    os.kill(first["pid"], signal.SIGTERM)
    wait_for(lambda: job.events("resize_planned"))
    kill([first])
    wait_for(lambda: job.events("recovered"))
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("recovered", "steps_redone") in ([0], [1])
    assert set(job.values("state_restored", "rung")[1:]) == {"in-process"}


@pytest.mark.extended
@pytest.mark.parametrize(
    "fields",
    [{}, pytest.param({"elastic": {"min_nodes": 2}}, marks=pytest.mark.soak)],
    ids=["fixed", "elastic"],
)
def test_a_script_that_saves_on_sigterm_and_exits_with_0_has_not_finished(site, fields):
    job = site.job([SCRIPTS / "own_elastic.py", "sigterm", 0], nodes=2, **fields).start()
    for resizes in range(3):
        job.until_size(2, resizes=resizes, steps=0)
        made = len(read_lines(site.folder / "steps.jsonl"))
        wait_for(lambda made=made: len(read_lines(site.folder / "steps.jsonl")) > made)
        if resizes < 2:
            kill(nodes_with(job.status(), "active")[resizes:][:1], signal.SIGTERM)
    site.regrow("stop", "job")
    job.wait(code=3)
    assert_every_step_was_made_once(site)


@pytest.mark.soak
def test_the_last_node_may_die_while_its_script_saves(site):
    job = own_loop(site, "regrow", 3600, "1h")
    steps_at(site, 1)
    [only] = nodes_with(job.status(), "active")
    os.kill(only["pid"], signal.SIGTERM)
    wait_for(lambda: job.events("resize_planned"))
    kill([only])
    wait_for(lambda: job.events("recovered"))
    assert job.values("diagnosed", "cause") == ["node_lost"]
