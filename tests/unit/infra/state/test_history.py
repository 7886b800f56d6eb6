import shutil

from harness import FIXTURES
from regrow.core.job import events as ev
from regrow.core.job.fold import fold
from regrow.infra.state import machine_history
from regrow.infra.state.home import home

STARTED = ev.JobStarted(
    name="first",
    run_id="",
    command=[],
    workdir="",
    checkpoints="",
    epoch=1,
    nodes=1,
    spares=0,
    reason="",
)
LAUNCHED = ev.NodeLaunched(node="node-9", machine="i-0a/../b")


def test_a_later_job_learns_what_a_machine_has_done_for_a_week():
    state = fold([STARTED, ev.NodeRequested(node="node-9", reason=""), LAUNCHED])
    machine_history.note(
        state, ev.NodeLost(node="node-9", how="silent", reason="went quiet", time=1)
    )
    assert machine_history.recall(LAUNCHED, 2) is None
    machine_history.note(state, ev.NodeRebooted(node="node-9", time=2))
    [file] = (home() / "machines").iterdir()
    file.write_text(file.read_text() + '{"format": 1, "ti')
    past = machine_history.recall(LAUNCHED, 3)
    assert (past.node, past.reboots, past.hangs) == ("node-9", 1, [])
    assert past.last.startswith("in the job first")
    assert "went quiet" in past.last
    assert machine_history.recall(LAUNCHED, 3 + machine_history.MEMORY_SECONDS) is None


def test_format_1_opens_and_a_pause_that_was_the_job_s_is_forgiven():
    (folder := home() / "machines").mkdir(parents=True)
    shutil.copy(FIXTURES / "machine-1.jsonl", folder / "i-1.jsonl")
    past = machine_history.recall(ev.NodeLaunched(node="node-1", machine="i-1"), 1_800_000_200)
    assert (past.reboots, past.hangs) == (1, ["train.py:40"])
