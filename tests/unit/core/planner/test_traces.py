"""Histories of faults: both public formats, a journal, and a job's own times."""

import json
from pathlib import Path

import pytest

from harness import FIXTURES, ROOT
from in_process_cli import regrow
from regrow.core.job import events as ev
from regrow.core.planner import study
from regrow.core.planner.formula import DAY
from regrow.core.planner.simulation import SimulatedFault
from regrow.infra.analysis import traces
from regrow.infra.analysis.fault_sources import ReplayedFaults
from scripted_journals import ScriptedJob

JOURNAL = FIXTURES / "journal-2-simulated.jsonl"
DATA = ROOT.parent / "shared/data"
CAPACITY = """\
0,add,a
0,add,b
60000,add,c
3600000,remove,a
3600000,remove,b
5400000,add,d
7200000,add,e
"""
REPAIRS = [
    ("a", 1, "start"),
    ("b", 1, "start"),
    ("a", 1.5, "start"),  # on a server that is already down
    ("a", 2, "end"),
    ("b", 1, "end"),  # of no length
    ("a", 3, "end"),
    ("c", 9, "start"),  # never ends
    ("b", 10, "start"),
]


@pytest.fixture(autouse=True)
def _few_runs(monkeypatch):
    """These traces are so short that each row would get 200."""
    monkeypatch.setattr(study, "_MAX_RUNS", 10)


def repairs():
    rows = [(node, day, f"fault_{kind}") for node, day, kind in REPAIRS]
    keys = ("node_id", "event_time", "event_type")
    return json.dumps([dict(zip(keys, row, strict=True)) for row in rows])


def written(text, encoding="utf-8"):
    (path := Path("trace")).write_bytes(text.encode(encoding))
    return path


def plan(*words):
    return json.loads(regrow("plan", *words, "--spares", 1, "--json"))


def test_a_trace_of_repairs():
    trace = traces.read(written(repairs()))
    assert (trace.servers, trace.seconds) == (3, 10 * DAY)
    days = [(one.time / DAY, one.slot, one.away / DAY) for one in trace.faults]
    assert days == [(1, 0, 2), (1, 1, 0), (9, 2, 1), (10, 1, 0)]


def test_servers_that_never_failed_lower_the_rate():
    words = ("--trace", written(repairs()), "--days", 1)
    assert "--trace-nodes" in " ".join(plan(*words)["notes"])
    found = plan(*words, "--trace-nodes", 10)
    assert (found["nodes"], found["failure_rate"]) == (10, pytest.approx(4 / (10 * 240)))
    assert "below the trace's own 3" in regrow("plan", *words, "--trace-nodes", 2, code=2)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CAPACITY, "utf-8"),
        (CAPACITY.replace("3600000", "3.6E+06"), "utf-8"),
        (CAPACITY.replace("\n", "\r\n"), "utf-8-sig"),
        (CAPACITY.replace(",", "\t"), "utf-8"),
        (f"time;event;node\n{CAPACITY.replace(',', ';').upper()};;\n", "utf-8"),
        (f"\nSpot capacity\n\ntime,event,node\n{CAPACITY}", "utf-8"),
    ],
)
def test_a_trace_of_capacity(text, encoding):
    trace = traces.read(written(text, encoding))
    assert (trace.servers, trace.seconds, trace.failures) == (3, 7200, 2)
    assert trace.faults == [
        SimulatedFault(0, 2, 60),
        SimulatedFault(3600, 0, 1800),
        SimulatedFault(3600, 1, 3600),
    ]


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("", "no fault to learn from"),
        ("[]", "no fault to learn from"),
        ("0,add,a\n5,remove,b\n", "line 2: 'b' is not there"),
        ("0,add,a\n5,add,a\n", "line 2: 'a' is already there"),
        ("0,add,a\n1.5,remove,a\n", "line 2: '1.5' must be a whole number"),
        ("0,add,a\n60.000,remove,a\n", "line 2: '60.000' must be a whole number"),
        ("0,add,a\n5,drop,a\n", "line 2: '5,drop,a'"),
        ('[{"node_id": 1, "event_time": -1}]', "event 1: event_time"),
        ('[{"node_id": 1', "is not JSON"),
        ('[{"node_id": 1, "event_time": 1.7e9, "event_type": "fault_start"}]', "in days in JSON"),
        ('[{"node_id": 1, "event_time": 1e308, "event_type": "fault_start"}]', "in days in JSON"),
    ],
)
def test_a_bad_trace_is_explained(text, part):
    assert part in regrow("plan", "--trace", written(text), code=2)


