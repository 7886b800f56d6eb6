"""From which step a script with its own loop has gone on. Only its weights and optimizer tell."""

from collections.abc import Mapping

from regrow.core import events as ev
from regrow.core.messages import StepsSeen
from regrow.core.state import JobState
from regrow.core.units import count


def beginning(
    state: JobState, seen: StepsSeen, fingerprints: Mapping[int, int], latest: int
) -> ev.StepsBegan | None:
    """`fingerprints` are by step. `latest` may have been heard of since its generation ended."""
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
    alike = [step for step, one in fingerprints.items() if one == first] if first else []
    told = read_step if seen.optimizer_step is None else seen.optimizer_step
    if alike and told not in alike:  # several, if those weights have stood still
        return max(alike) if seen.has_optimizer_state and told is None else min(alike)
    if told is not None:
        return told
    # It has loaded a state that is not on record, so one saved after the last step that is.
    return known if seen.has_optimizer_state else 0
