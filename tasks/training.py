"""The tasks that take a job from one generation of workers to the next.

A task that is given the result of the one before it uses that as its name until it has a result of
its own. There is no such result after a takeover.
"""

import time

from regrow.core.common.units import count
from regrow.core.job import events as ev
from regrow.core.job import fault_signs
from regrow.core.job.narrate import narrate, size_change
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import decisions, diagnosis
from regrow.infra.controller import generations
from regrow.infra.controller.controller import Controller
from regrow.infra.prefect import compat
from regrow.tasks.stage import Fault, log, stage, title

# A long wait, such as for a new node, should show in Prefect's UI while it lasts.
_LONGEST_HOLD_SECONDS = 1.5
# Rank 0 reports the new step while the other ranks are still finishing it.
_AFTER_STEP_SECONDS = 0.1


@stage
def train(job: Controller) -> Fault | None:
    """Run one generation of workers, and return the fault that ends it, if one does.

    The controller's `MessageHandler` records a lost node or a failed worker. `advance` then ends
    the generation, and interrupts the surviving workers.
    """
    generations.assign(job)
    generations.advance(job, until=lambda state: state.members or state.closing)
    number = job.state.generation.number + (not job.state.running)
    title(f"generation {number} on {count(len(job.state.members), 'node')}")
    generations.advance(job, until=lambda state: _is_cut_short(state) or state.pausing)
    return _fault(job)


@stage
def detect_failure(job: Controller, fault: Fault | None) -> ev.Diagnosed | None:
    """Find out which node or worker caused the fault, and choose what to do about it."""
    if fault:
        title(fault.reason)
    generations.advance(
        job, diagnosis.diagnose, until=lambda state: state.phase != "detecting" or state.closing
    )
    if found := job.state.generation.diagnosis:
        title(found.reason)
        log(f"{found.reason}\n{found.evidence}".strip())
    return found


@stage
def replace_node(job: Controller, cause: ev.Diagnosed | None) -> ev.NodesPlaced | None:
    """Give each lost rank a healthy node: its own, a spare, or a new one that is waited for."""
    if cause:
        title(cause.reason)
    if not job.state.adapter.reentrant:
        # The script will start again, and no old worker may write beside the new ones.
        may_save = not job.state.adapter.keeps_state
        halt = msg.Halt(grace_seconds=generations.RESTART_GRACE_SECONDS * may_save)
        generations.collect(job, generations.call_members(job, halt))
    generations.advance(
        job, decisions.while_placing, until=lambda state: state.phase != "placing" or state.closing
    )
    placed = job.state.membership.placement if job.state.phase == "ready" else None
    title(placed.reason if placed else "stopped while waiting")
    return placed


@stage
def resume(job: Controller, placement: ev.NodesPlaced | None) -> Fault | None:
    """Start the next generation, and wait for its first new step or for a second fault.

    The workers restore their own state, with `regrow.training.checkpoint.restorer`.
    """

    def is_over(state: JobState) -> bool:
        return (
            state.incidents.current is None
            or state.pausing
            or state.phase in ("detecting", "placing")
        )

    if placement:
        title(placement.reason)
    generations.assign(job)
    generations.advance(job, until=lambda state: is_over(state) or state.closing)
    state = job.state
    if state.incidents.current is None and state.incidents.last_recovered:
        title(f"generation {state.generation.number}, {state.incidents.last_recovered.reason}")
        log(narrate(state.incidents.last_recovered))
    return _fault(job)


@stage
def resize(job: Controller) -> Fault | None:
    """Move the job to other nodes: by plan at the end of a step, or to those left by a fault."""
    before, planned = (
        job.state.elasticity.size or len(job.state.members),
        job.state.elasticity.resize,
    )
    if planned:
        title(planned.plan.reason)
        _hold_reports(job)
    _pause_and_restart(job)
    state = job.state
    if state.membership.placement and (
        not planned or state.membership.placement.time > planned.plan.time
    ):
        why = planned.plan.reason if planned else state.membership.placement.reason
        title(f"{size_change(before, len(state.members))}, {why}")
    return _fault(job)


@stage
def pause(job: Controller) -> Fault | None:
    """Save at the end of a step, and keep the nodes idle until the flow run is resumed."""
    title(f"generation {job.state.generation.number}")
    _pause_and_restart(job)
    return _fault(job)


@stage
def take_over(job: Controller) -> None:
    """Continue with the nodes of a controller that has died, without restarting their workers."""
    generations.take_over(job)
    title(f"{count(len(job.state.nodes_with('joined', 'admitted')), 'node')} answered")


@stage
def stop(job: Controller) -> None:
    """Save at a step that all ranks agree on, end the workers and record how the job has ended."""
    generations.save_and_halt(job)
    job.decide(lambda state: None if state.ended else decisions.final_event(state))
    assert job.state.ended
    title(job.state.ended.reason)


def _pause_and_restart(job: Controller) -> None:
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


def _is_cut_short(state: JobState) -> bool:
    return state.phase == "detecting" or state.closing


def _fault(job: Controller) -> Fault | None:
    """Return the fault that has just ended the generation, and name the running task after it."""
    if job.state.phase != "detecting":
        return None
    _hold_reports(job)
    # A worker that has merely lost its peer often reports first. The name should give the cause.
    job.wait_for(
        lambda state: not all(map(fault_signs.is_victim, state.generation.signs)),
        diagnosis.SETTLE_SECONDS,
    )
    generation = job.state.generation
    reason = fault_signs.describe(diagnosis.likeliest(generation.signs))
    title(f"generation {generation.number}, {reason}")
    return Fault(reason)


def _hold_reports(job: Controller) -> None:
    """Delay Prefect's reporting until the recovery or resize is over, without blocking the task.

    Sending task states, and a local server's work on them, take a fifth of a recovery's time on a
    small machine. Each state carries its own time, so the timeline stays true.
    """
    deadline = time.monotonic() + _LONGEST_HOLD_SECONDS

    def hold() -> None:
        job.wait_for(
            lambda state: not (state.incidents.current or state.elasticity.resize) or state.closing,
            deadline - time.monotonic(),
        )
        time.sleep(_AFTER_STEP_SECONDS)

    compat.run_in_reporting_thread(hold)
