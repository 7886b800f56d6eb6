"""The job's next move. `decide` is the one function that says what follows what."""

from collections.abc import Mapping

from regrow.core.common.units import count
from regrow.core.config.spec import JobSpec
from regrow.core.health import numerics
from regrow.core.job import events as ev
from regrow.core.job import fault_signs, grace_periods
from regrow.core.job.state import Incident, JobState
from regrow.core.recovery import diagnosis, node_pool, pausing, placement, scaling

_OUTCOMES: Mapping[ev.Cause, ev.Outcome] = {"bad_input": "refused"}
_OWN_LOOP_SAVE_SECONDS = 600.0


def decide(state: JobState, spec: JobSpec, now: float) -> ev.Event | None:
    """Return the next event to record and act on, or None to wait."""
    if state.ended:
        return None
    if state.running:
        return (
            _while_running(state)
            or _settle_dispute(state, now)
            or pausing.plan(state)
            or scaling.next_change(state, spec, now)
            or node_pool.to_retire(state, spec)
        )
    if state.closing:
        return None
    if state.phase == "detecting":
        return diagnosis.diagnose(state, spec, now)
    if state.phase == "placing":
        return while_placing(state, spec, now)
    return node_pool.to_retire(state, spec) or ev.GenerationStarted(
        generation=state.generation.number + 1,
        procs_per_node=procs_per_node(state, spec),
        reason=f"on {count(len(state.members), 'node')}",
    )


def while_placing(state: JobState, spec: JobSpec, now: float) -> ev.Event | None:
    """Return the next decision for a job that must choose the nodes of its next generation."""
    return placement.place(state, spec, now) or node_pool.to_retire(state, spec)


def procs_per_node(state: JobState, spec: JobSpec) -> int:
    """The number of workers on each node. With `auto`, that is one for each GPU."""
    return (
        max(state.membership.gpus_per_node, 1)
        if spec.procs_per_node == "auto"
        else spec.procs_per_node
    )


def _while_running(state: JobState) -> ev.Event | None:
    generation = state.generation
    if state.phase == "training" and state.is_resizing and not state.pausing:
        return _resized(state)
    if state.phase == "training" and state.incidents.current:
        return _recovered(state, state.incidents.current)
    if generation.signs:
        reason = fault_signs.describe(diagnosis.likeliest(generation.signs))
        return ev.GenerationEnded(generation=generation.number, reason=reason)
    if state.pausing and state.is_finishing:
        return ev.ResizeCancelled(reason="the resize is cancelled, as the script is ending")
    done = len(generation.returned | generation.finished) == state.world_size
    if state.phase == "resuming":
        has_no_steps = not (
            state.adapter.reports_steps or generation.reports_steps or state.progress.sees_steps
        )
        if done or (has_no_steps and len(generation.started_nodes) == len(state.members)):
            return ev.StepsFlowing(generation=generation.number, step=None)
    elif len(generation.finished) == state.world_size:
        return _when_finished(state)
    elif done and not generation.dismissed:
        return ev.WorkersDismissed(reason="the function has returned on every rank")
    return None


def _when_finished(state: JobState) -> ev.Event:
    """End the job. It succeeds only if its result is stored."""
    if not (lost := state.progress.unsaved):
        return ev.JobEnded(outcome="succeeded", reason="every worker finished")
    if not (state.adapter.reentrant or state.generation.saved or state.closing or lost.stage):
        return ev.SaveRequested(reason=f"the script has ended, and step {lost.step} is in memory")
    return ev.JobEnded(outcome="failed", reason=f"every worker finished, but {explain_loss(state)}")


def final_save_seconds(state: JobState, spec: JobSpec) -> float:
    """For how long a final save is retried. An unprotected script has ended by then."""
    return spec.recovery.stop_timeout or max(
        grace_periods.stop_seconds(state, spec), _OWN_LOOP_SAVE_SECONDS
    )


