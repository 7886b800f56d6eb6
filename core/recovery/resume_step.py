"""Infers the step from which an unprotected script has resumed, from its weights and
optimizer.
"""

from collections.abc import Mapping

from regrow.core.common.units import count
from regrow.core.job import events as ev
from regrow.core.job.state import JobState
from regrow.core.protocol.messages import StepsSeen


def infer_first_step(
    state: JobState, seen: StepsSeen, fingerprints: Mapping[int, int], latest: int
) -> ev.StepsBegan | None:
    """Return the event for a generation's first step, if `seen` reports it.

    `fingerprints` are by step. `latest` may have been reported after its generation ended.
    """
    generation = state.generation
    is_current = seen.generation == generation.number and not state.ended
    if (
        state.adapter.reports_steps
        or generation.reports_steps
        or generation.steps_began
        or not is_current
    ):
        return None
    known = max(state.progress.step, latest)
    step = _first_step(seen, fingerprints, generation.read_step, known)
    reason = f"the script goes on from step {step}" if step else "the script starts from step 0"
    if known > step:
        reason += f", {count(known - step, 'step')} behind where it had been"
    # A run counts from where it resumes.
    reached = known if state.progress.sees_steps else step
    return ev.StepsBegan(
        generation=seen.generation, step=step, reached=reached, samples=seen.samples, reason=reason
    )


def _first_step(
    seen: StepsSeen, fingerprints: Mapping[int, int], read_step: int | None, known: int
) -> int:
    first = seen.first_fingerprint
    matching = [step for step, one in fingerprints.items() if one == first] if first else []
    reported = read_step if seen.optimizer_step is None else seen.optimizer_step
    if matching and reported not in matching:  # several, if those weights have stood still
        return max(matching) if seen.has_optimizer_state and reported is None else min(matching)
    if reported is not None:
        return reported
    # It has loaded an unknown state, which must have been saved after the last known step.
    return known if seen.has_optimizer_state else 0
