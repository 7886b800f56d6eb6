"""Job state as a fold of events: one rule for each kind."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

from regrow.core import events as ev
from regrow.core.adapters import RUN_STEPS
from regrow.core.errors import BadInput
from regrow.core.parallel_layout import ParallelLayout
from regrow.core.state import (
    ElasticityState,
    Generation,
    Incident,
    IncidentState,
    JobState,
    MembershipState,
    Node,
    ProgressState,
    Resize,
    Sign,
    replace,
)

E = TypeVar("E", bound=ev.Event)
Rule = Callable[[JobState, E], JobState]
_RESIZES_REMEMBERED = 64
_QUICK_SECONDS = 10.0
_SIGNALS_REMEMBERED = 256
_VERDICTS_REMEMBERED = 64
_STALLS_REMEMBERED = 8
# Released nodes are remembered for a while, as work on them may still be under way.
_RELEASED_REMEMBERED, _RELEASED_SECONDS = 16, 60.0
_RULES: dict[type[ev.Event], Rule[Any]] = {}


def fold(events: Iterable[ev.Event]) -> JobState:
    with from_a_journal():
        return reduce(apply, events, JobState())


@contextmanager
def from_a_journal() -> Iterator[None]:
    """Each rule counts on the events before it, which a journal that was edited may lack."""
    try:
        yield
    except (LookupError, AssertionError, ValueError) as error:
        raise BadInput(
            f"The job's journal has lost lines, or was edited ({error!r}). Restore it, or move it "
            "away: the job then resumes from its checkpoints, without its history."
        ) from None


def apply(state: JobState, event: ev.Event) -> JobState:
    if isinstance(event, ev.Reported) and event.origin:
        state = replace(
            state,
            membership=replace(
                state.membership,
                last_report={**state.membership.last_report, event.origin[0]: event.origin[1]},
            ),
        )
    rule = _RULES.get(type(event))
    return rule(state, event) if rule and not is_stale(state, event) else state


def is_stale(state: JobState, event: ev.Event) -> bool:
    """A signal from an earlier generation must not count against this one."""
    return isinstance(event, ev.GenerationEvent) and event.generation != state.generation.number


def _on(kind: type[E]) -> Callable[[Rule[E]], Rule[E]]:
    def register(rule: Rule[E]) -> Rule[E]:
        _RULES[kind] = rule
        return rule

    return register


def _with_node(state: JobState, node: str, **changes: Any) -> JobState:
    return replace(
        state,
        membership=replace(
            state.membership, nodes={**state.nodes, node: replace(state.nodes[node], **changes)}
        ),
    )


def _with_generation(state: JobState, **changes: Any) -> JobState:
    return replace(state, generation=replace(state.generation, **changes))


def _with_incident(state: JobState, **changes: Any) -> JobState:
    return replace(
        state,
        incidents=replace(
            state.incidents,
            current=state.incidents.current and replace(state.incidents.current, **changes),
        ),
    )


def _unsuspected(state: JobState, node: str) -> JobState:
    is_suspect = state.health.straggler and state.health.straggler.node == node
    return replace(state, health=replace(state.health, straggler=None)) if is_suspect else state


def _with_sign(state: JobState, sign: Sign) -> JobState:
    if not state.running and state.phase != "detecting":
        return state
    return _with_generation(state, signs=(*state.generation.signs, sign))


@_on(ev.JobStarted)
def _job_started(state: JobState, event: ev.JobStarted) -> JobState:
    return JobState(
        started=event,
        abandoned_url=_abandoned(state),
        began_fresh=event.fresh or (state.began_fresh and not event.start_from),
        generation=Generation(number=state.generation.number),
        first_generation=state.generation.number + 1,
        membership=MembershipState(
            nodes_requested=state.membership.nodes_requested, platform=state.membership.platform
        ),
        progress=ProgressState(
            step=max(state.progress.step, event.step),
            own_steps=state.progress.own_steps,
            start_from=event.start_from,
            checkpoint=state.progress.checkpoint,
        ),
        elasticity=ElasticityState(
            previous_pinned_size=_pin_to_keep(state, event),
            resize_count=state.elasticity.resize_count,
        ),
        incidents=IncidentState(
            count=state.incidents.count, count_before_run=state.incidents.count
        ),
    )


def _pin_to_keep(state: JobState, event: ev.JobStarted) -> int:
    if not (state.progress.own_steps and state.started and state.started.nodes == event.nodes):
        return 0
    return (
        (state.elasticity.pinned_size or 0)
        if state.members
        else state.elasticity.previous_pinned_size
    )


def _abandoned(state: JobState) -> str | None:
    return None if state.ended else state.url or state.abandoned_url


@_on(ev.TakenOver)
def _taken_over(state: JobState, event: ev.TakenOver) -> JobState:
    return replace(state, term=event.term, url=None, abandoned_url=_abandoned(state))


@_on(ev.FlowLinked)
def _flow_linked(state: JobState, event: ev.FlowLinked) -> JobState:
    return replace(state, url=event.url)


@_on(ev.NodeRequested)
def _node_requested(state: JobState, event: ev.NodeRequested) -> JobState:
    nodes = {**state.nodes, event.node: Node(event.node, "requested", event.time)}
    return replace(
        state,
        membership=replace(
            state.membership, nodes=nodes, nodes_requested=state.membership.nodes_requested + 1
        ),
    )


@_on(ev.NodeDelayed)
def _node_delayed(state: JobState, event: ev.NodeDelayed) -> JobState:
    return _with_node(state, event.node, delay=event.reason)


@_on(ev.NodeLaunched)
def _node_launched(state: JobState, event: ev.NodeLaunched) -> JobState:
    return _with_node(
        state, event.node, machine=event.machine or None, delay=None, since=event.time
    )


@_on(ev.NodeRecalled)
def _node_recalled(state: JobState, event: ev.NodeRecalled) -> JobState:
    return _with_node(state, event.node, past=event)


@_on(ev.NodeJoined)
def _node_joined(state: JobState, event: ev.NodeJoined) -> JobState:
    # Earlier releases let a node in however long it had been out, so it may have been forgotten.
    if event.node not in state.nodes and state.having("released"):
        state = replace(
            state,
            membership=replace(
                state.membership, nodes={**state.nodes, event.node: Node(event.node, "joined", 0.0)}
            ),
        )
    anew = {"worker_pids": (), "checks": (), "warmth": "cold", "loss": None, "delay": None}
    place = {"host": event.host, "pid": event.pid, "life": event.life, "kept": False}
    return _with_node(state, event.node, status="joined", since=event.time, **place, **anew)


@_on(ev.NodeChecked)
def _node_checked(state: JobState, event: ev.NodeChecked) -> JobState:
    return _with_node(state, event.node, checks=(*state.nodes[event.node].checks, event))


@_on(ev.NodeAdmitted)
def _node_admitted(state: JobState, event: ev.NodeAdmitted) -> JobState:
    check = state.nodes[event.node].standing
    state = replace(
        state,
        membership=replace(
            state.membership, platform=check.platform, gpus_per_node=check.gpus, join_failures=()
        ),
    )
    passed = {"checks": (), "admitted": check}
    return _with_node(state, event.node, status="admitted", since=event.time, **passed)


@_on(ev.SpareWarming)
def _spare_warming(state: JobState, event: ev.SpareWarming) -> JobState:
    return _with_node(state, event.node, warmth="warming")


@_on(ev.ScriptLoaded)
def _script_loaded(state: JobState, event: ev.ScriptLoaded) -> JobState:
    state = replace(
        state, adapter=RUN_STEPS, membership=replace(state.membership, load_seconds=event.seconds)
    )
    return _with_node(state, event.node, warmth="loaded", worker_pids=tuple(event.pids))


@_on(ev.WarmingFailed)
def _warming_failed(state: JobState, event: ev.WarmingFailed) -> JobState:
    state = replace(
        state,
        membership=replace(
            state.membership, can_warm=state.membership.can_warm and event.try_again
        ),
    )
    return _with_node(state, event.node, warmth="cold", worker_pids=())


@_on(ev.NodeWarned)
def _node_warned(state: JobState, event: ev.NodeWarned) -> JobState:
    return _with_node(_unsuspected(state, event.node), event.node, warning=event)


@_on(ev.SignalSeen)
def _signal_seen(state: JobState, event: ev.SignalSeen) -> JobState:
    if event.node in state.members and event.generation == state.generation.number:
        state = _with_generation(state, signals=(*state.generation.signals, event))
    return replace(
        state,
        health=replace(state.health, signals=(*state.health.signals, event)[-_SIGNALS_REMEMBERED:]),
    )


@_on(ev.Suspected)
def _suspected(state: JobState, event: ev.Suspected) -> JobState:
    return replace(state, health=replace(state.health, straggler=event))


@_on(ev.Cleared)
def _cleared(state: JobState, event: ev.Cleared) -> JobState:
    if event.cause != "straggler":
        return replace(state, health=replace(state.health, dispute=None))
    known = (
        {state.health.straggler.rank: event.slowness}
        if state.health.straggler and event.slowness
        else {}
    )
    return replace(
        state,
        health=replace(
            state.health, straggler=None, slow_ranks={**state.health.slow_ranks, **known}
        ),
    )


@_on(ev.TimeoutLengthened)
def _timeout_lengthened(state: JobState, event: ev.TimeoutLengthened) -> JobState:
    return replace(
        state, health=replace(state.health, known_pauses=state.health.known_pauses | {event.place})
    )


@_on(ev.WitnessWanted)
def _witness_wanted(state: JobState, event: ev.WitnessWanted) -> JobState:
    return _with_generation(
        replace(state, health=replace(state.health, tiebreaker_requested=True)), witness=True
    )


@_on(ev.LinksProbed)
def _links_probed(state: JobState, event: ev.LinksProbed) -> JobState:
    return _with_generation(state, links_probed=True)


@_on(ev.NodeRetired)
def _node_retired(state: JobState, event: ev.NodeRetired) -> JobState:
    state = _unsuspected(state, event.node)
    return _with_node(state, event.node, status="retired", delay=None, worker_pids=())


@_on(ev.NodeLost)
def _node_lost(state: JobState, event: ev.NodeLost) -> JobState:
    if state.nodes[event.node].status in ("requested", "joined"):
        state = replace(
            state,
            membership=replace(
                state.membership, join_failures=(*state.membership.join_failures, event)
            ),
        )
    elif event.node in state.members:
        state = replace(
            state, progress=replace(state.progress, holders=state.progress.holders - {event.node})
        )  # it may come back, empty
        if state.phase == "ready":
            state = replace(state, phase="placing")
        # A node whose workers have all exited cleanly has nothing left to lose.
        elif not state.generation.finished.issuperset(state.ranks_of(event.node)):
            state = _with_sign(state, event)
    if event.cause:
        convictions = (*state.health.eviction_history, (event.time, event.cause))[
            -_VERDICTS_REMEMBERED:
        ]
        state = replace(
            state,
            health=replace(
                state.health, evicted=(*state.health.evicted, event), eviction_history=convictions
            ),
        )
    if state.health.dispute and state.health.dispute.cause == event.cause:
        state = replace(state, health=replace(state.health, dispute=None))
    state = _unsuspected(state, event.node)
    stalls = (*state.nodes[event.node].stalls, *[event.time] * event.kept)[-_STALLS_REMEMBERED:]
    state = _with_node(state, event.node, kept=event.kept, stalls=stalls)
    return _with_node(state, event.node, status="lost", loss=event, worker_pids=())


@_on(ev.NodeGivenUp)
def _node_given_up(state: JobState, event: ev.NodeGivenUp) -> JobState:
    return _with_node(state, event.node, kept=False)


@_on(ev.NodeRebooted)
def _node_rebooted(state: JobState, event: ev.NodeRebooted) -> JobState:
    anew = {"since": event.time, "rebooted": event.time, "admitted": None}
    return _with_node(state, event.node, status="requested", warning=None, loss=None, **anew)


@_on(ev.NodeReleased)
def _node_released(state: JobState, event: ev.NodeReleased) -> JobState:
    gone = {"released": event.time, "kept": False, "worker_pids": ()}
    return _without_old_nodes(_with_node(state, event.node, status="released", **gone), event.time)


def _without_old_nodes(state: JobState, now: float) -> JobState:
    """A long job goes through thousands. The journal keeps them all."""
    times = sorted((node.released, node.id) for node in state.having("released"))
    old = {name for time, name in times[:-_RELEASED_REMEMBERED] if now > time + _RELEASED_SECONDS}
    old -= {*state.members, *(one.node for one in state.health.hangs)}
    if not (old := old.difference(state.health.dispute.suspects if state.health.dispute else ())):
        return state
    nodes = {name: node for name, node in state.nodes.items() if name not in old}
    heard = {
        name: number for name, number in state.membership.last_report.items() if name not in old
    }
    return replace(state, membership=replace(state.membership, nodes=nodes, last_report=heard))


@_on(ev.NodesPlaced)
def _nodes_placed(state: JobState, event: ev.NodesPlaced) -> JobState:
    unseated = set(state.live_members()) - set(event.members)
    state = replace(
        state, progress=replace(state.progress, donors=state.progress.donors | unseated)
    )
    for node in unseated:
        # It has given up its rank, and is checked again before it becomes a spare.
        state = _with_node(state, node, status="joined", warmth="cold", worker_pids=())
    state = _with_incident(state, placed=event.time)
    state = replace(
        state,
        progress=replace(
            state.progress, holders=state.progress.holders.intersection(event.members)
        ),
    )
    return replace(
        state,
        phase="ready",
        waiting=None,
        membership=replace(state.membership, placement=event, members=tuple(event.members)),
    )


@_on(ev.Waiting)
def _waiting(state: JobState, event: ev.Waiting) -> JobState:
    return replace(state, waiting=event.reason)


@_on(ev.ScaleRequested)
def _scale_requested(state: JobState, event: ev.ScaleRequested) -> JobState:
    size = state.elasticity.resize.plan.nodes if state.elasticity.resize else len(state.members)
    urgent = 0 < size < event.nodes
    return replace(
        state,
        elasticity=replace(
            state.elasticity, requested_size=event.nodes, urgent=urgent, hold_reason=None
        ),
        membership=replace(state.membership, join_failures=()),
    )


@_on(ev.GrowthHeld)
def _growth_held(state: JobState, event: ev.GrowthHeld) -> JobState:
    return replace(
        state, elasticity=replace(state.elasticity, hold_reason=event.reason, urgent=False)
    )


@_on(ev.ResizePlanned)
def _resize_planned(state: JobState, event: ev.ResizePlanned) -> JobState:
    return replace(state, elasticity=replace(state.elasticity, resize=Resize(event)))


@_on(ev.ResizeCancelled)
def _resize_cancelled(state: JobState, event: ev.ResizeCancelled) -> JobState:
    return replace(state, elasticity=replace(state.elasticity, resize=None))


@_on(ev.RanksPaused)
def _ranks_paused(state: JobState, event: ev.RanksPaused) -> JobState:
    assert state.elasticity.resize
    resize, step = (
        replace(state.elasticity.resize, paused=event),
        max(state.progress.step, event.step or 0),
    )
    state = replace(
        state,
        phase="placing",
        elasticity=replace(state.elasticity, resize=resize),
        progress=replace(state.progress, step=step),
    )
    return _with_generation(state, ended=event.time)


@_on(ev.SaveRequested)
def _save_requested(state: JobState, event: ev.SaveRequested) -> JobState:
    return _with_generation(state, saved=True)


@_on(ev.Resized)
def _resized(state: JobState, event: ev.Resized) -> JobState:
    setback = event.nodes < event.before and not event.asked
    return replace(
        state,
        elasticity=replace(
            state.elasticity,
            resize=None,
            resizes=(*state.elasticity.resizes, event)[-_RESIZES_REMEMBERED:],
            resize_count=state.elasticity.resize_count + 1,
            size=event.nodes,
            size_since=event.time if event.nodes != event.before else state.elasticity.size_since,
            urgent=state.elasticity.urgent
            and not setback
            and event.nodes != state.elasticity.requested_size,
        ),
    )


@_on(ev.GenerationStarted)
def _generation_started(state: JobState, event: ev.GenerationStarted) -> JobState:
    generation = Generation(event.generation, event.procs_per_node, event.time)
    unsaved = state.progress.failed_save and state.progress.failed_save.model_copy(
        update={"stage": None}
    )
    return replace(
        state,
        phase="resuming",
        generation=generation,
        progress=replace(state.progress, failed_save=unsaved),
    )


@_on(ev.WorkersStarted)
def _workers_started(state: JobState, event: ev.WorkersStarted) -> JobState:
    started = state.generation.started_nodes | {event.node}
    state = _with_generation(state, started_nodes=started, reports_steps=event.reports_steps)
    return _with_node(state, event.node, worker_pids=tuple(event.pids))


@_on(ev.StateRestored)
def _state_restored(state: JobState, event: ev.StateRestored) -> JobState:
    if event.own_loop:  # its workers keep nothing, and what it saves is its own affair
        return _with_generation(state, read_back=True, read_step=event.step)
    # A checkpoint that storage did not give back is damaged or gone.
    anew = event.rung in ("new", "storage")
    lost = anew and state.progress.checkpoint and state.progress.checkpoint.step > event.step
    if lost or (
        state.progress.start_from
        and state.progress.checkpoint
        and state.progress.checkpoint.step != event.step
    ):
        state = replace(state, progress=replace(state.progress, checkpoint=None))
    layout = ParallelLayout(
        data_size=state.world_size // event.ranks_per_batch,
        ranks_per_batch=event.ranks_per_batch,
        sharded=event.sharded,
    )
    # A run counts from where it resumes. Within a run, a step that is redone is not new.
    step = max(state.progress.step, event.step) if state.progress.has_state else event.step
    state = replace(
        state,
        progress=replace(state.progress, step=step, has_state=True, start_from=None),
    )
    state = replace(
        state,
        layout=layout,
        elasticity=replace(state.elasticity, batch=event.batch),
    )
    state = replace(state, progress=replace(state.progress, own_steps=False))
    trusted_from = event.generation if anew else state.progress.trusted_from
    state = replace(state, progress=replace(state.progress, trusted_from=trusted_from))
    if event.rung != "in-process":  # rank 0 has it by now
        state = replace(
            state, progress=replace(state.progress, holders=frozenset(state.members[:1]))
        )
    return _with_incident(_with_generation(state, restored=event), restored=event)


@_on(ev.StepsBegan)
def _steps_began(state: JobState, event: ev.StepsBegan) -> JobState:
    if not state.progress.sees_steps:
        state = replace(
            state,
            incidents=replace(state.incidents, restarts=0, quick_kills=0, crash=None),
            health=replace(state.health, evicted=()),
        )
        state = replace(
            state,
            progress=replace(state.progress, sees_steps=True),
            elasticity=replace(state.elasticity, first_batch=(len(state.members), event.samples)),
        )
    rung: ev.Rung = "storage" if event.step else "new"
    restored = ev.StateRestored(
        generation=event.generation, step=event.step, rung=rung, reason=event.reason, own_loop=True
    )
    state = replace(
        state, progress=replace(state.progress, step=max(event.reached, event.step), own_steps=True)
    )
    state = _with_generation(state, steps_began=event, restored=restored)
    return _with_incident(state, restored=restored, step=event.reached)


@_on(ev.SizePinned)
def _size_pinned(state: JobState, event: ev.SizePinned) -> JobState:
    return replace(state, elasticity=replace(state.elasticity, pinned_size=event.nodes))


@_on(ev.StepsFlowing)
def _steps_flowing(state: JobState, event: ev.StepsFlowing) -> JobState:
    if event.step is not None:
        state = replace(
            state,
            progress=replace(state.progress, step=event.step),
            incidents=replace(state.incidents, restarts=0, quick_kills=0, crash=None),
            health=replace(state.health, evicted=()),
        )
    state = _with_incident(state, healed=event.time)
    if (
        state.elasticity.resize
        and state.elasticity.resize.plan.pause
        and state.elasticity.resize.paused
    ):
        state = replace(state, elasticity=replace(state.elasticity, resize=None))
    if not state.elasticity.size:
        state = replace(
            state,
            elasticity=replace(state.elasticity, size=len(state.members), size_since=event.time),
        )
    state = replace(
        state,
        progress=replace(state.progress, holders=frozenset(state.members), donors=frozenset()),
    )
    return replace(
        state, phase="training", progress=replace(state.progress, flowing_since=event.time)
    )


@_on(ev.Recovered)
def _recovered(state: JobState, event: ev.Recovered) -> JobState:
    return replace(state, incidents=replace(state.incidents, current=None, last_recovered=event))


@_on(ev.WorkerFailed)
def _worker_failed(state: JobState, event: ev.WorkerFailed) -> JobState:
    if event.how in ("signal", "exit", "oom") and state.generation.procs_per_node == 1:
        state = replace(
            state, progress=replace(state.progress, holders=state.progress.holders - {event.node})
        )
    elif event.how == "hang" and state.generation.procs_per_node == 1:
        state = replace(
            state,
            progress=replace(
                state.progress,
                holders=state.progress.holders - set(map(state.node_of, event.ranks)),
            ),
        )
    elif event.how == "corruption":
        state = replace(
            state,
            progress=replace(
                state.progress, holders=frozenset(), trusted_from=event.generation + 1
            ),
        )
    return _with_sign(state, event)


@_on(ev.WorkerReturned)
def _worker_returned(state: JobState, event: ev.WorkerReturned) -> JobState:
    return _with_generation(state, returned=state.generation.returned | {event.rank})


@_on(ev.WorkersDismissed)
def _workers_dismissed(state: JobState, event: ev.WorkersDismissed) -> JobState:
    return _with_generation(state, dismissed=True)


@_on(ev.WorkerFinished)
def _worker_finished(state: JobState, event: ev.WorkerFinished) -> JobState:
    finished, ran_out = state.generation.finished, state.generation.ran_out
    return _with_generation(
        state, finished=finished | {event.rank}, ran_out=ran_out or event.guarded
    )


@_on(ev.GenerationEnded)
def _generation_ended(state: JobState, event: ev.GenerationEnded) -> JobState:
    state = replace(
        state,
        phase="detecting",
        progress=replace(state.progress, step=max(state.progress.step, event.step)),
        elasticity=replace(state.elasticity, resize=None),
    )
    if (
        state.progress.failed_save and state.progress.failed_save.stage == "retrying"
    ):  # its writer may be the one lost
        state = replace(
            state,
            progress=replace(
                state.progress,
                failed_save=state.progress.failed_save.model_copy(update={"stage": None}),
            ),
        )
    if state.incidents.current is None:
        sign = state.generation.signs[0]
        began = sign.time - sign.silent_seconds
        state = replace(
            state,
            incidents=replace(
                state.incidents,
                current=Incident(began, state.progress.step),
                count=state.incidents.count + 1,
            ),
        )
    return _with_generation(state, ended=event.time)


@_on(ev.Diagnosed)
def _diagnosed(state: JobState, event: ev.Diagnosed) -> JobState:
    if event.counted:
        state = replace(
            state,
            incidents=replace(state.incidents, restarts=state.incidents.restarts + 1, crash=event),
        )
    quick = event.cause == "worker_killed" and event.time < state.generation.began + _QUICK_SECONDS
    state = replace(
        state,
        incidents=replace(
            state.incidents, quick_kills=state.incidents.quick_kills + 1 if quick else 0
        ),
    )
    hangs = [
        one
        for one in state.generation.signs
        if isinstance(one, ev.WorkerFailed) and one.how == "hang"
    ]
    if event.cause == "hang":
        state = replace(
            state,
            health=replace(
                state.health, hangs=(*state.health.hangs, *hangs[:1])[-_VERDICTS_REMEMBERED:]
            ),
        )
    elif event.waived_step is not None and event.cause == "nonfinite":
        skipped = (*state.health.skipped_steps, event.waived_step)[-_VERDICTS_REMEMBERED:]
        state = replace(state, health=replace(state.health, dispute=None, skipped_steps=skipped))
    elif event.waived_step is not None:
        state = replace(state, health=replace(state.health, dispute=None, deterministic=False))
    state = replace(
        state, health=replace(state.health, dispute=event.dispute or state.health.dispute)
    )
    state = replace(
        state,
        health=replace(
            state.health,
            tiebreaker_requested=state.health.tiebreaker_requested or state.benched is not None,
        ),
    )
    if state.incidents.current and state.incidents.current.diagnosed is None:
        state = _with_incident(state, diagnosed=event.time)
    return _with_generation(replace(state, phase="placing"), diagnosis=event)


@_on(ev.CheckpointSaved)
def _checkpoint_saved(state: JobState, event: ev.CheckpointSaved) -> JobState:
    newest, restored = state.progress.checkpoint, state.generation.restored
    is_from_here = state.adapter.reports_steps and newest and newest.time > state.generation.began
    if is_from_here and newest and restored and event.step <= restored.step < newest.step:
        return state  # late word of a save from before this generation
    state = (
        replace(state, progress=replace(state.progress, start_from=None))
        if state.generation.read_back
        else state
    )
    unsaved = state.progress.failed_save
    if not (unsaved and unsaved.step > event.step and unsaved.time >= state.generation.began):
        unsaved = None
    # A script with its own loop numbers its saves as it likes.
    step = (
        state.progress.step if state.progress.sees_steps else max(state.progress.step, event.step)
    )
    return replace(
        state, progress=replace(state.progress, checkpoint=event, failed_save=unsaved, step=step)
    )


@_on(ev.CheckpointFailed)
def _checkpoint_failed(state: JobState, event: ev.CheckpointFailed) -> JobState:
    earlier = state.progress.failed_save
    if earlier and earlier.kept_in and earlier.step >= event.step and not event.kept_in:
        event = event.model_copy(update={"step": earlier.step, "kept_in": earlier.kept_in})
    return replace(state, progress=replace(state.progress, failed_save=event))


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
    return replace(
        state,
        phase="ended",
        ended=event,
        waiting=None,
        progress=replace(state.progress, step=event.step),
    )
