"""Computes a job's state from its journal: each kind of event has one rule that updates the state.

The rules are grouped by the part of `JobState` that they mainly change.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

from regrow.core.common.adapters import PROTECTED, RUN_STEPS
from regrow.core.common.errors import BadInput
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev
from regrow.core.job.state import (
    ElasticityState,
    FaultSign,
    Generation,
    Incident,
    IncidentState,
    JobState,
    MembershipState,
    Node,
    ProgressState,
    Resize,
    replace,
)

E = TypeVar("E", bound=ev.Event)
Rule = Callable[[JobState, E], JobState]
_QUICK_KILL_SECONDS = 10.0
_RESIZES_REMEMBERED = 64
_SIGNALS_REMEMBERED = 256
_VERDICTS_REMEMBERED = 64
_STALLS_REMEMBERED = 8
# Released nodes are remembered for a while, as work on them may still be under way.
_RELEASED_REMEMBERED, _RELEASED_SECONDS = 16, 60.0
_RULES: dict[type[ev.Event], Rule[Any]] = {}


def fold(events: Iterable[ev.Event]) -> JobState:
    """Return the state after all of a journal's events."""
    with from_a_journal():
        return reduce(apply, events, JobState())


@contextmanager
def from_a_journal() -> Iterator[None]:
    """Report a rule's failure as a damaged journal, since each rule relies on earlier events."""
    try:
        yield
    except (LookupError, AssertionError, ValueError) as error:
        raise BadInput(
            f"The job's journal has lost lines, or was edited ({error!r}). Restore it, or move it "
            "away: the job then resumes from its checkpoints, without its history."
        ) from None


def apply(state: JobState, event: ev.Event) -> JobState:
    """Return the state after one more event."""
    if isinstance(event, ev.Reported) and event.origin:
        numbers = {**state.membership.last_report, event.origin[0]: event.origin[1]}
        state = state.with_parts(replace(state.membership, last_report=numbers))
    rule = _RULES.get(type(event))
    return rule(state, event) if rule and not is_stale(state, event) else state


def is_stale(state: JobState, event: ev.Event) -> bool:
    """Whether the event is from another generation, and so must not count against this one."""
    return isinstance(event, ev.GenerationEvent) and event.generation != state.generation.number


def _on(kind: type[E]) -> Callable[[Rule[E]], Rule[E]]:
    def register(rule: Rule[E]) -> Rule[E]:
        _RULES[kind] = rule
        return rule

    return register


def _with_node(state: JobState, node: Node) -> JobState:
    return state.with_parts(replace(state.membership, nodes={**state.nodes, node.id: node}))


def _with_incident(state: JobState, **changes: Any) -> JobState:
    if not (incident := state.incidents.current):
        return state
    return state.with_parts(replace(state.incidents, current=replace(incident, **changes)))


def _with_holders(state: JobState, holders: Iterable[str]) -> JobState:
    return state.with_parts(replace(state.progress, holders=frozenset(holders)))


def _with_sign(state: JobState, sign: FaultSign) -> JobState:
    if not state.running and state.phase != "detecting":
        return state
    return state.with_parts(replace(state.generation, signs=(*state.generation.signs, sign)))


def _without_straggler(state: JobState, node: str) -> JobState:
    is_suspect = state.health.straggler and state.health.straggler.node == node
    return state.with_parts(replace(state.health, straggler=None)) if is_suspect else state


def _after_new_step(state: JobState) -> JobState:
    incidents = replace(state.incidents, restarts=0, quick_kills=0, crash=None)
    return state.with_parts(incidents, replace(state.health, evicted=()))


# The run


