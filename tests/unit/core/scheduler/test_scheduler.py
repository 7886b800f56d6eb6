"""An example of each rule. `World.step` also checks the limits after every pass."""

import runpy
from collections import Counter

import pytest

from harness import ROOT
from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.core.scheduler.fair_share import HALF_LIFE_SECONDS
from regrow.core.scheduler.snapshot import SchedulerMemory, Suspension, TeamUse
from simulation.cluster_world import World


def suspended(world):
    return [move.tenant for move in world.history if isinstance(move, Suspension)]


def test_an_urgent_job_shrinks_an_elastic_one_which_grows_back():
    world = World(4, research=2, product=2)
    world.start("pretrain", range(1, 5), "research", grace=30)
    last = world["pretrain"].nodes[-1]
    world.submit("urgent", 1, "product")
    (move,) = world.step().moves
    assert (move.tenant, move.nodes, move.deadline) == ("pretrain", (last,), 30)
    assert move.reason == "shrinks from 4 to 3: urgent needs 1 node"
    world.settle()
    assert world.sizes() == {"pretrain": 3, "urgent": 1}
    world.end("urgent")
    assert world.settle().teams == (TeamUse("research", 2, 4, 2, 0), TeamUse("product", 2, 0, 0, 2))


@pytest.mark.parametrize(
    ("mine", "theirs", "size"),
    [
        ({}, {}, 8),
        ({"borrow_limit": 1}, {}, 5),
        ({"borrow_limit": "50%"}, {}, 6),
        ({"sharing": "Lend"}, {}, 4),
        ({"sharing": "DontLend"}, {}, 4),
        ({}, {"sharing": "Lend"}, 8),
        ({}, {"sharing": "DontLend"}, 4),
    ],
)
def test_a_team_borrows_what_both_sides_allow(mine, theirs, size):
    world = World(8, a={"quota": 4, **mine}, b={"quota": 4, **theirs})
    world.start("job", range(1, 9), "a")
    assert world.sizes() == {"job": size}


def test_a_waiting_job_is_told_what_it_lacks():
    world = World(8, a={"quota": 2, "borrow_limit": 1}, b=6)
    world.start("first", 2, "a")
    world.start("limited", 3, "a")
    world.start("owner", 4, "b")
    world.start("large", 5, "b")
    limited, large = world.step().waits
    assert world.sizes() == {"first": 2, "owner": 4}
    assert (limited.lacks, large.lacks) == (2, 3)
    assert limited.reason.endswith("lacks 2: a uses 2, with a quota of 2 and may borrow 1")


def test_idle_nodes_go_first_then_extras_then_whole_jobs():
    world = World(8)
    world.start("low", 2, priority=1)
    world.start("lowest", 1)
    world.start("elastic", [2, 4], priority=5)
    world.start("one", 1, priority=9)
    assert world.sizes() == {"low": 2, "lowest": 1, "elastic": 4, "one": 1}
    world.start("two", 1, priority=9)
    assert (world.sizes()["elastic"], suspended(world)) == (2, [])
    world.start("three", 2, priority=9)
    assert suspended(world) == ["lowest"]
    world.end("three")
    world.settle()
    assert "lowest" in world.sizes()


def test_extras_rank_below_every_minimum_and_a_minimum_keeps_its_priority():
    world = World(4)
    world.start("elastic", range(2, 5), priority=9)
    world.start("large", 3, priority=5)
    assert world.sizes() == {"elastic": 4}
    world.start("small", 2)
    assert world.sizes() == {"elastic": 2, "small": 2}


def test_a_borrower_is_suspended_before_a_teammate_of_lower_priority():
    world = World(4, a=3, b=1)
    world.start("teammate", 1, "a", priority=-5)
    world.start("covered", 1, "b", priority=9)
    world.start("borrower", 2, "b", priority=8)
    world.start("owner", 1, "a")
    assert suspended(world) == ["borrower"]


def test_no_priority_takes_another_teams_quota():
    world = World(4, a=2, b=2)
    world.start("owner", [1, 2], "a", priority=-5)
    world.start("urgent", 3, "b", priority=100)
    assert world.sizes() == {"owner": 2}


def test_no_more_jobs_are_suspended_than_needed():
    world = World(4)
    world.start("small", 1)
    world.start("large", 3, priority=1)
    world.start("urgent", 3, priority=2)
    assert suspended(world) == ["large"]


def test_an_owner_grows_into_its_quota_at_a_borrowers_cost():
    world = World(4, a=2, b=2)
    world.start("borrower", 3, "b")
    world.start("owner", [1, 2], "a")
    assert world.sizes() == {"owner": 2}


def test_freed_nodes_are_kept_for_the_job_that_they_were_freed_for():
    world = World(4, a=0, b=0, c=0)
    world.start("victim", range(1, 5), "a")
    world.submit("first", 3, "b")
    world.step()
    world.change(usage={"b": 100.0})
    world.submit("second", 1, "c")
    for node in world.leaving():
        assert not world.step().moves
        world.give_back(node, clean=False)
        assert not world.step().moves
        world.clean(node)
    assert [grant.tenant for grant in world.step().moves] == ["first"]