def explain_loss(state: JobState) -> str:
    """Tell the user what a failed final save has lost, and how to go on."""
    lost = state.progress.unsaved
    assert lost
    failed = f"step {lost.step} could not be saved ({lost.error.rstrip('.')})"
    if lost.kept_in:
        return (
            f"{failed}. It is in {lost.kept_in} instead. Repair the store, and run the job again "
            "with --from that folder"
        )
    if not (newest := state.progress.checkpoint):
        return f"{failed}. It is lost, and there is no checkpoint"
    return (
        f"{failed}. It is lost, and the newest checkpoint is of step {newest.step}. "
        "Repair the store, and run the job again to go on from there"
    )


def _settle_dispute(state: JobState, now: float) -> ev.Event | None:
    """Settle a dispute about wrong numbers, once its step has been run again."""
    if not state.health.dispute or state.phase != "training" or state.closing:
        return None
    if state.health.dispute.suspects and state.is_finishing and state.quarantined is None:
        return None  # the suspect may hold a rank, whose last work must not be cut short
    return numerics.conclude(state, state.health.dispute, now)


def _resized(state: JobState) -> ev.Resized:
    assert state.progress.training_since is not None
    resize, restored = state.elasticity.resize, state.generation.restored
    event = ev.Resized(
        before=state.elasticity.size,
        nodes=len(state.members),
        step=restored.step if restored else None,
        reason="a fault left too few nodes",
    )
    if not (resize and resize.paused):
        asked = event.nodes == state.elasticity.requested_size
        meant = asked or event.nodes > event.before
        reason = "a fault came as the size was changing" if meant else event.reason
        return event.model_copy(update={"asked": asked, "reason": reason})
    paused = resize.paused.step
    redone = None if paused is None or not restored else max(paused - restored.step, 0)
    if seen := state.generation.steps_began:
        redone = max(seen.reached - seen.step, 0)
    # An unprotected script stands still from the moment that it is told to save.
    began = resize.plan.time if paused is None else resize.paused.time
    reason = resize.plan.reason + (", and the state was lost on the way" if redone else "")
    figures = {"seconds": state.progress.training_since - began, "steps_redone": redone}
    return event.model_copy(update={"asked": resize.plan.asked, "reason": reason, **figures})


def _recovered(state: JobState, incident: Incident) -> ev.Recovered:
    assert incident.diagnosed is not None
    assert incident.placed is not None
    assert incident.healed is not None
    restored = incident.restored
    reached = incident.step + 1  # a fault cuts one more step short
    return ev.Recovered(
        incident=state.incidents.count,
        detect_seconds=incident.diagnosed - incident.began,
        replace_seconds=incident.placed - incident.diagnosed,
        resume_seconds=incident.healed - incident.placed,
        steps_redone=max(reached - restored.step, 0) if restored else None,
        reason=restored.reason if restored else "the workers were started again",
    )


def ranks_to_save(state: JobState, held: Mapping[int, int]) -> list[int]:
    """Which ranks to ask, in turn, for the final checkpoint, given the step that each holds."""
    saved = state.progress.saved_step
    useful = [rank for rank, step in held.items() if step > saved]
    return sorted(useful, key=lambda rank: (-held[rank], rank))


def last_step(state: JobState, reported: int) -> int:
    """The job's current step. After a restore from storage it may be below the highest reached."""
    saved = state.progress.saved_step
    return max(reported, saved) if reported else state.progress.step


def final_event(state: JobState) -> ev.JobEnded:
    """Return the last event of a job that is closing for a fatal diagnosis or on request."""
    if verdict := state.fatal_diagnosis:
        reason = verdict.reason
        if (lost := state.progress.unsaved) and lost.stage:
            reason = f"{reason.rstrip('.')}; {explain_loss(state)}"
        return ev.JobEnded(outcome=_OUTCOMES.get(verdict.cause, "failed"), reason=reason)
    assert state.stop
    reason = state.stop.reason
    if state.progress.unsaved and not state.stop.force:  # which asks for no save
        # A suspended job is resumed automatically, and then redoes the lost steps.
        outcome: ev.Outcome = "stopped" if reason.startswith(ev.SUSPENDED) else "failed"
        return ev.JobEnded(outcome=outcome, reason=f"{reason}, but {explain_loss(state)}")
    if state.progress.checkpoint:
        reason += f"; the newest checkpoint is at step {state.progress.checkpoint.step}"
    return ev.JobEnded(outcome="stopped", reason=reason)