@pytest.mark.parametrize(
    ("name", "failures", "servers", "hours"),
    [("infinitehbd/fault_trace.json", 582, 231, 8375.5), ("bamboo/p3-trace.csv", 167, 32, 11.4)],
)
def test_the_public_traces(name, failures, servers, hours):
    if not (DATA / name).exists():
        pytest.skip(f"{DATA / name} is not part of the repository")
    trace = traces.read(DATA / name)
    assert (trace.failures, trace.servers) == (failures, servers)
    assert trace.seconds / 3600 == pytest.approx(hours, rel=0.005)


def test_a_longer_and_larger_job_gets_the_traces_bursts_again():
    source = ReplayedFaults(traces.read(written(CAPACITY)), 0.0, seed=0)
    faults = source.faults(6, 0, 10 * 7200, run=0)
    times = [one.time for one in faults if one.time]
    assert {one.slot for one in faults} == set(range(6))
    assert len({time for time in times if times.count(time) == 2}) == 20


@pytest.mark.parametrize("run", [0, 1])
def test_spares_beyond_the_traces_size_are_hit_by_the_same_bursts(run):
    faults = ReplayedFaults(traces.read(written(CAPACITY)), 0.0, seed=0).faults(3, 3, 7200, run)
    job, spares = ([one.time for one in faults if (one.slot < 3) == own] for own in (True, False))
    assert job == spares != []


def test_with_refill_a_lost_server_is_replaced_and_not_awaited():
    assert traces.read(written(CAPACITY)).refilled().faults == [
        SimulatedFault(3600, 0),
        SimulatedFault(3600, 1),
    ]
    words = ("--trace", written(repairs()), "--days", 500)
    awaited, refilled = (plan(*words, *more)["simulation"] for more in ([], ["--refill"]))
    assert awaited["recommended"]["goodput"] < 0.95 < refilled["recommended"]["goodput"]


def test_the_time_of_a_save_is_its_stall_and_not_its_upload():
    job = ScriptedJob(1).boot(1).restore(1, "new").train(9)
    job.record(ev.CheckpointSaved(step=9, path="", seconds=300, stall_seconds=2)).end().write()
    found = plan("--job", "job", "--failure-rate", "0.05%")
    assert found["simulation"]["assumptions"]["save"]["value"] == 2
    assert "never restarted from a checkpoint" in found["notes"][-1]


def test_a_journal_is_a_trace():
    found = plan("--trace", JOURNAL)
    assert found["notes"][0].startswith("3 faults on 2 nodes")
    assumed = found["simulation"]["assumptions"]
    assert assumed["from_storage"] == {"value": 1 / 3, "source": "as in the journal"}
    assert assumed["detect"]["source"].startswith("assumed")


def sources(tmp_path, gpus, *words):
    events = [json.loads(line) for line in JOURNAL.read_text().splitlines()]
    events = [one | {"gpus": gpus} if one["kind"] == "node_checked" else one for one in events]
    (folder := tmp_path / "home/jobs/old").mkdir(parents=True)
    (folder / "journal.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in events))
    found = plan("--job", "old", "--failure-rate", "0.05%", "--nodes", 16, *words)
    assumed = found["simulation"]["assumptions"]
    return [one["source"] for one in assumed.values() if "measured" in one["source"]], found[
        "notes"
    ]


@pytest.mark.parametrize("words", ["--gpu-hours 5k", "--gpus-per-node 4", "--gpu-hour-price 3"])
def test_the_times_of_a_cpu_job_are_not_used_for_gpus(tmp_path, words):
    measured, notes = sources(tmp_path, 0, *words.split())
    assert measured == []
    assert "ran on CPUs" in notes[0]


def test_they_are_used_for_cpus_and_say_so(tmp_path):
    measured, notes = sources(tmp_path, 0)
    assert measured[0].endswith("on 2 nodes with no GPU")
    assert "for nodes with no GPU" in notes[0]


def test_the_times_of_a_gpu_job_are_used(tmp_path):
    measured, _ = sources(tmp_path, 8, "--gpu-hours", "5k")
    assert measured[0].endswith("on 2 nodes with 8 GPUs")
