"""The rules for hangs, stragglers, partitions and wrong numbers, one case at a time."""

import random
from dataclasses import replace

import pytest

from regrow.core.common.adapters import OWN_LOOP
from regrow.core.config.spec import JobSpec
from regrow.core.health import hangs, numerics, partitions, stragglers
from regrow.core.health.config_warnings import config_warnings
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.protocol.vitals import (
    ProcessUsage,
    RankVitals,
    StepTiming,
    VitalsTracker,
    WatchdogReport,
)
from regrow.core.recovery import node_pool
from simulation.scenario import Scenario

SPEC = JobSpec(name="job", command=["t.py"], nodes=8, spares=1)
STEP = 0.07


@pytest.fixture(scope="module")
def state():
    return Scenario(8, 1).run_for(20).state


def stalled(seconds, late=(5,), **changes):
    """All ranks but the `late` ones wait in a collective."""
    watchdog = {
        "progress": 0,
        "looping": True,
        "place": "train.py:7",
        **changes.pop("watchdog", {}),
    }
    times = {"stalled": seconds, "unmoved": seconds, "idle": seconds} | changes
    return [
        RankVitals(
            rank=rank, watchdog=WatchdogReport(waiting=rank not in late, **watchdog), **times
        )
        for rank in range(8)
    ]


@pytest.mark.parametrize(
    ("ranks", "step", "culprits"),
    [
        (stalled(9), STEP, None),
        (stalled(11), STEP, [5]),
        (stalled(11, late=(2, 5)), STEP, [2, 5]),
        (stalled(11), 2, None),  # ten of the job's own steps
        (stalled(21), 2, [5]),
        (stalled(11, stopped=2), STEP, None),  # where it was stopped says nothing of the script
        (stalled(299, idle=0), STEP, None),  # it uses the CPU
        (stalled(301, idle=0), STEP, [5]),
        (stalled(9999, idle=0, unmoved=0), STEP, None),  # it surely works
        (stalled(299, watchdog={"looping": False}), STEP, None),  # a first step
        (stalled(299, late=range(8)), STEP, None),  # all wait for their data
        (stalled(301, late=range(8), watchdog={"looping": False}), STEP, list(range(8))),
        (stalled(9999, late=range(8), idle=0, watchdog={"looping": False}), STEP, None),
        (stalled(301, late=()), STEP, []),  # all wait for each other
    ],
)
def test_who_hangs(state, ranks, step, culprits):
    found = hangs.judge(state, SPEC, ranks, step)
    assert (found and found.ranks) == culprits


@pytest.mark.parametrize(("gap", "hangs_by_now"), [(0.25, True), (2, False)])
def test_a_script_with_its_own_loop_is_timed_by_its_collectives(state, gap, hangs_by_now):
    tracker = VitalsTracker(0)
    tracker.add_report(WatchdogReport(progress=0), 0)
    for turn in range(1, 5):  # after a minute of set-up
        tracker.add_report(WatchdogReport(progress=turn, looping=True), 60 + turn * gap)
    tracker.add_report(WatchdogReport(progress=9, looping=True), 600)  # and one evaluation
    ranks = stalled(11, gap=tracker.vitals(0, 600).gap)
    assert bool(hangs.judge(replace(state, adapter=OWN_LOOP), SPEC, ranks, 0)) == hangs_by_now


