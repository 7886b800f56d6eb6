"""Random faults at larger sizes, and what they may cost. The controller stays up."""

from collections import Counter

import pytest

from regrow.core.job import events as ev
from regrow.core.job.status import role_of
from simulation.scenario import Scenario
from simulation.seeds import with_seeds
from simulation.world import NODE_FAULTS

FAULTS = ("kill worker", "kill node", "freeze node", "drop link", "kill all", "bad batch")
EVERY_FAULT = (*NODE_FAULTS, "bad batch", "capacity", "scale")
QUICK = {"scale_up_after": 1, "shrink_after": 1, "max_backoff": 8}
POLICIES = {
    "a range": (3, 0, {"min_nodes": 2, "max_nodes": 6, **QUICK}),
    "down to one, with a spare": (1, 1, {"max_nodes": 4, **QUICK}),
    "listed sizes": (4, 0, {"sizes": [2, 4, 8], **QUICK}),
}


def assert_healed(world):
    assert (world.state.ended.outcome, world.committed) == ("succeeded", world.total)
    assert not any(found.counted for found in world.events_of(ev.Diagnosed))
    assert len(world.events_of(ev.Recovered)) == world.state.incidents.count
    return world


@pytest.mark.parametrize(("nodes", "spares"), [(1, 0), (2, 0), (3, 1), (4, 2), (8, 1)])
@with_seeds(12, of=60)
def test_the_job_finishes_and_no_fault_counts_as_a_restart(nodes, spares, seeds):
    fired = Counter()
    for seed in seeds:
        world = Scenario(nodes, spares, seed).run_with_faults(FAULTS, 2 + seed % 12)
        fired += assert_healed(world).fired
    assert fired.keys() >= {*FAULTS, "bad machine"} - {"bad batch"}


@pytest.mark.parametrize(("nodes", "spares"), [(1, 0), (3, 0), (3, 1)])
@with_seeds(20, of=40)
def test_warnings_hardware_signals_and_a_lack_of_capacity_mix_with_other_faults(
    nodes, spares, seeds
):
    seen = Counter()
    for seed in seeds:
        world = Scenario(nodes, spares, seed, provider={"kind": "slurm", "status_interval": 3})
        assert_healed(world.run_with_faults(EVERY_FAULT, 6))
        assert set(Counter(one.node for one in world.events_of(ev.NodeRebooted)).values()) <= {1}
        seen.update(event.kind for event in world.events)
        seen.update(one.cause for one in world.events_of(ev.Diagnosed))
    assert all(seen[kind] for kind in ("node_retired", "node_rebooted", "node_delayed", "hardware"))


@pytest.mark.parametrize("away", [0.1, 5, 60])
def test_a_node_may_leave_and_return_under_its_name(away):
    world = Scenario(3, 1).run_for(10)
    node = world.state.members[0]
    assert_healed(world.leave_and_return(node, away).run_for(away + 15).finish())
    assert [one.node for one in world.events_of(ev.NodeJoined)].count(node) == 2


def test_surplus_nodes_wait_and_are_used_before_new_ones_are_asked_for():
    world = Scenario(2, 1).run_for(10)

    def roles_after(seconds):
        state = world.run_for(seconds).state
        return Counter(role_of(state, node) for node in state.nodes.values())

    world.leave_and_return(world.state.members[0], 5)
    assert roles_after(15) == {"active": 2, "spare": 2}
    world.inject(world.state.members[0], "kill node")
    assert roles_after(10) == {"active": 2, "spare": 1, "out": 1}
    assert len(world.events_of(ev.NodeRequested)) == 4
    assert world.state.phase == "training"


@pytest.mark.parametrize("policy", POLICIES)
@with_seeds(15, of=30)
def test_an_elastic_job_finishes_after_any_faults(policy, seeds):
    nodes, spares, elastic = POLICIES[policy]
    changes = Counter()
    for seed in seeds:
        world = Scenario(nodes, spares, seed, elastic=elastic)
        assert_healed(world.run_with_faults(EVERY_FAULT, 2 + seed % 15))
        changes.update(one.nodes > one.before for one in world.events_of(ev.Resized))
    assert min(changes[True], changes[False]) > 0


@pytest.mark.parametrize("policy", [*POLICIES, "fixed"])
@with_seeds(10, of=30)
def test_whatever_comes_with_notice_costs_no_step(policy, seeds):
    nodes, spares, elastic = POLICIES.get(policy, (3, 0, None))
    tiers = Counter()
    for seed in seeds:
        world = Scenario(nodes, spares, seed, elastic=elastic)
        assert_healed(world.run_with_faults(("scale", "notice", "notice to all", "capacity"), 5))
        assert {one.steps_redone for one in world.events_of(ev.Resized)} <= {0}, seed
        assert not world.events_of(ev.Diagnosed), seed
        tiers.update(one.rung for one in world.events_of(ev.StateRestored)[1:])
    assert min(tiers["in-process"], tiers["storage"]) > 0
