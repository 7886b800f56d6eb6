"""When an elastic job changes size, in simulated time."""

from dataclasses import replace
from itertools import pairwise

import pytest

from regrow.core.common.adapters import OWN_LOOP
from regrow.core.config.elastic_spec import ElasticSpec
from regrow.core.health import provider_status
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.recovery import decisions, scaling
from simulation.scenario import Scenario


class Pool(Scenario):
    """An elastic job whose provider has room for so many machines."""

    boot_seconds, step_seconds = 0.0, 0.2

    def __init__(self, nodes, spares=0, batch=(64, 1), provider=None, **elastic):
        super().__init__(nodes, spares, elastic=elastic, provider=provider or {"kind": "local"})
        self.batch, self.cloud.room = batch, nodes + spares
        self.run_for(10)

    def offer(self, room, seconds):
        self.cloud.room = room
        return self.run_for(seconds).sizes()

    def lose(self, room, seconds):
        self.inject(self.state.members[-1], "kill node")
        return self.offer(room, seconds)

    def sizes(self):
        return [event.nodes for event in self.events_of(ev.Resized)]


def test_nodes_that_arrive_close_together_cause_one_resize():
    world = Pool(4, max_nodes=8, scale_up_after=20, stable_for=0)
    assert world.offer(5, 15) == []
    assert world.offer(6, 19) == []
    assert world.run_for(10).sizes() == [6]


def test_nodes_that_trickle_in_do_not_put_the_resize_off_for_ever():
    world = Pool(1, max_nodes=30, scale_up_after=20, stable_for=0)
    assert any(world.offer(room, 15) for room in range(2, 12))


def test_a_node_that_does_not_stay_causes_no_resize():
    world = Pool(2, max_nodes=3, scale_up_after=20)
    world.offer(3, 15)
    world.inject(world.state.free_nodes()[0].id, "kill node")
    assert world.offer(2, 60) == []


def test_only_allowed_sizes_are_taken():
    world = Pool(2, sizes=[2, 4, 8], scale_up_after=1, shrink_after=1, max_backoff=0)
    assert world.offer(3, 10) == []
    assert world.offer(7, 10) == [4]
    assert world.offer(8, 10) == [4, 8]
    assert world.lose(7, 10) == [4, 8, 4]


@pytest.mark.parametrize(("room", "size", "spares"), [(5, 4, 1), (4, 4, 0), (3, 3, 0)])
def test_a_spare_stands_idle_only_once_the_job_has_its_full_size(room, size, spares):
    world = Pool(2, spares=1, max_nodes=4, scale_up_after=20)
    assert world.offer(room, 100) == [size]
    assert len(world.state.free_nodes()) == spares


def test_a_fault_shrinks_the_job_only_after_shrink_after_and_it_grows_back():
    world = Pool(3, min_nodes=2, shrink_after=30, scale_up_after=5)
    assert world.lose(2, 29) == []
    assert world.run_for(3).sizes() == [2]
    assert world.offer(3, 15) == [2, 3]


def test_a_job_keeps_a_new_size_for_stable_for():
    world = Pool(3, shrink_after=0, scale_up_after=0, stable_for=100)
    assert world.lose(2, 5) == [2]
    assert world.offer(3, 90) == [2]
    assert world.run_for(10).sizes() == [2, 3]


def test_each_growth_that_does_not_last_doubles_the_wait_up_to_max_backoff():
    world = Pool(2, max_nodes=3, shrink_after=0, scale_up_after=0, stable_for=5, max_backoff=50)
    for _ in range(6):
        world.cloud.room = 3
        while len(world.state.members) < 3 or world.state.elasticity.resize:
            world.run_for(0.5)
        world.lose(2, 2)
    changes = pairwise(world.events_of(ev.Resized | ev.ResizePlanned))
    gaps = [after.time - before.time for before, after in changes if before.nodes < after.nodes]
    assert gaps == pytest.approx([10, 20, 40, 50, 50], abs=1)
    assert "growths in a row did not last" in world.events_of(ev.GrowthHeld)[-1].reason


def test_a_growth_that_lasts_ends_the_back_off():
    def resized(time, before, nodes):
        return ev.Resized(time=time, before=before, nodes=nodes, reason="")

    thrashing = [resized(0, 2, 3), resized(1, 3, 2), resized(2, 2, 3), resized(3, 3, 2)]
    assert scaling.failed_growths(thrashing, ElasticSpec()) == 2
    assert (
        scaling.failed_growths([*thrashing, resized(4, 2, 3), resized(700, 3, 2)], ElasticSpec())
        == 0
    )