@_on(ev.JobStarted)
def _job_started(state: JobState, event: ev.JobStarted) -> JobState:
    membership, progress, incidents = state.membership, state.progress, state.incidents.count
    return JobState(
        started=event,
        abandoned_url=_abandoned_url(state),
        began_fresh=event.fresh or (state.began_fresh and not event.start_from),
        generation=Generation(number=state.generation.number),
        first_generation=state.generation.number + 1,
        membership=MembershipState(
            nodes_requested=membership.nodes_requested, platform=membership.platform
        ),
        progress=ProgressState(
            step=max(progress.step, event.step),
            own_steps=progress.own_steps,
            start_from=event.start_from,
            checkpoint=progress.checkpoint,
        ),
        elasticity=ElasticityState(
            previous_pinned_size=_pin_to_keep(state, event),
            previous_declared=_limit_to_keep(state, event),
            resize_count=state.elasticity.resize_count,
        ),
        incidents=IncidentState(count=incidents, count_before_run=incidents),
    )


def _pin_to_keep(state: JobState, event: ev.JobStarted) -> int:
    if not (state.progress.own_steps and state.started and state.started.nodes == event.nodes):
        return 0
    elasticity = state.elasticity
    return (elasticity.pinned_size or 0) if state.members else elasticity.previous_pinned_size


def _limit_to_keep(state: JobState, event: ev.JobStarted) -> ev.SizePinned | None:
    """A run that asks for a size outside the limit may have changed the script's batch to suit."""
    if event.fresh or not (limit := state.elasticity.known_limit) or not state.started:
        return None
    fits = limit.divides and not limit.divides % event.nodes
    return limit if fits or state.started.nodes == event.nodes else None


def _abandoned_url(state: JobState) -> str | None:
    return None if state.ended else state.url or state.abandoned_url


@_on(ev.TakenOver)
def _taken_over(state: JobState, event: ev.TakenOver) -> JobState:
    return replace(state, term=event.term, url=None, abandoned_url=_abandoned_url(state))


@_on(ev.FlowLinked)
def _flow_linked(state: JobState, event: ev.FlowLinked) -> JobState:
    return replace(state, url=event.url)


@_on(ev.Waiting)
def _waiting(state: JobState, event: ev.Waiting) -> JobState:
    return replace(state, waiting=event.reason)


@_on(ev.PauseRequested)
def _pause_requested(state: JobState, event: ev.PauseRequested) -> JobState:
    return replace(state, pause=event)


@_on(ev.PauseEnded)
def _pause_ended(state: JobState, event: ev.PauseEnded) -> JobState:
    return replace(state, pause=None)


@_on(ev.StopRequested)
def _stop_requested(state: JobState, event: ev.StopRequested) -> JobState:
    return state if state.stop and not event.force else replace(state, stop=event)


@_on(ev.JobEnded)
def _job_ended(state: JobState, event: ev.JobEnded) -> JobState:
    progress = replace(state.progress, step=event.step)
    return replace(state, phase="ended", ended=event, waiting=None, progress=progress)


# Membership


@_on(ev.NodeRequested)
def _node_requested(state: JobState, event: ev.NodeRequested) -> JobState:
    requested = state.membership.nodes_requested + 1
    state = state.with_parts(replace(state.membership, nodes_requested=requested))
    return _with_node(state, Node(event.node, "requested", event.time))


@_on(ev.NodeDelayed)
def _node_delayed(state: JobState, event: ev.NodeDelayed) -> JobState:
    return _with_node(state, replace(state.nodes[event.node], delay=event.reason))


@_on(ev.NodeLaunched)
def _node_launched(state: JobState, event: ev.NodeLaunched) -> JobState:
    node, machine = state.nodes[event.node], event.machine or None
    return _with_node(state, replace(node, machine=machine, delay=None, since=event.time))


@_on(ev.NodeRecalled)
def _node_recalled(state: JobState, event: ev.NodeRecalled) -> JobState:
    return _with_node(state, replace(state.nodes[event.node], history=event))