def test_a_lost_memory_revokes_nothing_more():
    world = World(4, a=2, b=2)
    world.start("victim", range(1, 5), "a")
    world.submit("owner", 2, "b")
    world.step()
    world.give_back(world.leaving()[0])
    world.change(memory=SchedulerMemory())
    assert not world.step().moves


def test_an_owner_does_not_wait_for_the_slow_victim_of_another():
    world = World(4, a=0, b=2, c=2)
    world.start("quick", 2, "a", priority=1, grace=10)
    world.start("slow", 2, "a", grace=600)
    world.submit("first", 2, "b", priority=9)
    world.step()
    world.submit("second", 2, "c")
    world.step()
    for node in world["quick"].nodes:
        world.give_back(node)
    assert [grant.tenant for grant in world.step().grants] == ["second"]


@pytest.mark.parametrize("teams", ["aaa", "abc"])
def test_backfill_is_suspended_once_that_lets_the_large_job_start(teams):
    world = World(4, a=0, b=0, c=0)
    world.start("earlier", 2, teams[0])
    world.start("large", 4, teams[1])
    world.start("backfill", 2, teams[2])
    assert world.sizes() == {"earlier": 2, "backfill": 2}
    world.end("earlier")
    world.settle()
    assert (world.sizes(), suspended(world)) == ({"large": 4}, ["backfill"])


def test_extras_are_borrowed_by_weight():
    world = World(12, a={"quota": 0, "weight": 3}, b=0)
    world.start("b", range(1, 13), "b")
    world.start("a", range(1, 13), "a")
    assert world.sizes() == {"a": 9, "b": 3}


def test_queued_jobs_take_turns_by_weight():
    world, started = World(1, a={"quota": 0, "weight": 3}, b=0), Counter()
    for team in "ba":
        for number in range(40):
            world.submit(f"{team}{number}", 1, team)
    for _ in range(40):
        world.step()
        (name,) = world.sizes()
        started[name[0]] += 1
        world.wait(600)
        world.end(name)
    assert 28 <= started["a"] <= 32
    assert not suspended(world)


def test_usage_counts_borrowed_nodes_and_fades():
    world = World(6, a=2, b=4)
    world.start("job", 6, "a")
    world.wait(HALF_LIFE_SECONDS)
    assert world.state.usage["a"] == 2
    world.end("job")
    world.wait(HALF_LIFE_SECONDS)
    assert world.state.usage == {"a": 1, "b": 0, "": 0}


def test_a_claim_comes_first_and_is_never_taken_back():
    world = World(4)
    world.start("job", range(1, 5), priority=100)
    world.claim("inference", 3, priority=0)
    world.settle()
    world.start("urgent", 2, priority=1000)
    assert world.sizes() == {"job": 1, "inference": 3}
    world.claim("more", 1)
    world.settle()
    assert world.sizes() == {"inference": 3, "more": 1}


def test_claims_together_stay_within_the_quota():
    world = World(4, a=2, b=2)
    world.claim("one", 2, "a")
    world.claim("two", 1, "a")
    (wait,) = world.settle().waits
    assert (wait.tenant, wait.lacks) == ("two", 1)


def test_spares_are_handed_out_only_as_replacements():
    world = World(2, spares=1)
    world.start("job", 2)
    world.start("other", 1)
    assert world.sizes() == {"job": 2}
    world.fail(world["job"].nodes[0])
    (grant,) = world.step().moves
    assert grant.reason.startswith("has 1 of the 2 that it needs, and gets 1 node")


def test_with_no_spare_a_short_job_gets_the_repaired_node():
    world = World(4, a=2, b=2)
    world.start("one", 2, "a")
    world.start("two", 2, "b")
    world.start("waiting", 1, "b")
    world.fail(world["one"].nodes[0])
    assert "short of 1 healthy node" in world.settle().waits[0].reason
    world.repair()
    world.settle()
    assert (world.sizes(), suspended(world)) == ({"one": 2, "two": 2}, [])


def test_a_replacement_comes_before_anothers_extras():
    world = World(4, a=3, b=1)
    world.start("fixed", 2, "b")
    world.start("elastic", [1, 2], "a")
    world.fail(world["fixed"].nodes[0])
    world.settle()
    assert world.sizes() == {"fixed": 2, "elastic": 1}


def test_a_job_that_wants_fewer_gives_the_rest_back():
    world = World(4)
    world.start("job", range(1, 5))
    world.update("job", sizes=[1, 2])
    assert world.step().revocations[0].reason.endswith("it wants no more than 2 nodes")


def test_a_changed_cluster_file_applies_to_running_jobs():
    world = World(4, a=2, gone=2)
    world.start("fixed", 3, "a")
    world.start("orphan", 1, "gone")
    teams = {"a": {"quota": 2, "sharing": "lend"}}
    world.change(cluster=ClusterSpec(name="shared", nodes=4, teams=teams))
    world.settle()
    assert world.sizes() == {"orphan": 1}


def test_an_elastic_job_uses_the_hours_that_inference_frees():
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "sharing.py"))
    fixed, elastic = (
        benchmark["nights"](sizes, benchmark["Delays"](), days=3, seed=1)
        for sizes in ([20], range(20, 33))
    )
    assert fixed["idle"] == fixed["freed"] == elastic["freed"] == 96 * 12
    assert 0.95 < elastic["share"] < 1
    assert 0 < elastic["wait"] < benchmark["GRACE"]
