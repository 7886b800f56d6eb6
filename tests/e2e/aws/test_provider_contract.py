import json
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import provider_contract
from harness import Site
from regrow.infra.controller.controller import Controller
from regrow.infra.jobs.opening import open_job
from regrow.infra.providers import local_agents
from regrow.infra.state.home import JobFolder
from regrow.infra.system import processes

REMOTE = [pytest.param(kind, marks=pytest.mark.extended) for kind in ("ec2", "hyperpod")]


@pytest.fixture(params=["local", *REMOTE])
def fields(request, aws, tmp_path):
    fields = {}
    if request.param == "ec2":
        fields = aws.provider()
    elif request.param == "hyperpod":
        config = aws.hyperpod.config(NodeRecovery="None", NodeProvisioningMode="Continuous")
        Path("cluster.json").write_text(json.dumps(config))
        fields = aws.provider("hyperpod", cluster_config="../cluster.json")
    yield {"nodes": 2, "recovery": {"heartbeat_timeout": 60}, **fields}
    Site(tmp_path).assert_nothing_left()
    assert (aws.ec2.instances(), aws.hyperpod.cluster) == ([], None)


def test_a_provider_keeps_the_contract(fields, aws, new_controller):
    aws.machines.enabled = True
    provider_contract.assert_kept(new_controller(**fields))


@pytest.mark.soak
def test_a_provider_adopts_nodes_even_if_it_does_not_answer_at_first(fields, aws, load):
    @contextmanager
    def outage():
        troubles = [aws.fail(one, "ServiceUnavailable", 503) for one in ("ec2", "sagemaker", "s3")]
        yield
        for trouble in troubles:
            trouble.end()
        assert any(trouble.hits for trouble in troubles) == bool(spec.aws)

    def machines():
        if not spec.aws:
            return sum(bool(local_agents.agent_of(job.folder, node)) for node in job.state.nodes)
        if spec.provider.kind == "ec2":
            return len(aws.ec2.instances())
        return len(aws.keys("regrow/control/tickets"))

    provider_contract.leave_nodes(spec := load(**fields))
    aws.calls.clear()
    with provider_contract.successor_of(spec, outage) as job:
        written = [call.params["Keys"] for call in aws.made("PutObject")]
        assert (["regrow/control/controllers/job"] in written) == bool(spec.aws)
        provider_contract.assert_adopted(job, machines)
    assert not aws.keys("regrow/control/controllers")


@pytest.mark.extended
def test_a_local_node_whose_start_was_cut_short_is_started_again(load, tmp_path):
    provider_contract.leave_nodes(spec := load(nodes=2, recovery={"heartbeat_timeout": 60}))
    orphan = local_agents.agent_of(folder := JobFolder(spec.name), "node-3")
    (folder.nodes / "node-3.pid").unlink()  # it is the last thing that a start writes
    with closing(Controller(open_job(spec))) as job:
        job.provider.acquire(["node-3"], job.endpoint)
        assert job.provider.running() == provider_contract.LEFT
        assert not processes.is_alive(orphan)
    Site(tmp_path).assert_nothing_left()