@_on(ev.NodeJoined)
def _node_joined(state: JobState, event: ev.NodeJoined) -> JobState:
    # In the journals of earlier releases, a node may rejoin after the state has forgotten it.
    if event.node not in state.nodes and state.nodes_with("released"):
        state = _with_node(state, Node(event.node, "joined", 0.0))
    node = replace(state.nodes[event.node], status="joined", since=event.time, warmth="cold")
    node = replace(node, worker_pids=(), checks=(), loss=None, delay=None, kept=False)
    return _with_node(state, replace(node, host=event.host, pid=event.pid, incarnation=event.life))


@_on(ev.NodeChecked)
def _node_checked(state: JobState, event: ev.NodeChecked) -> JobState:
    node = state.nodes[event.node]
    return _with_node(state, replace(node, checks=(*node.checks, event)))


@_on(ev.NodeAdmitted)
def _node_admitted(state: JobState, event: ev.NodeAdmitted) -> JobState:
    node = state.nodes[event.node]
    check = node.platform_check
    membership = replace(
        state.membership, platform=check.platform, gpus_per_node=check.gpus, join_failures=()
    )
    node = replace(node, status="admitted", since=event.time, checks=(), admitted=check)
    return _with_node(state.with_parts(membership), node)


@_on(ev.SpareWarming)
def _spare_warming(state: JobState, event: ev.SpareWarming) -> JobState:
    return _with_node(state, replace(state.nodes[event.node], warmth="warming"))


@_on(ev.ScriptLoaded)
def _script_loaded(state: JobState, event: ev.ScriptLoaded) -> JobState:
    membership = replace(state.membership, load_seconds=event.seconds)
    if event.protected:
        return replace(state, adapter=PROTECTED, membership=membership)
    node = replace(state.nodes[event.node], warmth="loaded", worker_pids=tuple(event.pids))
    return _with_node(replace(state, adapter=RUN_STEPS, membership=membership), node)


@_on(ev.WarmingFailed)
def _warming_failed(state: JobState, event: ev.WarmingFailed) -> JobState:
    can_warm = state.membership.can_warm and event.try_again
    state = state.with_parts(replace(state.membership, can_warm=can_warm))
    return _with_node(state, replace(state.nodes[event.node], warmth="cold", worker_pids=()))


@_on(ev.NodeWarned)
def _node_warned(state: JobState, event: ev.NodeWarned) -> JobState:
    node = replace(state.nodes[event.node], warning=event)
    return _with_node(_without_straggler(state, event.node), node)


@_on(ev.NodeRetired)
def _node_retired(state: JobState, event: ev.NodeRetired) -> JobState:
    node = replace(state.nodes[event.node], status="retired", delay=None, worker_pids=())
    return _with_node(_without_straggler(state, event.node), node)


@_on(ev.NodeLost)
def _node_lost(state: JobState, event: ev.NodeLost) -> JobState:
    node, health = state.nodes[event.node], state.health
    if node.status in ("requested", "joined"):
        failures = (*state.membership.join_failures, event)
        state = state.with_parts(replace(state.membership, join_failures=failures))
    elif node.id in state.members:
        state = _with_holders(state, state.progress.holders - {node.id})  # it may come back, empty
        if state.phase == "ready":
            state = replace(state, phase="placing")
        # A node whose workers have all exited cleanly has nothing left to lose.
        elif not state.generation.finished.issuperset(state.ranks_of(node.id)):
            state = _with_sign(state, event)
    if event.cause:
        history = (*health.eviction_history, (event.time, event.cause))[-_VERDICTS_REMEMBERED:]
        health = replace(health, evicted=(*health.evicted, event), eviction_history=history)
    if health.dispute and health.dispute.cause == event.cause:
        health = replace(health, dispute=None)
    stalls = (*node.stalls, *[event.time] * event.kept)[-_STALLS_REMEMBERED:]
    node = replace(node, status="lost", loss=event, worker_pids=(), kept=event.kept, stalls=stalls)
    return _with_node(_without_straggler(state.with_parts(health), node.id), node)


