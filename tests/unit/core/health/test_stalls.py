"""What becomes of a silent node, in simulated time."""

import pytest

from regrow.core.job import events as ev
from regrow.core.recovery import node_pool
from simulation.clock import TICK
from simulation.scenario import Scenario


def training(spares, provider="local", **more):
    return Scenario(2, spares, provider={"kind": provider}, **more).run_for(10)


def stall(world, node, seconds):
    world.inject(node, "freeze node")
    world.run_for(seconds).thaw(node)
    world.run_for(3)


@pytest.mark.parametrize(("spares", "seconds"), [(0, 5), (0, 12), (1, 5), (1, 25)])
def test_a_node_that_comes_back_is_checked_and_used_again(spares, seconds):
    world = training(spares)
    stall(world, node := world.state.members[0], seconds)
    assert [one.node for one in world.events_of(ev.NodeLost)] == [node]
    assert [one.node for one in world.events_of(ev.NodeChecked)].count(node) == 2
    assert (world.state.phase, world.state.nodes[node].status) == ("training", "admitted")
    assert (node in world.state.members) == (not spares)
    assert len(world.events_of(ev.NodeRequested)) == 2 + 2 * spares
    assert not world.events_of(ev.NodeReleased)


@pytest.mark.parametrize("spares", [0, 1])
def test_a_node_that_stays_silent_is_given_up_and_sooner_if_the_job_waits(spares):
    world = training(spares)
    node, frozen_at = world.state.members[0], world.now
    world.inject(node, "freeze node")
    [released] = world.run_for(40).events_of(ev.NodeReleased)
    kept = node_pool.KEEP_SECONDS if spares else node_pool.WAIT_SECONDS + 3
    assert released.node == node
    assert kept <= released.time - frozen_at < kept + 3 * TICK  # loss, deadline and release
    assert (world.state.phase, len(world.state.nodes_with("admitted"))) == ("training", 2 + spares)


def test_no_machine_is_asked_for_in_place_of_a_node_that_comes_back():
    world = training(1, "slurm")
    stall(world, node := world.state.members[0], 20)
    assert [one.id for one in world.state.free_nodes()] == [node]
    assert len(world.events_of(ev.NodeRequested)) == 3


def test_a_local_job_has_a_spare_again_while_the_node_is_kept_and_an_elastic_one_prefers_that():
    world = training(1, elastic={"min_nodes": 1, "max_nodes": 2})
    world.inject(node := world.state.members[0], "freeze node")
    assert [one.id for one in world.run_for(10).state.free_nodes()] == ["node-4"]
    world.thaw(node)
    assert [one.id for one in world.run_for(3).state.free_nodes()] == [node]


def test_a_second_fault_does_not_wait_for_the_node_that_is_kept():
    world = training(1, "slurm")
    first, second = world.state.members
    world.inject(first, "freeze node")
    world.run_for(15).inject(second, "kill node")
    assert world.run_for(6).state.phase == "training"
    assert [one.node for one in world.events_of(ev.NodeGivenUp)] == [first]


def test_a_node_that_keeps_stalling_is_replaced():
    world = training(0)
    node = world.state.members[0]
    for _ in range(3):
        stall(world, node, 5)
    world.inject(node, "freeze node")
    assert [one.kept for one in world.run_for(12).events_of(ev.NodeLost)] == [True] * 3 + [False]
    assert (world.state.phase, world.state.nodes[node].status) == ("training", "released")
