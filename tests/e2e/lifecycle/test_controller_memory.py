"""What the controller holds after many faults."""

import gc
import json
import subprocess
import sys
import tracemalloc
from unittest import mock

import pytest

from regrow.core.job import events as ev
from regrow.core.job import fold
from regrow.core.protocol import messages as msg
from regrow.core.recovery import decisions, node_pool
from regrow.infra.analysis import overview
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs import specs
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers.base import Provider
from scripted_journals import ScriptedJob


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A real controller, whose nodes are played by the test."""
    monkeypatch.setattr(fold, "_RELEASED_SECONDS", 0)
    (tmp_path / "t.py").touch()
    (path := tmp_path / "job.yaml").write_text("{command: [t.py], nodes: 2, spares: 1}")
    provider = mock.Mock(Provider, controller_host="127.0.0.1")
    controller = Controller(open_job(specs.from_file(path)), lambda _: provider)
    heal(controller)
    yield controller
    controller.close()


def heal(job):
    def decide():
        while job.decide(lambda state: decisions.decide(state, job.spec, 0)):
            pass

    for _ in range(2):  # the spare is asked for once steps flow
        for request in node_pool.requests(job.state, job.spec, 0):
            job.record(request)
            node, place = request.node, {"host": "127.0.0.1", "port": 1}
            found = {
                "reachability_address": msg.Address(**place),
                "snapshot_address": msg.SnapshotAddress(node=node, **place),
            }
            job.agents.on_hello(
                msg.Hello(node=node, host="", pid=1, run_epoch=1, incarnation=node, **found)
            )
            job.record(ev.NodeChecked(node=node, peer=node, probes=[]))
            job.record(ev.NodeAdmitted(node=node, reason=""))
        decide()
        if job.state.phase == "resuming":
            job.record(ev.StepsFlowing(generation=job.state.generation.number, step=1))
            decide()
    for node in node_pool.to_release(job.state):
        job.record(ev.NodeReleased(node=node))


def lose_nodes(job, count):
    for _ in range(count):
        job.record(ev.NodeLost(node=job.state.members[0], how="faulty", reason="has a fault"))
        heal(job)


def held_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def test_the_controller_holds_no_more_after_twice_as_many_faults(job):
    lose_nodes(job, 30)
    tracemalloc.start()
    try:
        lose_nodes(job, 50)
        before = held_bytes()
        lose_nodes(job, 150)
        grown = held_bytes() - before
    finally:
        tracemalloc.stop()
    assert job.state.incidents.count == 230
    assert grown < 150 * 100  # a node's name alone has 57 bytes
    assert job.agents.on_hello(msg.Hello(node="node-1", host="", pid=1, run_epoch=1)) is None
    job.agents.on_message("node-1", ev.WarmingFailed(node="node-1", error="late"))
    assert "node-1" not in job.state.nodes


def test_a_long_journal_gives_the_same_artifacts_and_leaves_no_ledger_behind(job, monkeypatch):
    lose_nodes(job, 100)
    job.close()
    source = overview.OverviewSource(job.folder)
    tracemalloc.start()
    try:
        here = source.read()
        before = held_bytes()
        monkeypatch.setattr(overview, "LONG_JOURNAL_BYTES", 1)
        assert source.read().model_copy(update={"cpu_seconds": 0}) == here
        assert held_bytes() < before - 100 * 1000
    finally:
        tracemalloc.stop()
    assert len(json.loads(here.incidents)) == 100


def test_a_journal_opens_in_which_a_forgotten_node_has_come_back():
    job = ScriptedJob(2, 1).boot(1).restore(1).train(1)
    for _ in range(30):
        job.lose(job.state.members[0]).restore(1).train(10).boot(1)
    assert "node-1" not in job.state.nodes
    job.record(ev.NodeJoined(node="node-1", host="", pid=1))
    assert fold.fold(job.journal).nodes["node-1"].status == "joined"
    assert len(job.ledger().incidents) == 30


STAGES = """
from prefect import flow
from prefect.context import FlowRunContext
from regrow.tasks.stage import Fault, stage

@stage
def fault(failed):
    return Fault("a fault") if failed else None

@flow
def job():
    for number in range(10):
        assert fault(number % 2) == (Fault("a fault") if number % 2 else None)
    context = FlowRunContext.get()
    return len(context.run_results) + len(context.task_run_assets)

assert job() <= 2
"""


@pytest.mark.extended
def test_prefect_keeps_no_record_of_each_task(site):
    subprocess.run([sys.executable, "-c", STAGES], env=site.env, check=True)