@_on(ev.NodeGivenUp)
def _node_given_up(state: JobState, event: ev.NodeGivenUp) -> JobState:
    return _with_node(state, replace(state.nodes[event.node], kept=False))


@_on(ev.NodeRebooted)
def _node_rebooted(state: JobState, event: ev.NodeRebooted) -> JobState:
    node = replace(state.nodes[event.node], status="requested", since=event.time, admitted=None)
    return _with_node(state, replace(node, rebooted=event.time, warning=None, loss=None))


@_on(ev.NodeReleased)
def _node_released(state: JobState, event: ev.NodeReleased) -> JobState:
    node = state.nodes[event.node]
    node = replace(node, status="released", released=event.time, kept=False, worker_pids=())
    return _without_old_nodes(_with_node(state, node), event.time)


def _without_old_nodes(state: JobState, now: float) -> JobState:
    """A long job goes through thousands of nodes, so only the journal keeps them all."""
    health, membership = state.health, state.membership
    times = sorted((node.released, node.id) for node in state.nodes_with("released"))
    old = {name for time, name in times[:-_RELEASED_REMEMBERED] if now > time + _RELEASED_SECONDS}
    old -= {*state.members, *(one.node for one in health.hangs)}
    if not (old := old.difference(health.dispute.suspects if health.dispute else ())):
        return state
    nodes = {name: node for name, node in state.nodes.items() if name not in old}
    numbers = {name: number for name, number in membership.last_report.items() if name not in old}
    return state.with_parts(replace(membership, nodes=nodes, last_report=numbers))


@_on(ev.NodesPlaced)
def _nodes_placed(state: JobState, event: ev.NodesPlaced) -> JobState:
    removed = set(state.live_members()) - set(event.members)
    for name in removed:
        # It has given up its rank, and is checked again before it becomes a spare.
        node = replace(state.nodes[name], status="joined", warmth="cold", worker_pids=())
        state = _with_node(state, node)
    holders = state.progress.holders.intersection(event.members)
    state = state.with_parts(
        replace(state.progress, holders=holders, donors=state.progress.donors | removed),
        replace(state.membership, placement=event, members=tuple(event.members)),
    )
    return _with_incident(replace(state, phase="ready", waiting=None), placed=event.time)


# Generations and progress


@_on(ev.GenerationStarted)
def _generation_started(state: JobState, event: ev.GenerationStarted) -> JobState:
    generation = Generation(event.generation, event.procs_per_node, event.time)
    return replace(_without_save_stage(state), phase="resuming", generation=generation)


def _without_save_stage(state: JobState) -> JobState:
    if not (failed := state.progress.failed_save):
        return state
    failed = failed.model_copy(update={"stage": None})
    return state.with_parts(replace(state.progress, failed_save=failed))


@_on(ev.WorkersStarted)
def _workers_started(state: JobState, event: ev.WorkersStarted) -> JobState:
    started = state.generation.started_nodes | {event.node}
    generation = replace(state.generation, started_nodes=started, reports_steps=event.reports_steps)
    node = replace(state.nodes[event.node], worker_pids=tuple(event.pids))
    return _with_node(state.with_parts(generation), node)


