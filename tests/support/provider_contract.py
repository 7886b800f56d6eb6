"""What every provider must do, with real agents that connect."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from harness import PATIENCE_SECONDS, SCRIPTS, wait_for
from regrow.core.job import events as ev
from regrow.core.protocol import messages as msg
from regrow.infra.controller import nodes
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers.base import ProviderError
from regrow.infra.system import processes

LEFT = {"node-1", "node-2", "node-3"}


def agent_of(job, node):
    return psutil.Process(job.state.nodes[node].pid)


def assert_kept(job):
    """For the controller of a job of two nodes: one node for a name, and only its own go back."""
    provider = job.provider
    nodes.acquire(job)
    assert [node.id for node in job.state.nodes_with("joined")] == ["node-1", "node-2"]
    first, second = agent_of(job, "node-1"), agent_of(job, "node-2")
    assert list(provider.acquire(["node-1", "node-2"], job.endpoint)) == []
    assert provider.running() == {"node-1", "node-2"}
    assert not provider.poll_status().findings

    for _ in range(2):
        provider.replace(["node-1"])
    provider.release(["node-1", "never-acquired"])
    wait_for(lambda: not processes.is_alive(first))
    assert list(provider.acquire(["node-1"], job.endpoint)) == []
    assert provider.running() == {"node-2"}
    assert not provider.reboot("node-1")

    wait_for(lambda: job.state.nodes["node-1"].status == "lost")
    nodes.acquire(job)
    nodes.check(job)
    assert [node.id for node in job.state.nodes_with("admitted")] == ["node-2", "node-3"]
    assert agent_of(job, "node-2") == second

    if provider.reboot("node-2"):
        wait_for(lambda: job.state.nodes["node-2"].status == "joined")
        assert agent_of(job, "node-2") != second
    last = agent_of(job, "node-3")
    for _ in range(2):
        provider.close()
    assert list(provider.acquire(["node-4"], job.endpoint)) == []
    wait_for(lambda: not processes.is_alive(last))
    assert provider.running() == set()


def leave_nodes(spec):
    """In another process, so that no thread of the first provider goes on working for them."""
    Path("spec.json").write_text(spec.model_dump_json())
    words = [sys.executable, SCRIPTS / "predecessor.py", "spec.json"]
    subprocess.run(words, check=True, timeout=PATIENCE_SECONDS)


@contextmanager
def successor_of(spec, outage=nullcontext):
    """The controller that takes over what `leave_nodes` left, while the provider has an outage."""
    with outage():
        job = Controller(open_job(spec))
        running = job.provider.running()
    try:
        assert running == LEFT
        yield job
    finally:
        job.close()


def assert_adopted(job, machines):
    """`machines` counts those that the provider runs for the job."""
    provider = job.provider
    agents = {node: agent_of(job, node) for node in ("node-1", "node-2")}
    wait_for(lambda: {one.id for one in job.state.nodes_with("joined")} == LEFT)
    agents["node-3"] = agent_of(job, "node-3")

    def all_is_told():
        news = [*provider.acquire(sorted(LEFT), job.endpoint)]
        assert {one.node for one in news} <= {"node-3"}
        return not any(isinstance(one, ev.NodeDelayed) for one in news)

    def surveyed():
        with suppress(ProviderError):  # it need not ask again at once after an outage
            return [provider.poll_status()]

    wait_for(all_is_told)
    assert list(provider.acquire(sorted(LEFT), job.endpoint)) == []
    assert (provider.running(), machines()) == (LEFT, 3)
    assert not wait_for(surveyed)[0].findings
    nodes.check(job)
    assert {one.id: agent_of(job, one.id) for one in job.state.nodes_with("admitted")} == agents

    provider.replace(["node-1"])
    job.call("node-3", msg.Retire()).result(PATIENCE_SECONDS)  # or it waits to hand over
    provider.release(["node-3"])
    wait_for(lambda: not any(processes.is_alive(agents[one]) for one in ("node-1", "node-3")))
    assert provider.running() == {"node-2"}
    wait_for(lambda: len(job.state.nodes_with("lost")) == 2)
    nodes.acquire(job)
    assert provider.running() == {"node-2", "node-4"}
    assert processes.is_alive(agents["node-2"])

    if provider.reboot("node-2"):
        wait_for(lambda: job.state.nodes["node-2"].status == "joined")
    last = [agent_of(job, one) for one in ("node-2", "node-4")]
    provider.close()
    wait_for(lambda: not any(map(processes.is_alive, last)) and not machines())