@pytest.mark.parametrize(
    ("watchdog", "usage", "signs"),
    [
        (lambda t: {}, lambda t: {}, (False, False)),
        (lambda t: {}, lambda t: {"cpu_seconds": t}, (False, True)),
        (lambda t: {"spinning": True}, lambda t: {"cpu_seconds": t}, (False, False)),
        (lambda t: {}, lambda t: {"io_bytes": 100 * t}, (False, False)),
        (lambda t: {"socket_bytes": 5000 * t}, lambda t: {}, (False, True)),
        (lambda t: {}, lambda t: {"io_bytes": 10**6 * t}, (True, True)),
        (lambda t: {"stack": f"line {t % 2}"}, lambda t: {}, (False, False)),
        (lambda t: {"stack": f"line {t % 4}"}, lambda t: {}, (False, True)),
        (lambda t: {"stack": f"line {t % 4}"}, lambda t: {"cpu_seconds": t}, (True, True)),
        (lambda t: {}, lambda t: {"main_written": t}, (False, True)),
        (lambda t: {"device_active": True}, lambda t: {}, (True, True)),
        (lambda t: {"in_long_section": True}, lambda t: {}, (True, True)),
    ],
)
def test_what_shows_work_for_sure_and_what_may(watchdog, usage, signs):
    tracker = VitalsTracker(0)
    for second in range(21):
        tracker.add_report(
            WatchdogReport(progress=7, **{"stack": "here", **watchdog(second)}), second
        )
        tracker.add_usage(ProcessUsage(**usage(second)), second + 0.1)
    vitals = tracker.vitals(0, 20.2)
    assert (vitals.unmoved < 10, vitals.idle < 10) == signs


def test_a_pause_is_placed_where_most_of_it_was_spent():
    tracker = VitalsTracker(0)
    for second, place in enumerate(["", "pause", "pause", "the next line"]):
        tracker.add_report(WatchdogReport(progress=7, stack=place, place=place), second)
    assert tracker.vitals(0, 3).watchdog.place == "pause"


def test_time_spent_waiting_for_others_is_not_held_against_a_rank():
    tracker = VitalsTracker(0)
    for second in range(61):
        tracker.add_report(WatchdogReport(progress=7, stack="here", waiting=second < 60), second)
    assert tracker.vitals(0, 60).idle == 0


def test_a_pause_that_is_the_job_s_counts_against_no_node(state):
    def hang_of(state, rank, place="train.py:7"):
        return hangs.judge(state, SPEC, stalled(11, late=[rank], watchdog={"place": place}), STEP)

    first = hang_of(state, 0)
    swapped = replace(
        state,
        health=replace(state.health, hangs=(first,)),
        membership=replace(state.membership, members=state.members[1::-1] + state.members[2:]),
    )
    lengthened = apply(swapped, hang_of(swapped, 0))
    assert lengthened.health.known_pauses == {"train.py:7"}
    assert hang_of(lengthened, 1) is None
    assert hangs.earlier_hang(swapped, hang_of(swapped, 1, "train.py:9"))
    assert not hangs.earlier_hang(lengthened, hang_of(lengthened, 1, "train.py:9"))

    later = apply(state, ev.NodeRecalled(node=first.node, reboots=0, hangs=[first.place], last=""))
    assert not hangs.earlier_hang(later, hang_of(later, 0))
    assert hangs.earlier_hang(later, hang_of(later, 0, "other.py:1")) == "in an earlier job"


def test_two_hangs_at_unknown_places_are_no_pause_of_the_job_s(state):
    def hang_of(state, rank):
        return hangs.judge(state, SPEC, stalled(11, late=[rank], watchdog={"place": ""}), STEP)

    second = hang_of(replace(state, health=replace(state.health, hangs=(hang_of(state, 0),))), 1)
    assert (second.kind, second.ranks) == ("worker_failed", [1])


def pace(batches=1, factor=1):
    each, other = 0.02 * factor, 0.005 * factor
    best = batches * each + other
    return StepTiming(batches=batches, batch_seconds=each, other_seconds=other, best_seconds=best)


@pytest.mark.parametrize(
    ("usual", "fifth", "named"),
    [
        (pace(), pace(factor=3), True),
        (pace(), pace(factor=1.3), False),
        (pace(factor=3), pace(factor=3), False),
        (pace(), pace(batches=2), False),
        (pace(batches=2), pace(factor=3), True),
        (pace(batches=4), pace(factor=2), False),  # it holds nobody up
    ],
)
def test_who_is_slow(state, usual, fifth, named):
    found = stragglers.judge(state, SPEC, dict.fromkeys(range(8), usual) | {5: fifth}, STEP)
    assert (found and found.node) == (state.members[5] if named else None)


