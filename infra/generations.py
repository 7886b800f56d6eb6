"""Carrying out the decisions about a generation: start, pause, end and save it."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from regrow.core import events as ev
from regrow.core import hangs, launch, leaving, pausing, recovery, succession
from regrow.core import messages as msg
from regrow.core.spec import JobSpec
from regrow.core.state import JobState
from regrow.core.units import format_seconds
from regrow.infra.controller import Controller

# Before a restart, a script that handles SIGTERM gets this long. Its peers are gone by then.
RESTART_GRACE_SECONDS = 3.0
# At the end, workers that wait for orders get this long to run their exit handlers.
_EXIT_GRACE_SECONDS = 10.0
_OWN_LOOP_SAVE_SECONDS = 600.0

Replies = list[Future[msg.Reply]]


class OrderFailed(Exception):
    """A live agent could not do what it was told."""


def advance(
    job: Controller,
    decide: Callable[[JobState, JobSpec, float], ev.Event | None] = recovery.decide,
    *,
    until: Callable[[JobState], object],
) -> None:
    """Record and carry out each decision, until the state is as wanted or the job has ended.

    A stage that stays within one phase passes the part of `recovery.decide` for that phase.
    """

    def is_over(state: JobState) -> bool:
        return bool(until(state) or state.ended)

    def rule(state: JobState) -> ev.Event | None:
        return None if is_over(state) else decide(state, job.spec, time.time())

    while not is_over(job.state):
        match job.decide(rule):
            case ev.GenerationStarted():
                assign(job)
            case ev.GenerationEnded(generation=number):
                call_members(job, msg.Interrupt(generation=number, kill=hangs.to_kill(job.state)))
            case ev.WorkersDismissed():
                call_members(job, msg.Dismiss())
            case ev.SaveRequested() if job.state.running:
                _save_own_loop(job, last=True)
            case ev.SaveRequested():
                _save_between_generations(job)
            case None:
                job.wait_for(lambda state: is_over(state) or rule(state))


def take_over(job: Controller) -> None:
    """Hear what the nodes have to tell, and finish what the last controller had begun."""
    replies = {node: job.call(node, msg.RollCall()) for node in succession.awaited(job.state)}
    # Steps can vouch for a node that never answers, and a stop must not wait for it.
    overdue = time.monotonic() + 2 * job.spec.recovery.heartbeat_timeout

    def is_over(state: JobState) -> bool:
        given_up = state.ended or (state.closing and time.monotonic() > overdue)
        return bool(given_up) or all(reply.done() for reply in replies.values())

    while not is_over(job.state):
        silent = {node for node, reply in replies.items() if not reply.done()}
        for node in sorted(silent - job.provider.running()):
            job.decide(partial(succession.gone, node=node))
        job.wait_for(is_over, job.provider.poll_seconds)
    for node, order in succession.orders_to_repeat(job.state):
        job.call(node, order)
    if all(reply.done() for reply in replies.values()):
        assign(job)  # or a stop would wait for ranks whose peers were never told to join
    if succession.may_owe_a_save(job.state):
        _save_between_generations(job)


def call_members(job: Controller, order: msg.Order) -> Replies:
    return [job.call(node, order) for node in job.state.live_members()]


def collect(job: Controller, replies: Replies) -> list[msg.Reply]:
    """A node that is lost meanwhile has no reply. That is in the state, and no error here."""
    job.wait_for(lambda _: all(reply.done() for reply in replies))
    answers = _answered(replies)
    for answer in answers:
        if answer.error:
            raise OrderFailed(answer.error)
    return answers


def _answered(replies: Iterable[Future[msg.Reply]]) -> list[msg.Reply]:
    return [reply.result() for reply in replies if reply.done() and not reply.exception()]


def assign(job: Controller) -> None:
    """Give the generation a fresh store and its nodes their ranks. Safe to repeat."""
    state = job.state
    if state.phase != "resuming" or state.generation.signs:  # a lost member may never have dialled
        return
    opening = job.call(
        state.members[0], msg.OpenStore(purpose=f"generation {state.generation.number}")
    )
    for opened in collect(job, [opening]):
        assert opened.store
        output = str(job.folder.output)
        plan = launch.plan_for(
            state, job.spec, opened.store, output, job.retraining, job.agents.snapshot_addresses
        )
        replies = job.agents.assign(plan, state.members)
        # A node that has frozen must not keep the others from hearing of the next fault.
        job.wait_for(lambda now: now.generation.signs or all(one.done() for one in replies))  # noqa: B023
        collect(job, [reply for reply in replies if reply.done()])


def pause(job: Controller) -> None:
    """Have the ranks leave off together for a planned resize. Safe to repeat."""
    _refuse_lossy_pause(job)
    state = job.state
    if not state.pausing:
        return
    # A step takes as long as it takes. A node that cannot wait for its end is simply lost.
    grace = math.inf if state.adapter.reentrant else leaving.grace_seconds(state, job.spec)
    deadline = time.monotonic() + grace
    if state.adapter.reentrant:
        replies = [
            job.call(node, msg.Pause(final=False, flush=state.nodes[node].warning is not None))
            for node in state.members
        ]
    else:
        replies = call_members(job, msg.Recall())

    def is_off(now: JobState) -> bool:
        return now.closing or not now.pausing

    def all_done() -> bool:
        return all(reply.done() for reply in replies)

    advance(job, until=lambda now: is_off(now) or all_done() or time.monotonic() > deadline)
    if not (is_off(job.state) or all_done()):
        reason = f"the script did not exit within {format_seconds(grace)}, so it is killed"
        job.record(ev.Notice(reason=reason))
        collect(job, call_members(job, msg.Halt(grace_seconds=0)))
    stays = state.elasticity.resize and state.elasticity.resize.plan.nodes > len(state.members)
    if not (stays or is_off(job.state)):
        _save_own_loop(job, last=False)
    held = _held(_answered(replies)).values()
    paused = ev.RanksPaused(generation=state.generation.number, step=max(held, default=None))

    def if_clean(now: JobState) -> ev.Event | None:
        return None if is_off(now) or now.generation.signs or now.is_finishing else paused

    if not job.decide(if_clean):
        advance(job, until=is_off)


def _refuse_lossy_pause(job: Controller) -> None:
    def is_due(state: JobState) -> bool:
        is_pause = state.pausing and state.elasticity.resize and state.elasticity.resize.plan.pause
        return bool(is_pause) and not state.adapter.reentrant

    if not is_due(job.state):
        return
    replies = call_members(job, msg.AskIfListening())
    advance(job, until=lambda now: now.closing or not is_due(now) or all(map(Future.done, replies)))
    answers = _answered(replies)
    if is_due(job.state) and not (answers and all(one.listening for one in answers)):
        job.record(ev.Notice(reason=pausing.REFUSED))
        job.record(ev.PauseEnded(reason="the pause is refused"))
        job.decide(
            lambda now: ev.ResizeCancelled(reason="training goes on") if is_due(now) else None
        )


def _save_between_generations(job: Controller) -> None:
    def can_go_on(state: JobState) -> bool:
        found = recovery.decide(state, job.spec, time.time())
        return isinstance(found, ev.NodesPlaced) and not state.progress.holders.isdisjoint(
            found.members
        )

    def wait(replies: Replies) -> list[msg.Reply]:
        job.wait_for(
            lambda state: state.closing or all(one.done() for one in replies) or can_go_on(state),
            deadline - time.monotonic(),
        )
        return _answered(replies)

    deadline = time.monotonic() + leaving.stop_seconds(job.state, job.spec)
    _save(job, msg.Pause(final=False), wait)


def _save(job: Controller, order: msg.Pause, wait: Callable[[Replies], list[msg.Reply]]) -> None:
    nodes = job.state.live_members()
    replies = [job.call(node, order) for node in nodes]
    held = _held(wait(replies))
    # A node may have been placed anew since its workers had these ranks.
    places = {
        rank: node
        for node, reply in zip(nodes, replies, strict=True)
        for rank in _held(_answered([reply]))
    }
    for rank in recovery.savers(job.state, held):
        lost = job.state.progress.unsaved
        rescued = lost and lost.kept_in and lost.step >= held[rank]
        if rank in recovery.savers(job.state, held) and not rescued:  # by no earlier one
            saving = job.call(places[rank], _save_order(job, rank, last=order.final))
            wait([saving])
            if not saving.done():
                return


def _save_own_loop(job: Controller, *, last: bool) -> None:
    """Its last `regrow.storage_writer` save may be only in memory, on nodes that are going."""
    state = job.state
    if not state.adapter.reentrant and state.generation.number >= state.first_generation:
        order = _save_order(job, 0, last=last)
        replies = [job.call(node, order) for node in state.live_members()[:1]]
        job.wait_for(
            lambda now: _forced(now) or all(reply.done() for reply in replies),
            max(leaving.stop_seconds(state, job.spec), _OWN_LOOP_SAVE_SECONDS),
        )


def _save_order(job: Controller, rank: int, *, last: bool) -> msg.Save:
    state = job.state
    return msg.Save(
        rank=rank,
        saved_step=state.progress.saved_step,
        own_loop=not state.adapter.reentrant,
        last=last,
        patient=not _has_given_up(state),
        vaults=[
            job.agents.snapshot_addresses[node]
            for node in state.live_members() + state.live_donors()
        ],
    )


def _has_given_up(state: JobState) -> bool:
    lost = state.progress.unsaved
    return lost is not None and lost.stage == "given_up"


def _held(replies: list[msg.Reply]) -> dict[int, int]:
    return {rank: step for reply in replies for rank, step in reply.held.items()}


def save_and_halt(job: Controller) -> None:
    patience = leaving.stop_seconds(job.state, job.spec)
    if job.state.progress.has_state:
        deadline = time.monotonic() + patience
        _save(job, msg.Pause(), lambda replies: _await(job, replies, deadline))
        if time.monotonic() > deadline:
            _note_overdue(job, patience)
    if job.state.adapter.reentrant:
        patience = _EXIT_GRACE_SECONDS
    elif job.state.verdict:
        patience = RESTART_GRACE_SECONDS
    _halt(job, patience)
    if not (_forced(job.state) or job.state.ended or _has_given_up(job.state)):
        _save_own_loop(job, last=True)


def _note_overdue(job: Controller, patience: float) -> None:
    """A store that hangs reports no failure, and the steps are lost all the same."""
    state, step = job.state, job.meter.latest.step
    if not (state.ended or state.progress.unsaved) and step > state.progress.saved_step:
        error = f"no checkpoint within {format_seconds(patience)} (recovery.stop_timeout)"
        job.record(ev.CheckpointFailed(step=step, error=error, stage="given_up"))


def _halt(job: Controller, grace_seconds: float) -> None:
    whole = job.state.running and not job.state.generation.signs
    order = msg.Halt(grace_seconds=grace_seconds, final=True, recall=whole)
    replies = [job.call(node.id, order) for node in job.state.having("admitted")]
    job.wait_for(lambda state: _forced(state) or all(reply.done() for reply in replies))


def _await(job: Controller, replies: Replies, deadline: float) -> list[msg.Reply]:
    """Faults are acted on meanwhile, or a rank that waits for a dead one would never reply."""

    def is_over(state: JobState) -> bool:
        if _forced(state):
            return True
        # A worker that has been dismissed takes no orders, and may still be saving the result.
        awaited = state.awaited_save
        if awaited and time.time() < awaited.time + recovery.save_seconds(state, job.spec):
            return False
        return time.monotonic() > deadline or all(reply.done() for reply in replies)

    advance(job, until=is_over)
    return _answered(replies)


def _forced(state: JobState) -> bool:
    return bool(state.stop and state.stop.force)
