"""What every provider must do, with real agents that dial in."""

import json
from pathlib import Path

import psutil
import pytest

from harness import Site, wait_for
from regrow.infra import nodes, processes

REMOTE = [pytest.param(kind, marks=pytest.mark.extended) for kind in ("ec2", "hyperpod")]


@pytest.fixture(params=["local", *REMOTE])
def job(request, aws, open_job, tmp_path):
    aws.machines.enabled = True
    fields = {}
    if request.param == "ec2":
        fields = aws.provider()
    elif request.param == "hyperpod":
        config = aws.hyperpod.config(NodeRecovery="None")
        Path("cluster.json").write_text(json.dumps(config))
        fields = aws.provider("hyperpod", cluster_config="../cluster.json")
    job = open_job(nodes=2, **fields)
    yield job
    job.close()
    Site(tmp_path).assert_nothing_left()
    assert (aws.ec2.instances(), aws.hyperpod.cluster) == ([], None)


def agent_of(job, node):
    return psutil.Process(job.state.nodes[node].pid)


def test_a_provider_starts_one_node_for_a_name_and_takes_back_only_what_it_is_given(job):
    provider = job.provider
    nodes.acquire(job)
    assert [node.id for node in job.state.having("joined")] == ["node-1", "node-2"]
    first, second = agent_of(job, "node-1"), agent_of(job, "node-2")
    assert list(provider.acquire(["node-1", "node-2"], job.dial)) == []
    assert provider.running() == {"node-1", "node-2"}
    assert not provider.survey().findings

    for _ in range(2):
        provider.replace(["node-1"])
    provider.release(["node-1", "never-acquired"])
    wait_for(lambda: not processes.is_alive(first))
    assert list(provider.acquire(["node-1"], job.dial)) == []
    assert provider.running() == {"node-2"}
    assert not provider.reboot("node-1")

    wait_for(lambda: job.state.nodes["node-1"].status == "lost")
    nodes.acquire(job)
    nodes.check(job)
    assert [node.id for node in job.state.having("admitted")] == ["node-2", "node-3"]
    assert agent_of(job, "node-2") == second

    if provider.reboot("node-2"):
        wait_for(lambda: job.state.nodes["node-2"].status == "joined")
        assert agent_of(job, "node-2") != second
    last = agent_of(job, "node-3")
    for _ in range(2):
        provider.close()
    assert list(provider.acquire(["node-4"], job.dial)) == []
    wait_for(lambda: not processes.is_alive(last))
    assert provider.running() == set()
