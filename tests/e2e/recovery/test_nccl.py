"""Recovery over a backend that fails as NCCL does (tests/support/scripts/fake_nccl.py).

The processes and the signals are real. Each job must end as an undisturbed one does.
"""

import json
import random
import sys

import pytest

import fake_nccl
import sharding
import without_prefect
from elasticity import NEVER
from gpu.bench import Bench
from gpu.rows import nccl_faults
from harness import ENDLESS, SCRIPTS, Site, fault

EARLY_GARBAGE = "garbage before the rank's own abort"
PATIENT = {"heartbeat_timeout": 60}
POINTS = ("start", "forward", "backward", "reduced", "stepped")


class Fabric(Bench):
    """Its jobs run over the fake."""

    backend = "nccl"

    def __init__(self, site):
        super().__init__(site, gpus=[])
        self.folder, self.settings = site.folder / "nccl", {}

    def environment(self):
        return fake_nccl.environment(self.folder, **self.settings)

    def saw(self, what):
        return (self.folder / f"seen-{what}").exists()

    def until_seen(self, what):
        """The options of a stall that lasts until then. Its job needs `PATIENT`."""
        return {"until": str(self.folder / f"seen-{what}")}

    def train(self, options, settings=None, **fields):
        self.settings = settings or {}
        if sharded := "layout" in options:
            job = self.script("sharded.py", options, **fields)
        else:
            job = self.trainer(options, **fields)
        without_prefect.run(job)
        job.assert_faults_fired()
        sharding.assert_undisturbed(job) if sharded else job.assert_undisturbed_result()
        self.assert_backend(job)
        return job


@pytest.fixture
def fabric(tmp_path):
    site = Site(tmp_path)
    yield Fabric(site)
    site.assert_nothing_left()


def processes(job):
    return len({entry["pid"] for entry in job.notes("entries")})


def seeds(*marks):
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.parametrize("seed", seeds((), *[pytest.mark.extended] * 5, *[pytest.mark.soak] * 18))
def test_faults_at_any_point_of_a_step_and_aborts_in_any_order(fabric, seed):
    dice = random.Random(seed)
    kinds = [{"amp": True}, *({"layout": one} for one in ("plain", "ddp", "fsdp", "hsdp"))]
    kind = [*kinds, {"log_collective": True}][seed % 6]
    nodes, faults = 4 if kind.get("layout") == "hsdp" else 3, []
    for step, point in enumerate(dice.sample(POINTS, len(POINTS)), start=1):
        victim, other = dice.sample(range(nodes), 2)
        faults.append(fault(victim, 3 * step, point, dice.choice(["kill", "kill-node", "raise"])))
        if dice.random() < 0.5:
            faults.append(fault(other, 3 * step - 1, "stepped", "stall-agent"))
    job = fabric.train(
        {"steps": 17, "faults": faults, **kind},
        {"seed": seed, "reports_errors": dice.random() < 0.5},
        nodes=nodes,
        spares=1,
        checkpoints={"snapshot_every": "1 step"},
    )
    assert fabric.saw("garbage")
    strikes = [one for one in faults if one["do"] != "stall-agent"]
    assert len(job.events("diagnosed")) == len(strikes)
    if kind in kinds[:3]:
        assert processes(job) == nodes + sum(one["do"].startswith("kill") for one in faults)
        assert max(job.values("recovered", "steps_redone")) <= 1


@pytest.mark.parametrize("layout", ["ddp", pytest.param("plain", marks=pytest.mark.extended)])
def test_a_rank_that_hears_of_a_fault_late_does_not_count_its_neighbour_s_garbage(fabric, layout):
    nccl_faults.late_interrupt(fabric, layout, fabric.until_seen(EARLY_GARBAGE), recovery=PATIENT)
    assert fabric.saw(EARLY_GARBAGE)


@pytest.mark.extended
@pytest.mark.parametrize("point", ["reduced", pytest.param("stepped", marks=pytest.mark.soak)])
def test_clipping_across_shards_is_confirmed_before_the_update(fabric, point):
    faults = [fault(3, 5, "start", "stall-agent"), fault(1, 5, point)]
    job = fabric.train({"layout": "hsdp", "faults": faults}, nodes=4)
    assert sharding.restores(job) == [("in-process", 4)]


@pytest.mark.extended
def test_a_collective_after_the_update_is_confirmed_before_the_step_counts(fabric):
    stall = fault(2, 5, "start", "stall-agent", **fabric.until_seen(EARLY_GARBAGE))
    options = {"log_collective": True, "faults": [stall, fault(1, 5, "stepped")]}
    job = fabric.train(options, nodes=3, recovery=PATIENT)
    assert fabric.saw(EARLY_GARBAGE)
    assert sharding.restores(job) == [("in-process", 4)]


@pytest.mark.extended
def test_a_survivor_that_spins_after_the_abort_hands_its_state_over(fabric):
    fabric.settings = {"spins": True}
    killed, spun = 2, 2
    assert f"in {3 + killed + spun} processes" in nccl_faults.second_fault(fabric, "backward")


@pytest.mark.extended
def test_a_second_fault_while_nccl_starts_loses_no_state(fabric):
    nccl_faults.second_fault(fabric, "nccl-start")
    assert fabric.saw("abort during start-up")


