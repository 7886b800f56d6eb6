"""Slow nodes, and slowness that is no node's."""

import pytest

from harness import ENDLESS, nodes_with
from regrow.core.health.stragglers import WINDOW_SECONDS, WINDOWS

pytestmark = pytest.mark.extended

# Five micro-batches on three ranks, so that one has half the work of the others.
WORKING = {**ENDLESS, "samples": 60, "batch_seconds": 0.03}
SHORT_WINDOW_SECONDS = WINDOWS * WINDOW_SECONDS


def test_a_slow_node_is_swapped_with_no_step_redone_and_a_slow_job_blames_nobody(site):
    job = site.trainer(WORKING, nodes=3, spares=1).start()
    job.until_training(spares=1)
    job.until_steps_span(SHORT_WINDOW_SECONDS)
    (job.out / "slow").write_text("3")
    job.until_steps_span(1.5 * SHORT_WINDOW_SECONDS)
    assert not job.events("suspected")
    (job.out / "slow").write_text("1")
    site.regrow("fault", "job", "slow-node", "--node", "node-2")
    lost = job.until_event("node_lost")
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()
    assert job.values("suspected", "node") == ["node-2"]
    assert (lost["node"], lost["cause"]) == ("node-2", "straggler")
    assert (job.sizes(), job.verdicts()) == ([(3, 3)], [])


@pytest.mark.soak
def test_with_no_spare_a_slow_node_is_named_and_stays(site):
    job = site.trainer(WORKING, nodes=3).start()
    job.until_training()
    (job.out / "slow-2").write_text("4")
    assert job.until_event("suspected")["node"] == "node-3"
    (job.out / "slow-2").write_text("1")
    job.until_event("cleared")
    job.finish()
    assert "node-3 works" in job.terminal()
    assert job.values("generation_started", "generation") == [1]


@pytest.mark.soak
def test_a_rank_that_is_slow_on_any_node_costs_one_swap_and_no_node(site):
    job = site.trainer(WORKING, nodes=3, spares=1)
    (job.out / "slow-0").write_text("3")
    assert "the job gives that rank more" in job.start().until_event("cleared")["reason"]
    status = job.until_steps_span(5 * WINDOW_SECONDS)
    job.finish()
    assert [node["id"] for node in nodes_with(status, "spare")] == ["node-1"]
    assert (len(job.events("suspected")), job.events("node_lost")) == (1, [])
