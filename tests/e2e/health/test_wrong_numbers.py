"""NaN, and gradients that are finite but wrong."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elasticity import AT_ONCE, Capacity
from harness import ENDLESS, fault

NO_RETRY = {"max_restarts": 0}
OFTEN = {"audit_budget": "20%"}


def assert_finite_checkpoints(job):
    folders = list(job.folder.glob("checkpoints/step-*"))
    assert folders
    for folder in folders:
        dcp_to_torch_save(folder, job.out / "read.pt")
        model = torch.load(job.out / "read.pt")["model"]
        assert all(tensor.isfinite().all() for tensor in model.values())


@pytest.mark.parametrize(
    ("nodes", "spares", "options"),
    [
        (2, 1, {}),
        pytest.param(2, 0, {}, marks=pytest.mark.soak, id="no spare"),
        pytest.param(3, 1, {"ddp": True}, marks=pytest.mark.soak, id="ddp"),
        pytest.param(2, 1, {"amp": True}, marks=pytest.mark.extended, id="mixed precision"),
    ],
)
def test_nan_that_goes_away_on_another_node_is_the_node_s(site, nodes, spares, options):
    job = site.trainer(ENDLESS | options, nodes=nodes, spares=spares, recovery=NO_RETRY).start()
    job.until_training(spares=spares)
    site.regrow("fault", "job", "nan", "--node", "node-1")
    job.until_event("node_lost")
    job.until_more_steps(5)
    job.finish()
    job.assert_undisturbed_result()
    cause = "corruption" if options.get("amp") else "nonfinite"  # an audit tells it from overflow
    assert [(one["node"], one["cause"]) for one in job.events("node_lost")] == [("node-1", cause)]


@pytest.mark.parametrize("spares", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_nan_that_follows_the_data_is_skipped_as_under_plain_python(site, spares):
    every = {"every": "1 steps", "keep": 99}
    fields = {"nodes": 2, "spares": spares, "recovery": NO_RETRY, "checkpoints": every}
    job = site.trainer({"poisoned": [5, 6]}, **fields)
    job.run()
    assert torch.load(job.out / "result.pt")["optimizer"][0]["step"] == 10
    job.assert_undisturbed_result()
    assert_finite_checkpoints(job)
    assert job.values("diagnosed", "waived_step")[-1] == 5
    assert not job.events("node_lost")


@pytest.mark.extended
def test_the_policy_can_stop_the_job_at_its_last_sound_step(site):
    job = site.trainer({"poisoned": [5]}, nodes=2, health={"on_nan": "stop"})
    assert "step 5 made NaN or Inf" in job.run(code=1).stderr
    assert job.checkpoints()[-1] == 4
    assert_finite_checkpoints(job)
    assert not job.events("node_lost")


@pytest.mark.extended
def test_a_job_that_makes_nothing_but_nan_fails(site):
    job = site.trainer({"steps": 60, "poisoned": list(range(5, 61))}, nodes=2)
    assert "Look at the data" in job.run(code=1).stderr
    assert_finite_checkpoints(job)
    assert not job.events("node_lost")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("nodes", "spares", "node", "ddp"),
    [
        (3, 1, "node-1", False),
        pytest.param(3, 1, "node-2", True, marks=pytest.mark.soak),
        pytest.param(2, 0, "node-1", False, marks=pytest.mark.soak),
        pytest.param(2, 1, "node-2", False, marks=pytest.mark.soak),
    ],
)
def test_a_node_that_flips_bits_is_evicted_and_its_steps_are_undone(site, nodes, spares, node, ddp):
    fields = {"health": OFTEN, "recovery": NO_RETRY, "checkpoints": {"every": "20 steps"}}
    job = site.trainer(ENDLESS | {"ddp": ddp}, nodes=nodes, spares=spares, **fields).start()
    job.until_training(spares=spares)
    site.regrow("fault", "job", "flip-bits", "--node", node)
    job.until_event("node_lost")
    job.until_more_steps(5)
    job.finish()
    job.assert_undisturbed_result()
    lost = [(one["node"], one["cause"], one["repair"]) for one in job.events("node_lost")]
    assert lost == [(node, "corruption", "replace")]
    assert "checksums of rank 0" in job.values("diagnosed", "evidence")[0]


@pytest.mark.extended
def test_audits_of_sound_nodes_change_nothing(site):
    job = site.trainer(ENDLESS | {"shards": [9, 0, 31, 14]}, nodes=2, health=OFTEN).start()
    job.until(lambda _: job.notes("replays"))
    job.until_more_steps(5)
    job.finish()
    job.assert_undisturbed_result()
    assert (job.verdicts(), job.events("notice")) == ([], [])


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"steps": 6}, ENDLESS], ids=["at the end", "at a checkpoint"])
def test_an_update_that_spoils_a_weight_fails_the_job_and_reaches_no_checkpoint(site, options):
    options = options | {"faults": [fault("all", 6, "stepped", "spoil")]}
    job = site.trainer(options, nodes=2, checkpoints={"every": "4 steps"})
    assert "`model.never.bias` holds NaN or Inf" in job.run(code=1).stderr
    assert job.checkpoints()[-1] == 4
    assert_finite_checkpoints(job)


@pytest.mark.extended
def test_a_script_with_a_generator_of_its_own_loses_no_node_and_no_step(site):
    job = site.trainer(ENDLESS | {"own_noise": True}, nodes=2, health=OFTEN).start()
    assert "need not give the same gradients" in job.until_event("notice")["reason"]
    job.finish()
    assert job.verdicts() == []


@pytest.mark.extended
def test_of_two_nodes_that_disagree_neither_trains_alone(site):
    capacity, elastic = Capacity(site, 2), {"min_nodes": 1, "max_nodes": 2, **AT_ONCE}
    job = site.trainer(ENDLESS, nodes=2, health=OFTEN, provider=capacity.provider, elastic=elastic)
    job.start().until_training()
    site.regrow("fault", "job", "flip-bits", "--node", "node-1")
    job.until(lambda status: "which of node-1, node-2" in str(status["reason"]))
    job.until_event("node_delayed")
    capacity.set(4)
    job.until_event("node_lost")
    job.until_more_steps(5)
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("node_lost", "node") == ["node-1"]


@pytest.mark.soak
def test_a_node_that_the_majority_names_makes_room_for_its_replacement(site):
    job = site.trainer(ENDLESS, nodes=3, health=OFTEN, provider=Capacity(site, 3).provider)
    job.start().until_training()
    site.regrow("fault", "job", "flip-bits", "--node", "node-2")
    job.until_training(generation=2)
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("node_lost", "node") == ["node-2"]
