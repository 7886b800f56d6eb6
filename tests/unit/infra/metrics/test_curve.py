import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness import FIXTURES
from regrow.core.job.fold import fold
from regrow.core.protocol.messages import StepProgress
from regrow.infra.state import curve, journal

PATH = Path("curve.jsonl")
STATE = fold(journal.JournalReader(FIXTURES / "journal-2.jsonl").read())


def note(writer, steps, name="loss", value=1.0, age=0, total=None):
    for step in steps:
        progress = StepProgress(generation=1, step=step, total=total, logged={name: value})
        writer.note(progress, STATE.started.time + age + step, None)


def write(steps, state=STATE, **more):
    note(writer := curve.CurveWriter(PATH, state, whole=True), steps, **more)
    writer.flush()


def written(*fields):
    return [tuple(getattr(one, field) for field in fields) for one in curve.sample(PATH, 10**6)]


def test_format_1_opens_and_is_carried_on():
    shutil.copy(FIXTURES / "curve-1.jsonl", PATH)
    assert math.isnan(curve.sample(PATH, 100)[3].logged["loss"])
    write([2, 3])
    assert written("step", "history")[-4:] == [(3, 0), (1, 2), (2, 2), (3, 2)]


def test_a_later_format_is_left_as_it_is():
    PATH.write_text('{"format":2}\n')
    note(writer := curve.CurveWriter(PATH, STATE, whole=True), [1])
    writer.flush()
    assert "curve format 2, and this release reads up to 1. Upgrade" in writer.refusal
    assert PATH.read_text() == '{"format":2}\n'


def test_a_redone_step_comes_once_within_a_run_and_across_runs():
    write([1, 2, 3, 2, 3, 4])
    write([3, 4], name="val")
    write([3, 4, 5], value=2.0)
    first = [(step, {"loss": 1}) for step in (1, 2, 3, 4)]
    assert written("step", "logged") == [*first, (4, {"val": 1}), (5, {"loss": 2})]


def test_a_rollback_begins_a_history_that_a_resume_keeps():
    write([1, 2, 3])
    second, third = (STATE.started.model_copy(update={"epoch": epoch}) for epoch in (2, 3))
    write(
        [2],
        replace(
            STATE, started=second, progress=replace(STATE.progress, start_from="step-00000001")
        ),
    )
    write([2, 3], replace(STATE, started=third))
    assert written("step", "history") == [(1, 0), (2, 0), (3, 0), (2, 2), (3, 2)]


def test_with_no_tracker_an_old_run_is_thinned_but_keeps_rare_names_and_its_last_step():
    writer, month = curve.CurveWriter(PATH, STATE, whole=False), 30 * 86400
    note(writer, range(1, 100), age=month)
    note(writer, [99], name="val", age=month)
    note(writer, range(100, 151), age=month, total=150)
    writer.flush()
    assert written("step") == [(1,), (61,), (99,), (121,), (150,)]


def test_a_line_that_a_crash_cut_short_costs_only_itself():
    write([1, 2])
    PATH.write_bytes(PATH.read_bytes()[:-9])
    points, offset = curve.read(PATH, 0, 10)
    write([3])
    assert [one.step for one in points + curve.read(PATH, offset, 10)[0]] == [1, 3]


def test_a_full_disk_loses_and_repeats_no_point(files_limited_to):
    note(writer := curve.CurveWriter(PATH, STATE, whole=True), range(1, 6))
    with files_limited_to(150), pytest.raises(OSError, match="too large"):
        writer.flush()
    note(writer, [6])
    writer.flush()
    assert written("step") == [(step,) for step in range(1, 7)]


def test_a_sample_of_a_long_curve_is_small_and_spans_it():
    write(range(1, 5001))
    steps = [one.step for one in curve.sample(PATH, 100)]
    assert 80 < len(steps) < 120
    assert (steps[0], steps[-1] // 100) in [(1, 49), (1, 50)]