@_on(ev.StateRestored)
def _state_restored(state: JobState, event: ev.StateRestored) -> JobState:
    if event.own_loop:  # its workers keep nothing, and the script decides what it saves
        return state.with_parts(replace(state.generation, read_back=True, read_step=event.step))
    progress, saved = state.progress, state.progress.checkpoint
    is_cold_start = event.rung in ("new", "storage")
    # A checkpoint that storage did not give back is damaged or gone.
    lost = is_cold_start and saved and saved.step > event.step
    superseded = progress.start_from and saved and saved.step != event.step
    progress = replace(
        progress,
        checkpoint=None if lost or superseded else saved,
        # A run counts from where it resumes. Within a run, a step that is redone is not new.
        step=max(progress.step, event.step) if progress.has_state else event.step,
        has_state=True,
        own_steps=False,
        start_from=None,
        trusted_from=event.generation if is_cold_start else progress.trusted_from,
    )
    if event.rung != "in-process":  # rank 0 has the state by now
        progress = replace(progress, holders=frozenset(state.members[:1]))
    layout = ParallelLayout(
        data_size=state.world_size // event.ranks_per_batch,
        ranks_per_batch=event.ranks_per_batch,
        sharded=event.sharded,
    )
    state = replace(state, layout=layout).with_parts(
        progress,
        replace(state.elasticity, batch=event.batch),
        replace(state.generation, restored=event),
    )
    return _with_incident(state, restored=event)


@_on(ev.StepsBegan)
def _steps_began(state: JobState, event: ev.StepsBegan) -> JobState:
    if not state.progress.sees_steps:
        first_batch = len(state.members), event.samples
        state = _after_new_step(
            state.with_parts(replace(state.elasticity, first_batch=first_batch))
        )
    tier: ev.Tier = "storage" if event.step else "new"
    restored = ev.StateRestored(
        generation=event.generation, step=event.step, rung=tier, reason=event.reason, own_loop=True
    )
    step = max(event.reached, event.step)
    state = state.with_parts(
        replace(state.progress, step=step, sees_steps=True, own_steps=True),
        replace(state.generation, steps_began=event, restored=restored),
    )
    return _with_incident(state, restored=restored, step=event.reached)


@_on(ev.StepsFlowing)
def _steps_flowing(state: JobState, event: ev.StepsFlowing) -> JobState:
    progress, elasticity = state.progress, state.elasticity
    if event.step is not None:
        state, progress = _after_new_step(state), replace(progress, step=event.step)
    if (resize := elasticity.resize) and resize.plan.pause and resize.paused:
        elasticity = replace(elasticity, resize=None)
    if not elasticity.size:
        elasticity = replace(elasticity, size=len(state.members), size_since=event.time)
    holders = frozenset(state.members)
    progress = replace(progress, holders=holders, donors=frozenset(), training_since=event.time)
    state = replace(state, phase="training", progress=progress, elasticity=elasticity)
    return _with_incident(state, healed=event.time)


@_on(ev.WorkerReturned)
def _worker_returned(state: JobState, event: ev.WorkerReturned) -> JobState:
    returned = state.generation.returned | {event.rank}
    return state.with_parts(replace(state.generation, returned=returned))


@_on(ev.WorkersDismissed)
def _workers_dismissed(state: JobState, event: ev.WorkersDismissed) -> JobState:
    return state.with_parts(replace(state.generation, dismissed=True))


@_on(ev.WorkerFinished)
def _worker_finished(state: JobState, event: ev.WorkerFinished) -> JobState:
    finished = state.generation.finished | {event.rank}
    unasked = state.generation.finished_unasked or event.guarded
    return state.with_parts(replace(state.generation, finished=finished, finished_unasked=unasked))


@_on(ev.SaveRequested)
def _save_requested(state: JobState, event: ev.SaveRequested) -> JobState:
    return state.with_parts(replace(state.generation, saved=True))


@_on(ev.CheckpointSaved)
def _checkpoint_saved(state: JobState, event: ev.CheckpointSaved) -> JobState:
    progress, generation = state.progress, state.generation
    newest, restored, failed = progress.checkpoint, generation.restored, progress.failed_save
    has_saved_since = state.adapter.reports_steps and newest and newest.time > generation.began
    if has_saved_since and newest and restored and event.step <= restored.step < newest.step:
        return state  # a late report of a save from before this generation
    if not (failed and failed.step > event.step and failed.time >= generation.began):
        failed = None
    # An unprotected script numbers its saves as it likes.
    step = progress.step if progress.sees_steps else max(progress.step, event.step)
    start_from = None if generation.read_back else progress.start_from
    return state.with_parts(
        replace(progress, checkpoint=event, failed_save=failed, step=step, start_from=start_from)
    )


