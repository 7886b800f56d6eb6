"""Many orderings of faults, against the production decisions."""

from collections import Counter

import pytest

from ailments import AILMENTS, AilingWorld
from regrow.core import events as ev
from regrow.core.status import role_of
from simulator import CLOUD_FAULTS, ELASTIC_FAULTS, FAULTS, GPU_FAULTS, TOTAL_STEPS, World


def assert_healed(world):
    assert (world.state.ended.outcome, world.step) == ("succeeded", TOTAL_STEPS)
    assert not any(found.counted for found in world.events(ev.Diagnosed))
    assert len(world.events(ev.Recovered)) == world.state.incidents.count


@pytest.mark.parametrize(("nodes", "spares"), [(1, 0), (2, 0), (3, 1), (4, 2), (8, 1)])
def test_the_job_finishes_after_any_storm_and_no_fault_counts_as_a_restart(nodes, spares):
    fired = Counter()
    for seed in range(60):
        world = World(seed, nodes, spares).run(40, fault_chance=[0.01, 0.05, 0.2][seed % 3])
        assert_healed(world)
        fired.update(world.fired)
    assert set(fired) == set(FAULTS) - {"bad node"}


@pytest.mark.parametrize(("nodes", "spares"), [(1, 0), (3, 0), (3, 1)])
def test_warnings_and_a_lack_of_capacity_mix_with_every_other_fault(nodes, spares):
    seen = Counter()
    for seed in range(40):
        world = World(seed, nodes, spares, FAULTS + CLOUD_FAULTS * 2).run(40, fault_chance=0.05)
        assert_healed(world)
        reboots = Counter(event.node for event in world.events(ev.NodeRebooted))
        assert set(reboots.values()) <= {1}
        seen.update(getattr(event, "how", event.kind) for event in world.journal)
    assert min(seen[kind] for kind in ("node_retired", "node_rebooted", "node_delayed")) > 0


def test_a_seed_gives_the_same_journal_every_time():
    assert World(7, 3, 1).run(20, 0.05).journal == World(7, 3, 1).run(20, 0.05).journal


@pytest.mark.extended
@pytest.mark.parametrize("away", [0.1, 5, 60])
def test_a_node_may_leave_and_return_under_its_name(away):
    returns = 0
    for seed in range(20):
        world = World(seed, 3, 1, ["leave and return"], [away]).run(100, fault_chance=0.1)
        assert_healed(world)
        joins = Counter(event.node for event in world.events(ev.NodeJoined))
        returns += sum(joins.values()) - len(joins)
    assert returns > 0


def test_surplus_nodes_wait_and_are_used_before_new_ones_are_asked_for():
    world = World(1, 2, 1, ["leave and return"], [5])
    world.total = 10**6

    def calm_for(seconds):
        world.calm_for(seconds)
        return Counter(role_of(world.state, node) for node in world.state.nodes.values())

    calm_for(10)
    world.strike(world.state.members[0], "leave and return")
    assert calm_for(10) == {"active": 2, "spare": 2}
    world.strike(world.state.members[0], "kill node")
    assert calm_for(10) == {"active": 2, "spare": 1, "out": 1}
    assert len(world.events(ev.NodeRequested)) == 4
    assert world.state.phase == "training"


QUICK = {"scale_up_after": 1, "shrink_after": 1, "max_backoff": 8}
POLICIES = {
    "a range": (3, 0, {"min_nodes": 2, "max_nodes": 6, **QUICK}),
    "down to one, with a spare": (1, 1, {"max_nodes": 4, **QUICK}),
    "listed sizes": (4, 0, {"sizes": [2, 4, 8], **QUICK}),
}


@pytest.mark.parametrize("policy", POLICIES)
def test_an_elastic_job_finishes_after_any_storm(policy):
    nodes, spares, elastic = POLICIES[policy]
    changes = Counter()
    for seed in range(30):
        world = World(seed, nodes, spares, FAULTS + CLOUD_FAULTS + ELASTIC_FAULTS, elastic=elastic)
        assert_healed(world.run(60, fault_chance=[0.01, 0.05, 0.2][seed % 3]))
        changes.update(one.nodes > one.before for one in world.events(ev.Resized))
    assert min(changes[True], changes[False]) > 0


@pytest.mark.extended
@pytest.mark.parametrize("policy", [*POLICIES, "fixed"])
def test_whatever_comes_with_notice_costs_no_step(policy):
    nodes, spares, elastic = POLICIES.get(policy, (3, 0, None))
    rungs = Counter()
    for seed in range(30):
        world = World(seed, nodes, spares, ELASTIC_FAULTS, elastic=elastic)
        assert_healed(world.run(60, fault_chance=[0.01, 0.05, 0.2][seed % 3]))
        assert {one.steps_redone for one in world.events(ev.Resized)} <= {0}, seed
        assert not world.events(ev.Diagnosed), seed
        rungs.update(one.rung for one in world.events(ev.StateRestored)[1:])
    assert min(rungs["in-process"], rungs["storage"]) > 0


@pytest.mark.parametrize(("nodes", "spares"), [(1, 0), (3, 1)])
def test_hardware_signals_mix_with_every_other_fault(nodes, spares):
    causes = Counter()
    for seed in range(30):
        world = World(seed, nodes, spares, FAULTS + GPU_FAULTS * 2).run(40, fault_chance=0.05)
        assert_healed(world)
        assert set(Counter(one.node for one in world.events(ev.NodeRebooted)).values()) <= {1}
        causes.update(one.cause for one in world.events(ev.Diagnosed))
    assert causes["hardware"] > 0


@pytest.mark.parametrize("ailment", AILMENTS)
@pytest.mark.parametrize(("nodes", "spares"), [(2, 0), (2, 1), (4, 1), (12, 1)])
def test_a_node_that_fails_in_silence_is_given_up_and_leaves_no_trace(nodes, spares, ailment):
    for seed in range(4):
        world = AilingWorld(seed, nodes, spares, [ailment]).calm_for(10 + seed)
        world.fault(ailment)
        assert_healed(world.run(0, 0))
        # One hang only costs a node its rank, and a slow node is better than none.
        spared = ailment == ("hangs" if spares else "slow")
        assert (world.fired, world.convicted) == ([ailment], [] if spared else [ailment])
        assert bool(world.ranks_with(ailment)) == (spared and not spares)
        assert not world.tainted_from


@pytest.mark.parametrize(("nodes", "spares"), [(2, 0), (2, 1), (3, 0), (4, 1)])
def test_no_healthy_node_is_given_up_whatever_else_goes_wrong_meanwhile(nodes, spares):
    convicted = Counter()
    for seed in range(60):
        world = AilingWorld(seed, nodes, spares, FAULTS + AILMENTS * 2)
        assert_healed(world.run(30, fault_chance=[0.02, 0.05, 0.1][seed % 3]))
        convicted.update(world.convicted)
    assert set(convicted) >= set(AILMENTS) - {"slow"}
