"""The ledger against journals whose true split is known."""

import pytest

from harness import FIXTURES
from regrow.core.goodput import summary
from regrow.core.goodput.ledger import LedgerBuilder
from regrow.core.job import events as ev
from regrow.infra.state import journal
from scripted_journals import ScriptedJob
from simulation.defects import SilentFaultWorld
from simulation.scenario import Scenario
from simulation.stand_ins import simulated
from simulation.world import NODE_FAULTS


def training(nodes=2, spares=0, **options):
    """15 s of start-up, and 100 steps of a second each."""
    return ScriptedJob(nodes, spares, **options).boot(10).restore(5, "new").train(100)


def seconds(ledger):
    return {part: round(value, 3) for part, value in ledger.seconds.items() if value > 1e-4}


def node_seconds(ledger):
    return {part: round(x * 3600, 3) for part, x in ledger.node_hours.items() if x > 1e-7}


def test_an_undisturbed_job_with_a_spare():
    ledger = training(2, 1, price=36).wait(2).end().ledger()
    assert seconds(ledger) == {"start_up": 17, "kept": 100}
    assert node_seconds(ledger) == {"start_up": 44, "kept": 200, "idle_spares": 107}
    assert (ledger.goodput, ledger.mtbf_seconds) == (pytest.approx(100 / 117), None)
    assert (ledger.cost["kept"], sum(ledger.cost.values())) == pytest.approx((2, 3.51))


def test_a_fault_that_a_spare_heals():
    job = training(2, 1).wait(0.5).lose("node-2", silent=3).restore(4).train(50)
    ledger = job.end().ledger()
    assert seconds(ledger) == {"start_up": 15, "kept": 150, "redone": 0.5, "detect": 3, "resume": 4}
    [incident] = ledger.incidents
    assert (incident.cause, incident.action, incident.culprits) == (
        "node_silent",
        "replace",
        ["node-2"],
    )
    assert (incident.rung, incident.steps_redone, incident.outcome) == ("in-process", 1, "healed")
    assert incident.phases == pytest.approx({"detect": 3, "replace": 0, "resume": 5})
    assert (ledger.down_seconds, ledger.mtbf_seconds) == pytest.approx((8, 172.5))


def test_with_no_spare_the_survivor_waits_while_the_new_node_starts():
    ledger = training().lose("node-2").boot(60).restore(4).train(10).end().ledger()
    assert seconds(ledger) == {"start_up": 15, "kept": 110, "waiting": 60, "resume": 4}
    assert node_seconds(ledger) == {"start_up": 90, "kept": 220, "waiting": 60, "resume": 8}
    assert "Add `spares: 1`" in summary.advice(ledger, spares=0)[0]


def test_steps_since_a_checkpoint_are_redone_work():
    job = training(2, 1).lose("node-1").restore(8, "storage", step=60).train(70)
    ledger = job.end().ledger()
    assert seconds(ledger) == {"start_up": 15, "kept": 130, "resume": 8, "redone": 40}
    assert "Shorten `checkpoints.every`" in summary.advice(ledger, spares=1)[0]


def test_a_step_that_a_survivor_had_finished_is_kept():
    job = training(2, 1).wait(1).lose("node-1").restore(2, step=101).train(9)
    assert seconds(job.end().ledger()) == {"start_up": 15, "kept": 110, "resume": 2}


def test_stalls_and_the_last_checkpoint_are_checkpoint_time():
    job = ScriptedJob(1).boot(10).restore(5, "new").train(100, stall=0.25).wait(7)
    job.record(ev.CheckpointSaved(step=100, path="", seconds=6))
    assert seconds(job.end().ledger()) == {"start_up": 16, "kept": 100, "checkpoint": 31}


def test_compiling_in_the_first_step_is_start_up():
    job = ScriptedJob(1).boot(10).restore(5, "new").train(1, 41).train(99)
    assert seconds(job.end().ledger()) == {"start_up": 55, "kept": 100}


def test_a_resize():
    job = training(2, elastic={"min_nodes": 1})
    job.record(ev.ScaleRequested(nodes=1, reason="")).decide().train(1)
    job.record(ev.RanksPaused(generation=1, step=101)).decide().restore(3).train(10, 2)
    ledger = job.end().ledger()
    assert seconds(ledger) == {"start_up": 15, "kept": 121, "resize": 3}
    assert (ledger.resizes, ledger.incidents) == (1, [])
    assert node_seconds(ledger)["kept"] == 2 * 101 + 20


@pytest.mark.parametrize(
    ("outcome", "down", "left_out"), [("stopped", 0, 500), ("failed", 500, 0), (None, 500, 0)]
)
def test_between_runs_a_job_is_down_unless_it_was_stopped(outcome, down, left_out):
    job = training(1).record(ev.CheckpointSaved(step=100, path="", seconds=0))
    if outcome:
        job.end(outcome)
    ledger = job.wait(500).start().boot(10).restore(5, "storage").train(20).end().ledger()
    assert seconds(ledger) == {"start_up": 30, "kept": 120, **({"waiting": down} if down else {})}
    assert (ledger.stopped_seconds, ledger.unattended_seconds) == (left_out, down)
    assert ("Nothing broke." in summary.summary(ledger)) == (outcome == "stopped")
    assert node_seconds(ledger) == {"start_up": 30, "kept": 120}


def test_a_night_without_a_controller_is_no_reason_for_spares_and_no_time_between_faults():
    job = training(2, 1).lose("node-1").restore(30).train(100).boot(0)
    ledger = job.wait(9000).start().boot(10).restore(5, "storage").train(20).end().ledger()
    assert not any("spares" in line for line in summary.advice(ledger, spares=1))
    assert "stood for 2.5 h" in summary.advice(ledger, spares=1)[0]
    assert ledger.mtbf_seconds == pytest.approx(280)