def test_scale_waits_for_no_timer_and_holds_the_size():
    world = Pool(2, max_nodes=6, scale_up_after="1h", stable_for="1h")
    world.record(ev.ScaleRequested(nodes=4, reason=""))
    assert world.offer(6, 10) == [4]
    world.record(ev.ScaleRequested(nodes=1, reason=""))
    assert world.run_for(5).sizes() == [4, 1]
    assert len(world.state.nodes_with("requested", "joined", "admitted")) == 1


@pytest.mark.parametrize(("batch", "size"), [((12, 4), 3), ((13, 4), 4), ((4, 4), 1)])
def test_no_node_is_asked_for_that_would_get_no_micro_batch(batch, size):
    world = Pool(1, batch=batch, max_nodes=8, scale_up_after=1)
    world.offer(8, 20)
    assert len(world.state.members) == len(world.events_of(ev.NodeRequested)) == size
    assert "micro-batch" in world.state.elasticity.hold_reason


def test_a_node_with_a_far_deadline_stays_until_it_is_near():
    world = Pool(2, grace=100)
    finding = provider_status.NodeFinding("node-1", "release", "is to be retired", world.now + 300)
    world.record(provider_status.event_for_finding(world.state, finding, world.now))
    assert world.run_for(100).sizes() == []
    assert world.run_for(50).sizes() == [1]


def test_scale_stays_in_a_hurry_until_the_job_is_there():
    world = Pool(2, max_nodes=6, scale_up_after="1h", stable_for="1h")
    world.record(ev.ScaleRequested(nodes=4, reason=""))
    assert world.offer(3, 10) == [3]
    assert world.offer(4, 10) == [3, 4]
    assert not world.state.elasticity.urgent


@pytest.mark.parametrize("leaves_by", ["notice", "scale"])
def test_the_only_node_with_the_state_does_not_go_with_it(leaves_by):
    world = Pool(2, shrink_after=0)
    reached = world.reached
    if leaves_by == "scale":
        world.record(ev.ScaleRequested(nodes=1, reason=""))
    else:
        world.inject("node-2", "notice")
    world.inject("node-1", "kill worker")
    world.run_for(10)
    assert world.events_of(ev.StateRestored)[-1].step >= reached


def test_a_recommendation_that_comes_with_each_new_machine_is_passed_over():
    world = Pool(2, spares=1)
    finding = provider_status.NodeFinding(
        world.state.free_nodes()[0].id, "release", "should be rebalanced"
    )
    assert provider_status.event_for_finding(world.state, finding, world.now) is None
    assert provider_status.event_for_finding(world.state, finding._replace(deadline=1e6), world.now)


def test_machines_that_cannot_join_are_not_bought_for_growing_without_end():
    world = Pool(2, max_nodes=3, provider={"kind": "slurm"})
    for _ in range(75):
        world.cloud.next_is_bad = True
        world.offer(3, 2)
    assert len(world.events_of(ev.NodeRequested)) == 2 + scaling.PAID_JOIN_ATTEMPTS
    assert "6 nodes could not join" in world.state.elasticity.hold_reason


def test_a_node_that_comes_back_holds_no_state():
    state = apply(Pool(2).state, ev.NodeLost(node="node-1", how="link_dropped", reason=""))
    assert state.progress.holders == {"node-2"}


@pytest.mark.parametrize("guarded", [True, False])
def test_a_resize_is_called_off_for_a_rank_that_has_finished_by_itself(guarded):
    world = Pool(2)
    state = apply(replace(world.state, adapter=OWN_LOOP), ev.ResizePlanned(nodes=1, reason=""))
    state = apply(state, ev.WorkerFinished(generation=1, rank=1, guarded=guarded))
    decision = decisions.decide(state, world.spec, world.now)
    assert isinstance(decision, ev.ResizeCancelled) == guarded


@pytest.mark.parametrize("was_reported", [True, False])
def test_a_newcomer_saves_before_it_goes_if_it_may_be_the_last_with_the_state(was_reported):
    world = Pool(1, max_nodes=2, scale_up_after=1)
    world.cloud.room = 2
    while not (world.state.generation.number == 2 and world.state.generation.restored):
        world.run_for(0.05)
    assert world.state.progress.holders == {"node-1"}
    state = world.state.with_parts(replace(world.state.progress, has_state=was_reported))
    world.state = world.controllers[-1].job.state = state
    reached = world.reached
    world.inject("node-1", "kill node")
    world.inject("node-2", "notice")
    world.run_for(10)
    assert world.events_of(ev.StateRestored)[-1].step == reached
