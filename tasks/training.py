"""The stages from one generation to the next."""

from typing import Any

from prefect.states import State

from regrow.core import diagnosis, fault_signs, recovery
from regrow.core.narrate import narrate, size_change
from regrow.core.state import JobState
from regrow.core.units import count
from regrow.infra import generations
from regrow.infra.controller import Controller
from regrow.tasks.reports import hold_reports
from regrow.tasks.stage import log, red, stage, title


@stage
def train(job: Controller) -> State[Any] | None:
    """Watch over one generation. It fails if a fault ends the generation."""
    generations.assign(job)
    generations.advance(job, until=lambda state: state.members or state.closing)
    number = job.state.generation.number + (not job.state.running)
    title(f"generation {number} on {count(len(job.state.members), 'node')}")
    generations.advance(job, until=lambda state: _is_cut_short(state) or state.pausing)
    return _fault(job)


@stage
def take_over(job: Controller) -> None:
    """Go on with the nodes of a controller that has died, and restart none of their workers."""
    generations.take_over(job)
    title(f"{count(len(job.state.having('joined', 'admitted')), 'node')} answered")


@stage
def resize(job: Controller) -> State[Any] | None:
    """Move the job to other nodes: by plan at the end of a step, or to those that a fault left."""
    before, planned = (
        job.state.elasticity.size or len(job.state.members),
        job.state.elasticity.resize,
    )
    if planned:
        title(planned.plan.reason)
        hold_reports(job)
    _leave_off_and_go_on(job)
    state = job.state
    if state.membership.placement and (
        not planned or state.membership.placement.time > planned.plan.time
    ):
        why = planned.plan.reason if planned else state.membership.placement.reason
        title(f"{size_change(before, len(state.members))}, {why}")
    return _fault(job)


@stage
def pause(job: Controller) -> State[Any] | None:
    """Save at the end of a step, and wait with the nodes until the run is resumed."""
    title(f"generation {job.state.generation.number}")
    _leave_off_and_go_on(job)
    return _fault(job)


def _leave_off_and_go_on(job: Controller) -> None:
    generations.assign(job)
    generations.pause(job)
    generations.advance(
        job,
        until=lambda state: (
            _is_cut_short(state)
            or state.pausing
            or not (state.elasticity.resize or state.phase == "ready")
        ),
    )


@stage
def detect_failure(job: Controller) -> None:
    """Settle who failed and why."""
    generations.advance(job, until=lambda state: state.phase != "detecting" or state.closing)
    if found := job.state.generation.diagnosis:
        title(found.reason)
        log(f"{found.reason}\n{found.evidence}".strip())


@stage
def replace_node(job: Controller) -> None:
    """Give each lost rank a healthy node: its own, a spare, or a new one that is waited for."""
    generations.clear_for_restart(job)
    generations.advance(job, until=lambda state: state.phase != "placing" or state.closing)
    placed = job.state.membership.placement
    title(placed.reason if placed and job.state.phase == "ready" else "stopped while waiting")


@stage
def resume(job: Controller) -> State[Any] | None:
    """Start the next generation, and wait for its first new step."""

    def is_over(state: JobState) -> bool:
        return (
            state.incidents.current is None
            or state.pausing
            or state.phase in ("detecting", "placing")
        )

    generations.assign(job)
    generations.advance(job, until=lambda state: is_over(state) or state.closing)
    state = job.state
    if state.incidents.current is None and state.incidents.last_recovered:
        title(f"generation {state.generation.number}, {state.incidents.last_recovered.reason}")
        log(narrate(state.incidents.last_recovered))
    return _fault(job)


@stage
def stop(job: Controller) -> None:
    """Save at a step that all ranks agree on, and end the workers."""
    generations.save_and_halt(job)
    job.decide(lambda state: None if state.ended else recovery.ending(state))
    assert job.state.ended
    title(job.state.ended.reason)


def _is_cut_short(state: JobState) -> bool:
    return state.phase == "detecting" or state.closing


def _fault(job: Controller) -> State[Any] | None:
    if job.state.phase != "detecting":
        return None
    hold_reports(job)
    # A victim often reports first, and the name should be the culprit's.
    job.wait_for(
        lambda state: not all(map(fault_signs.is_victim, state.generation.signs)),
        diagnosis.SETTLE_SECONDS,
    )
    generation = job.state.generation
    reason = fault_signs.describe(diagnosis.likeliest(generation.signs))
    title(f"generation {generation.number}, {reason}")
    return red(reason)
