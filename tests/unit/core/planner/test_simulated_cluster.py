"""The planner's simulation: scripted faults, random ones, and what it recommends."""

import json
import math
from collections import Counter
from random import Random
from xml.etree import ElementTree

import pytest

from in_process_cli import regrow
from regrow.core.planner.formula import DAY
from regrow.core.planner.simulation import Scenario, SimulatedFault, SizeChange, Timings, simulate
from regrow.core.planner.study import StudyInput, outcome, run_once
from regrow.core.recovery import decisions, scaling
from regrow.infra.analysis.fault_sources import PoissonFaults

LIVE = Timings(detect=10, replace=600, resume=5, restart=200)
RESTART = LIVE._replace(resume=None)
SMALL = "--nodes 64 --failure-rate 0.05% --days 100 --simulate"


class Scripted:
    def __init__(self, *faults):
        self._faults = list(faults)

    def faults(self, nodes, spares, seconds, run):
        return self._faults


def result(source, case, seconds, *, every, save=0, runs=1):
    question = StudyInput(case.nodes, seconds, source, case.timings, case.timings, save, 1.0)
    each = [run_once((question, case, number)) for number in range(runs)]
    return outcome(question, "Regrow", case, each, every)


def plan(words):
    return json.loads(regrow("plan", *words.split(), "--json"))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (Scenario(8, 0, None, LIVE), [(1615, 8)]),
        (Scenario(8, 1, None, LIVE), [(1015, 8)]),
        (Scenario(8, 0, None, RESTART), [(1810, 8, "lost")]),
        (Scenario(8, 1, None, RESTART), [(1210, 8, "lost")]),
        # It shrinks after shrink_after, and grows scale_up_after from the new node's arrival.
        (Scenario(8, 0, 4, LIVE), [(1045, 7), (1670, 0), (1675, 8)]),
        (Scenario(8, 0, 4, RESTART), [(1240, 7, "lost"), (1670, 0, "saved"), (1870, 8)]),
    ],
)
def test_the_course_of_one_fault(case, changes):
    expected = [SizeChange(*one) for one in [(0, 8), (1000, 0), *changes]]
    assert simulate(case, [SimulatedFault(1000, 3)]) == expected


def test_a_burst_needs_a_spare_for_each_of_its_faults():
    burst = [SimulatedFault(1000, slot) for slot in range(3)]
    healed = [simulate(Scenario(8, spares, None, LIVE), burst)[-1].time for spares in (2, 3)]
    assert healed == [1615, 1015]


def test_a_fault_during_a_repair_prolongs_it():
    assert simulate(Scenario(8, 0, None, LIVE), [SimulatedFault(0, 1), SimulatedFault(500, 2)])[
        -1
    ] == SizeChange(1115, 8)


def test_a_slot_stays_empty_for_as_long_as_the_trace_says():
    assert simulate(Scenario(8, 0, None, LIVE), [SimulatedFault(0, 1, away=9000)])[
        -1
    ] == SizeChange(9005, 8)


@pytest.mark.parametrize(
    ("timings", "loses_state", "redone"),
    [(LIVE, False, 0), (LIVE, True, 400), (RESTART, False, 400)],
)
def test_work_since_the_last_checkpoint_is_lost_unless_a_peer_has_it(timings, loses_state, redone):
    source = Scripted(SimulatedFault(2400, 0, loses_state=loses_state))
    found = result(source, Scenario(8, 1, None, timings), 10_000, every=990, save=10)
    assert found.redone * 10_000 == pytest.approx(redone)
    assert found.goodput + found.down + found.redone + found.saving == pytest.approx(1)


def test_an_outage_that_outlasts_a_short_job_counts_in_full():
    found = result(Scripted(SimulatedFault(99, 0)), Scenario(8, 0, None, LIVE), 100, every=60)
    assert found.goodput == pytest.approx(99 / (99 + 615))


def test_it_agrees_with_the_formula_when_faults_seldom_overlap():
    words = "--nodes 64 --failure-rate 0.05% --days 365 --downtime 40m"
    case = Scenario(64, 0, None, Timings(90, 960, None, 1350))
    found = result(PoissonFaults(0.0005, 0, seed=1), case, 365 * DAY, every=1, runs=40)
    assert found.days - 365 == pytest.approx(plan(words)["days_lost"], rel=0.04)


def test_a_short_job_is_no_safer_from_faults_during_a_repair_than_a_long_one():
    case = Scenario(1024, 0, None, Timings(600, 14400, None, 1800))
    found = result(PoissonFaults(0.0005, 0, seed=1), case, DAY / 4, every=1, runs=150)
    assert found.goodput == pytest.approx(math.exp(-1024 * 0.0005 * 280 / 60), abs=0.02)