def test_steps_beyond_the_last_checkpoint_of_a_failed_job_are_not_kept():
    job = training(1).record(ev.CheckpointSaved(step=100, path="", seconds=0)).train(40)
    assert seconds(job.end("failed").ledger()) == {"start_up": 15, "kept": 100, "redone": 40}
    job.start().boot(10).restore(5, "storage", step=100).train(50)
    assert seconds(job.end().ledger()) == {"start_up": 30, "kept": 150, "redone": 40}


def test_after_a_rollback_only_the_steps_that_the_job_has_are_kept():
    job = training(2, 1).lose("node-1").restore(8, "storage", step=10).train(5)
    ledger = job.ledger(now=job.now + 0.5, sample=job.sample)
    assert seconds(ledger) == {"start_up": 15, "kept": 15, "resume": 8, "redone": 90.5}
    assert ledger.step == 15
    assert seconds(job.end().ledger())["kept"] == 15


def test_a_job_that_makes_no_step_gains_no_goodput():
    job = training()
    ledger = job.ledger(now=job.now + 600, sample=job.sample)
    assert seconds(ledger) == {"start_up": 15, "kept": 100, "waiting": 600}
    assert "No step has ended for 10 min." in summary.summary(ledger)
    assert summary.advice(ledger, spares=0) == []


def test_a_running_job_is_counted_up_to_now():
    job = training(2, 1)
    ledger = job.ledger(now=job.now + 0.5, sample=job.sample)
    assert (ledger.state, ledger.step, ledger.wall_seconds) == (
        "training",
        100,
        pytest.approx(115.5),
    )
    ledger = job.lose("node-1").ledger(now=job.now + 2, sample=job.sample)
    assert (ledger.incidents[0].outcome, ledger.down_seconds) == ("open", pytest.approx(2))
    assert "has so far taken 2.0 s" in " ".join(summary.summary(ledger))


def test_a_script_that_reports_no_steps_gets_an_upper_bound():
    job = ScriptedJob(1).boot(10).record(ev.StepsFlowing(generation=1, step=None)).wait(90)
    assert "Goodput is at most 90.0%" in " ".join(summary.summary(job.end().ledger()))


def test_failures_by_cause_and_node_and_the_percentiles_of_each_phase():
    job = training(3, 1)
    for number in range(1, 11):
        job.lose(job.state.members[0], silent=number).restore(2).train(5).boot(0)
    ledger = job.crash("node-2", "KeyError: 7").restore(2).train(5).end().ledger()
    assert ledger.failures_by_cause == {"node_silent": 10, "script_error": 1}
    assert ledger.failures_by_node == {f"node-{n}": 1 for n in (1, *range(4, 13))}
    assert ledger.phase_seconds["detect"] == pytest.approx({"p50": 5, "p90": 9})
    assert ledger.phase_seconds["total"] == pytest.approx({"p50": 8, "p90": 12})
    assert summary.culprit_of(ledger.incidents[-1]) == "the job itself"
    assert "evidence of number 11" in summary.advice(ledger, spares=1)[0]


def node_time_in(events):
    """From asking for each node, or from its launch if that was delayed, to giving it back."""
    total, since = 0.0, {}
    for event in events:
        if event.kind == "node_requested":
            since[event.node] = event.time
        elif event.kind == "node_delayed":
            since.pop(event.node, None)
        elif event.kind in ("node_launched", "node_joined"):
            since.setdefault(event.node, event.time)
        elif event.kind == "node_released" and event.node in since:
            total += event.time - since.pop(event.node)
        elif event.kind == "job_ended":
            total, since = total + sum(event.time - time for time in since.values()), {}
    return total


def assert_adds_up(events):
    ledger = LedgerBuilder(events).build().ledger
    whole = [event for event in events if event.kind == "job_ended"][-1].time - events[0].time
    assert sum(ledger.seconds.values()) + ledger.stopped_seconds == pytest.approx(whole, abs=0.01)
    assert sum(ledger.node_hours.values()) * 3600 == pytest.approx(node_time_in(events), abs=0.01)
    assert min(*ledger.seconds.values(), *ledger.node_hours.values()) >= -1e-9
    assert len(ledger.incidents) >= sum(event.kind == "recovered" for event in events)
    return ledger


@pytest.mark.parametrize("version", [1, 2, "2-simulated"])
def test_the_parts_of_each_stored_journal_add_up(version):
    events = list(journal.JournalReader(FIXTURES / f"journal-{version}.jsonl").read())
    assert 0 < assert_adds_up(events).goodput < 1


@pytest.mark.parametrize("seed", range(12))
def test_the_parts_add_up_after_any_faults_and_at_any_time_during_them(seed):
    if seed % 3 == 2:
        with simulated():
            world = SilentFaultWorld(
                seed,
                ("hang", "partition", "nonfinite", "corruption")[seed // 3],
                3,
                1,
                other_faults=False,
            ).run()
    else:
        elastic = {"min_nodes": 2, "max_nodes": 5, "scale_up_after": 1} if seed % 3 else None
        world = Scenario(3, seed % 2, seed, elastic=elastic)
        world.run_with_faults((*NODE_FAULTS, "capacity", "scale"), 12)
    events = world.events
    ledger = assert_adds_up(events)
    assert len(ledger.incidents) == world.state.incidents.count > 0
    builder = LedgerBuilder()
    for at, event in enumerate(events):
        builder.add([event])
        if at % 10 == 0 and not builder.state.ended:
            assert builder.build(event.time).ledger.wall_seconds == pytest.approx(
                event.time - events[0].time
            )
    assert builder.build().ledger == ledger