@_on(ev.CheckpointFailed)
def _checkpoint_failed(state: JobState, event: ev.CheckpointFailed) -> JobState:
    earlier = state.progress.failed_save
    if earlier and earlier.kept_in and earlier.step >= event.step and not event.kept_in:
        event = event.model_copy(update={"step": earlier.step, "kept_in": earlier.kept_in})
    return state.with_parts(replace(state.progress, failed_save=event))


# Health


@_on(ev.SignalSeen)
def _signal_seen(state: JobState, event: ev.SignalSeen) -> JobState:
    generation = state.generation
    if event.node in state.members and event.generation == generation.number:
        generation = replace(generation, signals=(*generation.signals, event))
    signals = (*state.health.signals, event)[-_SIGNALS_REMEMBERED:]
    return state.with_parts(generation, replace(state.health, signals=signals))


@_on(ev.Suspected)
def _suspected(state: JobState, event: ev.Suspected) -> JobState:
    return state.with_parts(replace(state.health, straggler=event))


@_on(ev.Cleared)
def _cleared(state: JobState, event: ev.Cleared) -> JobState:
    health = state.health
    if event.cause != "straggler":
        return state.with_parts(replace(health, dispute=None))
    slow = {health.straggler.rank: event.slowness} if health.straggler and event.slowness else {}
    return state.with_parts(
        replace(health, straggler=None, slow_ranks={**health.slow_ranks, **slow})
    )


@_on(ev.TimeoutLengthened)
def _timeout_lengthened(state: JobState, event: ev.TimeoutLengthened) -> JobState:
    known = state.health.known_pauses | {event.place}
    return state.with_parts(replace(state.health, known_pauses=known))


@_on(ev.WitnessWanted)
def _tiebreaker_wanted(state: JobState, event: ev.WitnessWanted) -> JobState:
    health = replace(state.health, tiebreaker_requested=True)
    return state.with_parts(health, replace(state.generation, needs_tiebreaker=True))


@_on(ev.LinksProbed)
def _links_probed(state: JobState, event: ev.LinksProbed) -> JobState:
    return state.with_parts(replace(state.generation, links_probed=True))


# Elasticity


@_on(ev.ScaleRequested)
def _scale_requested(state: JobState, event: ev.ScaleRequested) -> JobState:
    resize = state.elasticity.resize
    urgent = 0 < (resize.plan.nodes if resize else len(state.members)) < event.nodes
    return state.with_parts(
        replace(state.elasticity, requested_size=event.nodes, urgent=urgent, hold_reason=None),
        replace(state.membership, join_failures=()),
    )


@_on(ev.GrowthHeld)
def _growth_held(state: JobState, event: ev.GrowthHeld) -> JobState:
    return state.with_parts(replace(state.elasticity, hold_reason=event.reason, urgent=False))


@_on(ev.SizePinned)
def _size_pinned(state: JobState, event: ev.SizePinned) -> JobState:
    declared = event if event.declared else None
    return state.with_parts(replace(state.elasticity, pinned_size=event.nodes, declared=declared))


@_on(ev.ResizePlanned)
def _resize_planned(state: JobState, event: ev.ResizePlanned) -> JobState:
    return state.with_parts(replace(state.elasticity, resize=Resize(event)))


@_on(ev.ResizeCancelled)
def _resize_cancelled(state: JobState, event: ev.ResizeCancelled) -> JobState:
    return state.with_parts(replace(state.elasticity, resize=None))


@_on(ev.RanksPaused)
def _ranks_paused(state: JobState, event: ev.RanksPaused) -> JobState:
    assert state.elasticity.resize
    return replace(state, phase="placing").with_parts(
        replace(state.elasticity, resize=replace(state.elasticity.resize, paused=event)),
        replace(state.progress, step=max(state.progress.step, event.step or 0)),
        replace(state.generation, ended=event.time),
    )


