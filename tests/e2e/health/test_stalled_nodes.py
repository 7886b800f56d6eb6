"""A node is stopped by a signal, and continued once the job has missed it."""

import os
import signal

import psutil
import pytest

import without_prefect
from harness import ENDLESS, wait_for
from regrow.infra.providers.local.provider import LocalProvider
from regrow.infra.system.processes import is_alive


def freeze(controller, name):
    """Returns the node and its worker, once it is lost."""
    node = controller.state.nodes[name]
    [worker] = map(psutil.Process, node.worker_pids)
    os.killpg(node.pid, signal.SIGSTOP)
    without_prefect.until(controller, lambda state: state.nodes[name].kept, "its loss")
    return node, worker


def until_spare(controller, name):
    def is_spare(state):
        return any(node.id == name and node.warmth == "loaded" for node in state.free_nodes())

    without_prefect.until(controller, is_spare, f"{name} to be a spare")


@pytest.mark.extended
def test_a_stalled_node_loses_its_workers_and_is_used_again(site, monkeypatch):
    job = site.trainer(ENDLESS | {"batch_seconds": 0.02}, nodes=2, spares=1)
    with without_prefect.controlled(job) as controller:
        without_prefect.until_steps_flow(controller, size=2, generation=1)
        until_spare(controller, "node-3")
        first, worker = freeze(controller, "node-1")
        wait_for(lambda: not is_alive(worker), "its worker to be killed")
        without_prefect.until_steps_flow(controller, size=2, generation=2)
        os.killpg(first.pid, signal.SIGCONT)
        until_spare(controller, "node-1")

        # As on another machine, where only the agent can end its workers. Here it cannot connect.
        monkeypatch.setattr(LocalProvider, "end_workers", lambda *_: None)
        with monkeypatch.context() as patch:
            patch.setattr(controller.agents, "on_hello", lambda _: None)
            second, worker = freeze(controller, "node-2")
            without_prefect.until_steps_flow(controller, size=2, generation=3)
            assert is_alive(worker)
            os.killpg(second.pid, signal.SIGCONT)
            wait_for(lambda: not is_alive(worker), "its agent to kill the worker")
        until_spare(controller, "node-2")

        assert controller.state.members == ("node-3", "node-1")
        assert controller.state.nodes["node-1"].pid == first.pid
        assert not job.events("node_released")
        (job.out / "finish").touch()
    assert job.values("diagnosed", "cause") == ["node_silent"] * 2
    job.assert_undisturbed_result()