def test_an_interval_needs_its_unit():
    assert "needs a unit" in regrow("plan", *SMALL.split(), "--checkpoint-every", 30, code=2)


def test_it_agrees_with_queueing_theory_when_they_often_do():
    """The job trains only if no fault has come within one downtime."""
    case = Scenario(256, 0, None, Timings(600, 14400, None, 1800))
    found = result(PoissonFaults(0.0005, 0, seed=1), case, 365 * DAY, every=1, runs=4)
    assert found.goodput == pytest.approx(math.exp(-256 * 0.0005 * 280 / 60), abs=0.02)


@pytest.mark.parametrize("timings", [LIVE, RESTART])
@pytest.mark.parametrize("least", [None, 1, 10])
@pytest.mark.parametrize("spares", [0, 2])
def test_the_shortcuts_change_nothing(spares, least, timings):
    rng, time, faults = Random(f"{spares} {least} {timings}"), 0.0, []
    for _ in range(150):
        time += rng.choice([0, 0, 20, 400, 3000, 20_000]) * rng.random()
        away, kills_node = rng.choice(
            [(0, True), (0, True), (0, False), (4000 * rng.random(), True)]
        )
        faults.append(
            SimulatedFault(time, rng.randrange(12 + spares), away, kills_node, rng.random() < 0.2)
        )
    case = Scenario(12, spares, least, timings)
    changes = simulate(case, faults)
    assert changes == simulate(case, faults, shortcuts=False)
    assert len(changes) > 100
    assert changes[-1].nodes == 12


def test_the_controllers_decisions_run_the_job(monkeypatch):
    decide, made = decisions.decide, Counter()

    def watched(state, spec, now):
        made[type(event := decide(state, spec, now)).__name__] += 1
        return event

    monkeypatch.setattr(decisions, "decide", watched)
    case, faults = Scenario(8, 0, 4, LIVE), [SimulatedFault(0, 0)]
    assert simulate(case, faults, shortcuts=False)[-1] == SizeChange(675, 8)
    assert (made["Diagnosed"], made["ResizePlanned"], made["GenerationStarted"]) == (1, 1, 2)
    monkeypatch.setattr(scaling, "cooldown_seconds", lambda policy, undone: 3000)
    assert 3045 < simulate(case, faults, shortcuts=False)[-1].time <= 3080


def test_it_is_seeded():
    first = plan(SMALL)
    assert first == plan(f"{SMALL} --seed 0")
    assert first["simulation"]["cases"] != plan(f"{SMALL} --seed 1")["simulation"]["cases"]


def test_it_recommends_the_cheapest_spares_and_the_best_interval():
    found = plan("--nodes 512 --failure-rate 0.05% --days 30 --simulate")["simulation"]
    best = found["recommended"]
    assert best["spares"] == min(found["by_spares"], key=lambda one: one["cost"])["spares"] > 0
    assert best["spares"] + 1 in [one["spares"] for one in found["by_spares"]]
    peak = max(found["by_interval"], key=lambda one: one["goodput"])
    assert best["checkpoint_seconds"] == peak["checkpoint_seconds"]
    young = math.sqrt(2 * 10 * 3600 / (512 * 0.0005 * 0.05))
    assert young / 2 < best["checkpoint_seconds"] < young * 2
    assert all(low < best[key] < high for key, (low, high) in found["range"].items())
    plain = [one for one in found["cases"] if not one["spares"] and not one["min_nodes"]]
    plain.sort(key=lambda one: one["goodput"])
    assert [one["way"] for one in plain] == ["by hand", "checkpoint restart", "Regrow"]


def test_what_is_stated_is_kept():
    found = plan(f"{SMALL} --spares 3 --checkpoint-every 7m --min-nodes 60 --save 2s")["simulation"]
    best = found["recommended"]
    assert (best["spares"], best["checkpoint_seconds"], best["min_nodes"]) == (3, 420, 60)
    assert found["assumptions"]["save"] == {"value": 2, "source": "stated"}
    assert found["assumptions"]["detect"]["source"].startswith("assumed")


def test_the_plot_shows_what_is_printed(tmp_path):
    import matplotlib as mpl

    with mpl.rc_context({"svg.fonttype": "none"}):
        said = regrow("plan", *SMALL.split(), "--spares", 2, "--plot", "plan.svg")
    texts = [text.strip() for text in ElementTree.parse(tmp_path / "plan.svg").getroot().itertext()]
    by_hand = next(line for line in said.splitlines() if line.startswith("by hand"))
    assert "Recommended: 2 spares" in said
    assert "Regrow, 2 spares, elastic" in texts
    assert next(word for word in by_hand.split() if word.endswith("%")) in texts