@_on(ev.Resized)
def _resized(state: JobState, event: ev.Resized) -> JobState:
    elasticity, forced_shrink = state.elasticity, event.nodes < event.before and not event.asked
    elasticity = replace(
        elasticity,
        resize=None,
        resizes=(*elasticity.resizes, event)[-_RESIZES_REMEMBERED:],
        resize_count=elasticity.resize_count + 1,
        size=event.nodes,
        size_since=event.time if event.nodes != event.before else elasticity.size_since,
        urgent=elasticity.urgent and not forced_shrink and event.nodes != elasticity.requested_size,
    )
    return state.with_parts(elasticity)


# Incidents


@_on(ev.WorkerFailed)
def _worker_failed(state: JobState, event: ev.WorkerFailed) -> JobState:
    holders, is_only_worker = state.progress.holders, state.generation.procs_per_node == 1
    if event.how in ("signal", "exit", "oom") and is_only_worker:
        state = _with_holders(state, holders - {event.node})
    elif event.how == "hang" and is_only_worker:
        state = _with_holders(state, holders - set(map(state.node_of, event.ranks)))
    elif event.how == "corruption":
        progress = replace(state.progress, holders=frozenset(), trusted_from=event.generation + 1)
        state = state.with_parts(progress)
    return _with_sign(state, event)


@_on(ev.GenerationEnded)
def _generation_ended(state: JobState, event: ev.GenerationEnded) -> JobState:
    if (failed := state.progress.failed_save) and failed.stage == "retrying":
        state = _without_save_stage(state)  # its writer may be the one that was lost
    incidents, step = state.incidents, max(state.progress.step, event.step)
    if incidents.current is None:
        sign = state.generation.signs[0]
        incident = Incident(sign.time - sign.silent_seconds, step)
        incidents = replace(incidents, current=incident, count=incidents.count + 1)
    return replace(state, phase="detecting").with_parts(
        incidents,
        replace(state.progress, step=step),
        replace(state.elasticity, resize=None),
        replace(state.generation, ended=event.time),
    )


@_on(ev.Diagnosed)
def _diagnosed(state: JobState, event: ev.Diagnosed) -> JobState:
    incidents, health, generation = state.incidents, state.health, state.generation
    if event.counted:
        incidents = replace(incidents, restarts=incidents.restarts + 1, crash=event)
    quick = event.cause == "worker_killed" and event.time < generation.began + _QUICK_KILL_SECONDS
    incidents = replace(incidents, quick_kills=incidents.quick_kills + 1 if quick else 0)
    if event.cause == "hang":
        failures = (one for one in generation.signs if isinstance(one, ev.WorkerFailed))
        hangs = [one for one in failures if one.how == "hang"]
        health = replace(health, hangs=(*health.hangs, *hangs[:1])[-_VERDICTS_REMEMBERED:])
    elif event.waived_step is not None and event.cause == "nonfinite":
        skipped = (*health.skipped_steps, event.waived_step)[-_VERDICTS_REMEMBERED:]
        health = replace(health, dispute=None, skipped_steps=skipped)
    elif event.waived_step is not None:
        health = replace(health, dispute=None, deterministic=False)
    health = replace(health, dispute=event.dispute or health.dispute)
    state = state.with_parts(incidents, health, replace(generation, diagnosis=event))
    if state.quarantined is not None:
        state = state.with_parts(replace(health, tiebreaker_requested=True))
    if incidents.current and incidents.current.diagnosed is None:
        state = _with_incident(state, diagnosed=event.time)
    return replace(state, phase="placing")


@_on(ev.Recovered)
def _recovered(state: JobState, event: ev.Recovered) -> JobState:
    return state.with_parts(replace(state.incidents, current=None, last_recovered=event))
