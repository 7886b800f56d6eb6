"""Passes the steps of `run.steps` through the recorder of `regrow verify`."""

from collections.abc import Iterator

from regrow.training.api.loop import Loop
from regrow.training.api.step import Step
from regrow.training.api.verify_recorder import VerifyRecorder
from regrow.training.discovery import frames
from regrow.training.distributed.process_group import RankInfo
from regrow.training.reduction.exact import ExactReducer
from regrow.training.util import verify_run


def steps_of(loop: Loop, rank_info: RankInfo) -> Iterator[Step]:
    """Restore the loop and return its steps, which are recorded only under `regrow verify`."""
    resumed = loop.session.start is not None
    steps = loop.restore()
    if not (trial := verify_run.current()):
        return steps
    exact = isinstance(loop.reducer, ExactReducer)
    recorder = VerifyRecorder(
        trial, loop.session, loop.state, rank_info, resumed=resumed, exact=exact
    )
    return _recorded(steps, recorder, resumed=resumed)


def _recorded(steps: Iterator[Step], recorder: VerifyRecorder, *, resumed: bool) -> Iterator[Step]:
    """Yield the steps, and record each once the next is asked for, as only then is it over."""
    last: Step | None = None

    def record_last() -> None:
        if last:
            recorder.record(last.number, last.loss)
        elif not resumed:
            recorder.record(0, None)

    def end_at_a_break() -> None:
        if last and last._stage == "reduced":
            record_last()
        recorder.end()

    frames.before_code_after_the_loop(end_at_a_break)
    for step in steps:
        record_last()
        recorder.before_step(step.number)
        last = step
        yield step
        recorder.after_update(step.number)
    record_last()
    recorder.end()