def test_a_slow_spell_is_not_a_slow_node():
    quick, slow = stragglers.TimingWindow(1, 0.02, 0), stragglers.TimingWindow(1, 0.2, 0)
    assert stragglers.timing_of([quick] * 4 + [slow] * 11).best_seconds == 0.02
    assert stragglers.timing_of([quick] * 3 + [slow] * 12).best_seconds == 0.2


@pytest.mark.parametrize("size", [3, 9, 10, 64, 257])
def test_one_node_that_is_cut_off_is_found_in_a_job_of_any_size(state, size):
    names = [f"n{number}" for number in range(size)]
    nodes = {name: replace(state.nodes["node-1"], id=name) for name in names}
    state, probed = (
        replace(state, membership=replace(state.membership, nodes=nodes, members=tuple(names))),
        partitions.peers_to_probe(names),
    )
    assert max(map(len, probed.values())) <= 9
    assert not partitions.judge(state, SPEC, probed, probed)
    for cut in names[:: max(size // 5, 1)]:
        reached = {one: [x for x in probed[one] if cut not in (one, x)] for one in names}
        assert [lost.node for lost in partitions.judge(state, SPEC, probed, reached)] == [cut]
    nobody = {name: [] for name in names}
    assert [one.kind for one in partitions.judge(state, SPEC, probed, nobody)] == ["witness_wanted"]


@pytest.mark.parametrize(
    ("answers", "ranks"),
    [
        ("a a a", []),
        ("a b a", [1]),
        ("a b", [0, 1]),
        ("a bc", [1]),
        ("a a b b", [0, 1, 2, 3]),
        ("a b c", None),
        ("ab cd", None),
    ],
)
def test_who_dissents(answers, ranks):
    found = numerics.find_disagreement(list(map(set, answers.split())))
    assert (found and found.ranks) == ranks


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("rate", [0.05, 0.15, 0.5])
def test_a_flaky_rank_is_told_from_a_script_that_is_sometimes_random(ranks, rate):
    dice = random.Random(0)

    def verdict(flaky):
        answers, whose = [[] for _ in range(ranks)], "unclear"
        while whose == "unclear":
            for rank, own in enumerate(answers):
                own.append("b" if rank in flaky and dice.random() < rate else "a")
            if deviated := numerics.deviations(answers):
                whose = numerics.weigh(deviated, ranks)
        return whose

    assert {verdict([1]) for _ in range(20)} == {"some ranks"}
    assert [verdict(range(ranks)) for _ in range(200)].count("some ranks") <= 2


def test_a_machine_that_an_earlier_job_has_rebooted_is_replaced(state):
    lost = ev.NodeLost(node="node-1", how="faulty", cause="hang", repair="reboot", reason="")
    past = ev.NodeRecalled(node="node-1", reboots=1, hangs=[], last="")
    assert node_pool.repair_for(SPEC, apply(state, lost).nodes["node-1"]) == "reboot"
    assert node_pool.repair_for(SPEC, apply(apply(state, past), lost).nodes["node-1"]) == "replace"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"recovery": {"max_restarts": 0}}, "max_restarts is 0"),
        ({"recovery": {"heartbeat_timeout": "2h"}}, "a frozen or cut-off node idles"),
        ({"health": {"hang_timeout": "1h"}}, "a rank that hangs idles"),
        ({"health": {"straggler_ratio": 0}}, "a slow node is not found"),
        ({"health": {"audit_budget": 0}}, "corruption is not found"),
        ({"health": {"signals": {"xid_79": "ignore"}}}, "xid_79"),
        ({"env": {"TORCH_FR_BUFFER_SIZE": "0"}}, "TORCH_FR_BUFFER_SIZE"),
        ({"checkpoints": {"path": "/dev/shm/x"}}, "in memory"),
    ],
)
def test_a_setting_that_weakens_recovery_is_flagged(fields, said):
    [warning] = config_warnings(JobSpec(name="job", command=["t.py"], **fields))
    assert said in warning
    assert not list(config_warnings(SPEC))
