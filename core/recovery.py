"""The job's next move. `decide` is the one place that says what happens after what."""

from collections.abc import Mapping

from regrow.core import diagnosis, healing, pool
from regrow.core import events as ev
from regrow.core.spec import JobSpec
from regrow.core.state import Incident, JobState
from regrow.core.units import count, format_seconds

# A worker is restarted on its own node, unless its script takes longer than this to load.
SLOW_LOAD_SECONDS = 1.0
# How often each node of a new job may fail to join before the job gives up.
JOIN_ATTEMPTS = 2
PAID_JOIN_ATTEMPTS = 6

_OUTCOMES: Mapping[ev.Cause, ev.Outcome] = {"bad_input": "refused"}


def decide(state: JobState, spec: JobSpec, now: float) -> ev.Event | None:
    """The next event to record and act on, or None to wait."""
    if state.ended:
        return None
    if state.running:
        return _while_running(state)
    if state.closing:
        return None
    if state.phase == "detecting":
        return diagnosis.diagnose(state, spec, now)
    if state.phase == "placing":
        return _place(state, spec)
    return ev.GenerationStarted(
        generation=state.generation.number + 1,
        procs_per_node=procs_per_node(state, spec),
        reason=f"on {count(len(state.members), 'node')}",
    )


def procs_per_node(state: JobState, spec: JobSpec) -> int:
    return max(state.gpus_per_node, 1) if spec.procs_per_node == "auto" else spec.procs_per_node


def _while_running(state: JobState) -> ev.Event | None:
    generation = state.generation
    if state.phase == "training" and state.incident:
        return _recovered(state, state.incident)
    if generation.signs:
        reason = diagnosis.describe(diagnosis.likeliest(generation.signs))
        return ev.GenerationEnded(generation=generation.number, reason=reason)
    done = len(generation.returned | generation.finished) == state.world_size
    if state.phase == "resuming":
        blind = not (state.resilient or generation.reports_steps)
        if done or (blind and len(generation.started_nodes) == len(state.members)):
            return ev.StepsFlowing(generation=generation.number, step=None)
    elif len(generation.finished) == state.world_size:
        return ev.JobEnded(outcome="succeeded", reason="every worker finished")
    elif done and not generation.dismissed:
        return ev.WorkersDismissed(reason="the function has returned on every rank")
    return None


def _recovered(state: JobState, incident: Incident) -> ev.Recovered:
    assert incident.diagnosed is not None
    assert incident.placed is not None
    assert incident.healed is not None
    restored = incident.restored
    reached = incident.step + (not incident.planned)  # a fault cuts one more step short
    return ev.Recovered(
        incident=state.incidents,
        detect_seconds=incident.diagnosed - incident.began,
        replace_seconds=incident.placed - incident.diagnosed,
        resume_seconds=incident.healed - incident.placed,
        steps_redone=max(reached - restored.step, 0) if restored else None,
        reason=restored.reason if restored else "the workers were started again",
    )


def _place(state: JobState, spec: JobSpec) -> ev.Event | None:
    free = [node.id for node in state.free_nodes()]
    if not state.members:
        if len(free) < spec.nodes:
            return _give_up(state, spec) or _wait(state, spec.nodes - len(free))
        members = sorted(free, key=list(state.nodes).index)[: spec.nodes]
        return ev.NodesPlaced(members=members, reason=f"training on {', '.join(members)}")
    live = set(state.live_members())
    leaving = [node for node in state.members if node not in live]
    if len(leaving) > len(free):
        short = len(leaving) - len(free)
        return _stop_paying(state, spec, short) or _wait(state, short)
    why = ""
    if not leaving and (slow := _slow_to_restart(state)):
        leaving = [slow]
        why = f", whose worker is spared {format_seconds(state.load_seconds)} of loading"
    swaps = dict(zip(leaving, free, strict=False))
    reason = ", ".join(f"{old} replaced by {new}" for old, new in swaps.items())
    members = [swaps.get(node, node) for node in state.members]
    return ev.NodesPlaced(members=members, reason=reason + why or _why_no_swap(state))


def _slow_to_restart(state: JobState) -> str | None:
    """The node of a killed worker, if it has no other worker and a loaded spare is quicker."""
    found, free = state.generation.diagnosis, state.free_nodes()
    if not found or found.cause != "worker_killed" or state.generation.procs_per_node > 1:
        return None
    quicker = free and free[0].warmth == "loaded" and state.load_seconds > SLOW_LOAD_SECONDS
    return found.node if quicker and found.node in state.members else None


def _why_no_swap(state: JobState) -> str:
    found = state.generation.diagnosis
    if found and found.cause == "worker_killed":
        return f"{found.node} is healthy, so rank {found.rank} restarts there"
    return "no node is to blame, so all stay"


def _wait(state: JobState, short: int) -> ev.Waiting | None:
    reason = f"short of {count(short, 'node')}, with no spare ready"
    if state.delay:
        reason += f"; {state.delay}"
    elif state.join_failures:
        reason += f"; {diagnosis.describe(state.join_failures[-1])}"
    return None if reason == state.waiting else ev.Waiting(reason=reason)


def _give_up(state: JobState, spec: JobSpec) -> ev.JobEnded | None:
    """A job that has not begun holds nothing worth waiting for."""
    failures = state.join_failures
    if len(failures) < JOIN_ATTEMPTS * spec.nodes + pool.CHECK_ATTEMPTS - 1:
        return None
    return ev.JobEnded(outcome="failed", reason=_none_could_join(state))


def _stop_paying(state: JobState, spec: JobSpec, short: int) -> ev.StopRequested | None:
    """Or machines that cannot join would be bought for ever, while the rest stand idle."""
    failures = state.join_failures
    if not spec.aws or len(failures) < PAID_JOIN_ATTEMPTS * short:
        return None
    return ev.StopRequested(reason=_none_could_join(state))


def _none_could_join(state: JobState) -> str:
    failures = state.join_failures
    return f"{len(failures)} nodes in a row could not join: {diagnosis.describe(failures[-1])}"


def savers(state: JobState, held: Mapping[int, int]) -> list[int]:
    """Which ranks to ask, in turn, for the last checkpoint, given the step that each holds."""
    saved = state.checkpoint.step if state.checkpoint else 0
    useful = [
        rank
        for rank, step in held.items()
        if step > saved and healing.counts(step, state.redo_step)
    ]
    return sorted(useful, key=lambda rank: (-held[rank], rank))


def stop_seconds(state: JobState, spec: JobSpec) -> float:
    """A script with its own loop may ignore SIGTERM, so by default it gets less time."""
    return spec.recovery.stop_timeout or (600.0 if state.resilient else 30.0)


def last_step(state: JobState, reported: int) -> int:
    """Where the job stands. After a fall to storage, that may be short of where it has been."""
    saved = state.checkpoint.step if state.checkpoint else 0
    return max(reported, saved) if reported else state.step


def ending(state: JobState) -> ev.JobEnded:
    """How a job ends that is closing for a verdict or on request."""
    if verdict := state.verdict:
        return ev.JobEnded(outcome=_OUTCOMES.get(verdict.cause, "failed"), reason=verdict.reason)
    assert state.stop
    reason = state.stop.reason
    if state.checkpoint:
        reason += f"; the newest checkpoint is at step {state.checkpoint.step}"
    return ev.JobEnded(outcome="stopped", reason=reason)