@pytest.mark.parametrize("point", ["backward", pytest.param("reduced", marks=pytest.mark.extended)])
def test_a_hung_gpu_is_blamed_on_its_node(fabric, point):
    assert "has a GPU that has made no progress" in nccl_faults.hung_gpu(fabric, point)


@pytest.mark.extended
def test_a_hung_gpu_that_seems_to_be_in_its_collective_is_found_by_the_abort(fabric):
    fabric.settings = {"starts_early": True}
    assert "still runs a kernel" in nccl_faults.hung_gpu(fabric, "backward")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("nodes", "reports_errors"),
    [
        (3, False),
        pytest.param(3, True, marks=pytest.mark.soak),
        pytest.param(2, False, marks=pytest.mark.soak),
    ],
)
def test_a_dead_link_is_blamed_on_its_node(fabric, nodes, reports_errors):
    options = {"faults": [fault(1, 5, "forward", "cut-link")]}
    settings = {"reports_errors": reports_errors}
    job = fabric.train(options, settings, nodes=nodes, health=nccl_faults.QUICK)
    assert job.verdicts() == [("node_isolated", "replace", "node-2")]
    assert "could not all-reduce over NCCL with node-1" in job.values("diagnosed", "reason")[0]
    assert sharding.restores(job) == [("in-process", 4)]
    assert processes(job) == nodes + 1


@pytest.mark.extended
def test_a_resize_redoes_no_step(fabric):
    job = fabric.trainer(ENDLESS, nodes=2, elastic={"min_nodes": 1, "max_nodes": 3, **NEVER})
    with without_prefect.controlled(job) as controller:
        without_prefect.until_steps_flow(controller, size=2, generation=1)
        for size in (3, 1):
            without_prefect.resize(controller, size)
        (job.out / "finish").touch()
    fabric.assert_backend(job)
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert not job.events("diagnosed")


SAVES_ASIDE = """
import torch, torch.distributed.checkpoint as dcp, regrow

@regrow.resilient
def train(run):
    model = torch.nn.Linear(1, 1)
    optimizer, saving = torch.optim.SGD(model.parameters(), 0.1), None
    data = run.data(torch.ones(4, 1), global_batch=4, micro_batch=2)
    for step in run.steps(60, data=data, model=model, optimizer=optimizer):
        for x in step.micro_batches():
            step.backward(model(x).mean())
        optimizer.step()
        if step.number % 10 == 1:
            saving and saving.result()
            saving = dcp.async_save(model.state_dict(), checkpoint_id=f"saved/{step.number}")
    saving.result()
train()
"""


@pytest.mark.extended
def test_a_thread_of_the_script_s_may_use_gloo_while_the_steps_are_confirmed(fabric):
    job = fabric.site.script(SAVES_ASIDE, nodes=2, env=fabric.environment())
    without_prefect.run(job)
    assert not job.events("diagnosed")
    assert len(list(fabric.site.folder.glob("saved/*/.metadata"))) == 6


OWN_LOOP = """
import os, torch, torch.distributed as dist, fake_nccl
dist.init_process_group("cpu:fake_nccl")
for step in range(200):
    if (dist.get_rank(), step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 150, "0"):
        {fault}
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 3
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("line", "cause"),
    [("torch.cuda._sleep(2**62)", "hang"), ("fake_nccl.cut_link()", "node_isolated")],
)
def test_an_unmodified_script_gets_the_same_blame(fabric, line, cause):
    source = OWN_LOOP.format(fault=line)
    job = fabric.site.script(source, nodes=3, env=fabric.environment(), health=nccl_faults.QUICK)
    without_prefect.run(job)
    assert [(found, node) for found, _, node in job.verdicts()] == [(cause, "node-2")]


@pytest.mark.extended
def test_a_deadlock_of_the_script_s_own_blames_no_node(fabric):
    assert "none is blamed" in nccl_faults.deadlock(fabric)


HAS_GPUS_AND_EFA = """
import sys, fake_nccl
from regrow.cli.main import main
from regrow.infra.agent.probes import nccl_probes
from regrow.infra.agent.probes import machine_probes as probes
fake_nccl.install()
examine = probes._examine
probes._examine = lambda machine: examine(machine).model_copy(update={"gpus": 3})
nccl_probes._fabric = lambda: "EFA"
main()
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("network", "plugin", "code", "results"),
    [
        ("Libfabric", "1.17.2", 0, {"nccl-network": "passed", "aws-ofi-nccl": "doubtful"}),
        pytest.param("Socket", "1.18.0", 1, {"nccl-network": "failed"}, marks=pytest.mark.soak),
    ],
)
def test_a_node_tries_nccl_among_its_own_gpus_and_then_over_the_network(
    fabric, network, plugin, code, results
):
    log = f"NCCL INFO Initializing aws-ofi-nccl {plugin}\nNCCL INFO Using network {network}\n"
    site, fabric.settings = fabric.site, {"log": log}
    site.env |= fabric.environment() | {"PYTHONPATH": str(SCRIPTS)}
    site.program = [sys.executable, "-c", HAS_GPUS_AND_EFA]
    probes = json.loads(site.regrow("check", "--json", "--seconds", 0.1, code=code).stdout)[
        "probes"
    ]
    found = {probe["name"]: probe["result"] for probe in probes if "nccl" in probe["name"]}
    assert found == {"nccl-local": "passed", **results}
    assert sum("among 3 GPUs" in probe["detail"] for probe in probes) == 2 - code
