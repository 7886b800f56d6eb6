"""Carries out the decisions about a generation of workers: starts, pauses, ends and saves it."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from regrow.core.common.units import format_seconds
from regrow.core.config.spec import JobSpec
from regrow.core.health import hangs
from regrow.core.job import events as ev
from regrow.core.job import grace_periods
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.recovery import decisions, generation_plan, pausing, takeover
from regrow.infra.controller.controller import Controller

# Before a restart, a script that handles SIGTERM gets this long. Its peers are gone by then.
RESTART_GRACE_SECONDS = 3.0
# At the end, idle workers get this long to run their exit handlers.
_EXIT_GRACE_SECONDS = 10.0
_OWN_LOOP_SAVE_SECONDS = 600.0

Replies = list[Future[msg.Reply]]


class CommandFailed(Exception):
    """A live agent could not carry out a command."""


def advance(
    job: Controller,
    decide: Callable[[JobState, JobSpec, float], ev.Event | None] = decisions.decide,
    *,
    until: Callable[[JobState], object],
) -> None:
    """Record and carry out each decision, until the state is as wanted or the job has ended.

    A stage that stays within one phase passes the part of `decisions.decide` for that phase.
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
    """Collect the reports that the nodes have kept, and finish the last controller's work."""
    replies = {
        node: job.call(node, msg.SyncReports()) for node in takeover.awaited_nodes(job.state)
    }
    # Steps can keep a node alive that never answers, and a stop must not wait for it.
    overdue = time.monotonic() + 2 * job.spec.recovery.heartbeat_timeout

    def is_over(state: JobState) -> bool:
        given_up = state.ended or (state.closing and time.monotonic() > overdue)
        return bool(given_up) or all(reply.done() for reply in replies.values())

    while not is_over(job.state):
        silent = {node for node, reply in replies.items() if not reply.done()}
        for node in sorted(silent - job.provider.running()):
            job.decide(partial(takeover.gone, node=node))
        job.wait_for(is_over, job.provider.poll_seconds)
    for node, command in takeover.commands_to_repeat(job.state):
        job.call(node, command)
    if all(reply.done() for reply in replies.values()):
        assign(job)  # or a stop would wait for ranks whose peers were never told to join
    if takeover.may_have_pending_save(job.state):
        _save_between_generations(job)


def call_members(job: Controller, command: msg.Command) -> Replies:
    """Send a command to every live node that has ranks."""
    return [job.call(node, command) for node in job.state.live_members()]


def collect(job: Controller, replies: Replies) -> list[msg.Reply]:
    """Wait for the replies, and raise if one is an error.

    A node that is lost meanwhile has none.
    """
    job.wait_for(lambda _: all(reply.done() for reply in replies))
    answers = _answered(replies)
    for answer in answers:
        if answer.error:
            raise CommandFailed(answer.error)
    return answers


def _answered(replies: Iterable[Future[msg.Reply]]) -> list[msg.Reply]:
    return [reply.result() for reply in replies if reply.done() and not reply.exception()]


def assign(job: Controller) -> None:
    """Give the generation a new c10d store, and its nodes their ranks. Safe to repeat."""
    state = job.state
    if (
        state.phase != "resuming" or state.generation.signs
    ):  # a lost member may never have connected
        return
    opening = job.call(
        state.members[0], msg.OpenStore(purpose=f"generation {state.generation.number}")
    )
    for opened in collect(job, [opening]):
        assert opened.store
        output = str(job.folder.output)
        plan = generation_plan.plan_for(
            state, job.spec, opened.store, output, job.retraining, job.agents.snapshot_addresses
        )
        replies = job.agents.assign(plan, state.members)
        # A frozen node must not keep the others from being told of the next fault.
        job.wait_for(lambda now: now.generation.signs or all(one.done() for one in replies))  # noqa: B023
        collect(job, [reply for reply in replies if reply.done()])


def pause(job: Controller) -> None:
    """Stop all ranks at the same step, for a planned resize or a pause. Safe to repeat."""
    _refuse_lossy_pause(job)
    state = job.state
    if not state.pausing:
        return
    # A step takes as long as it takes. A node that cannot wait for its end is simply lost.
    keeps_state = state.adapter.keeps_state
    grace = math.inf if keeps_state else grace_periods.grace_seconds(state, job.spec)
    deadline = time.monotonic() + grace
    if keeps_state:
        replies = [
            job.call(node, msg.Pause(final=False, flush=state.nodes[node].warning is not None))
            for node in state.members
        ]
    else:
        replies = call_members(job, msg.SaveAndExit())

    def is_cancelled(now: JobState) -> bool:
        return now.closing or not now.pausing

    def all_done() -> bool:
        return all(reply.done() for reply in replies)

    advance(job, until=lambda now: is_cancelled(now) or all_done() or time.monotonic() > deadline)
    if not (is_cancelled(job.state) or all_done()):
        reason = f"the script did not exit within {format_seconds(grace)}, so it is killed"
        job.record(ev.Notice(reason=reason))
        collect(job, call_members(job, msg.Halt(grace_seconds=0)))
    keeps_nodes = state.elasticity.resize and state.elasticity.resize.plan.nodes > len(
        state.members
    )
    if not (keeps_state or keeps_nodes or is_cancelled(job.state)):
        _save_own_loop(job, last=False)
    held = _held(_answered(replies)).values()
    paused = ev.RanksPaused(generation=state.generation.number, step=max(held, default=None))

    def if_clean(now: JobState) -> ev.Event | None:
        return None if is_cancelled(now) or now.generation.signs or now.is_finishing else paused

    if not job.decide(if_clean):
        advance(job, until=is_cancelled)


def _refuse_lossy_pause(job: Controller) -> None:
    """Call off a pause that would lose steps, as the script would not save when signalled."""

    def is_due(state: JobState) -> bool:
        is_pause = state.pausing and state.elasticity.resize and state.elasticity.resize.plan.pause
        return bool(is_pause) and not state.adapter.keeps_state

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
    def can_continue(state: JobState) -> bool:
        found = decisions.decide(state, job.spec, time.time())
        return isinstance(found, ev.NodesPlaced) and not state.progress.holders.isdisjoint(
            found.members
        )

    def wait(replies: Replies) -> list[msg.Reply]:
        job.wait_for(
            lambda state: (
                state.closing or all(one.done() for one in replies) or can_continue(state)
            ),
            deadline - time.monotonic(),
        )
        return _answered(replies)

    deadline = time.monotonic() + grace_periods.stop_seconds(job.state, job.spec)
    _save(job, msg.Pause(final=False), wait)


def _save(job: Controller, command: msg.Pause, wait: Callable[[Replies], list[msg.Reply]]) -> None:
    """Ask which step each rank holds, and have the ranks with the newest try in turn to save it."""
    nodes = job.state.live_members()
    replies = [job.call(node, command) for node in nodes]
    held = _held(wait(replies))
    # A node may have been given other ranks since its workers had these.
    nodes_by_rank = {
        rank: node
        for node, reply in zip(nodes, replies, strict=True)
        for rank in _held(_answered([reply]))
    }
    for rank in decisions.ranks_to_save(job.state, held):
        lost = job.state.progress.unsaved
        rescued = lost and lost.kept_in and lost.step >= held[rank]
        if rank in decisions.ranks_to_save(job.state, held) and not rescued:  # by an earlier rank
            saving = job.call(nodes_by_rank[rank], _save_command(job, rank, last=command.final))
            wait([saving])
            if not saving.done():
                return


def _save_own_loop(job: Controller, *, last: bool) -> None:
    """Store the last snapshots of a script that is not entered again, which are in memory."""
    state = job.state
    if not state.adapter.reentrant and state.generation.number >= state.first_generation:
        command = _save_command(job, 0, last=last)
        replies = [job.call(node, command) for node in state.live_members()[:1]]
        job.wait_for(
            lambda now: _forced(now) or all(reply.done() for reply in replies),
            max(grace_periods.stop_seconds(state, job.spec), _OWN_LOOP_SAVE_SECONDS),
        )


def _save_command(job: Controller, rank: int, *, last: bool) -> msg.Save:
    state = job.state
    return msg.Save(
        rank=rank,
        saved_step=state.progress.saved_step,
        own_loop=not state.adapter.reentrant,
        final=last,
        retry=not _has_given_up(state),
        snapshot_addresses=[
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
    """Save the final checkpoint, and end every worker."""
    timeout = grace_periods.stop_seconds(job.state, job.spec)
    if job.state.progress.has_state:
        deadline = time.monotonic() + timeout
        _save(job, msg.Pause(), lambda replies: _await(job, replies, deadline))
        if time.monotonic() > deadline:
            _record_save_timeout(job, timeout)
    if job.state.adapter.keeps_state:
        timeout = _EXIT_GRACE_SECONDS
    elif job.state.fatal_diagnosis:
        timeout = RESTART_GRACE_SECONDS
    _halt(job, timeout)
    if not (_forced(job.state) or job.state.ended or _has_given_up(job.state)):
        _save_own_loop(job, last=True)


def _record_save_timeout(job: Controller, timeout: float) -> None:
    """Record a save that has timed out, since a store that hangs reports no failure."""
    state, step = job.state, job.meter.latest.step
    if not (state.ended or state.progress.unsaved) and step > state.progress.saved_step:
        error = f"no checkpoint within {format_seconds(timeout)} (recovery.stop_timeout)"
        job.record(ev.CheckpointFailed(step=step, error=error, stage="given_up"))


def _halt(job: Controller, grace_seconds: float) -> None:
    intact = job.state.running and not job.state.generation.signs
    command = msg.Halt(grace_seconds=grace_seconds, final=True, save_first=intact)
    replies = [job.call(node.id, command) for node in job.state.nodes_with("admitted")]
    job.wait_for(lambda state: _forced(state) or all(reply.done() for reply in replies))


def _await(job: Controller, replies: Replies, deadline: float) -> list[msg.Reply]:
    """Wait for replies while handling faults, or a rank that waits for a dead one would block."""

    def is_over(state: JobState) -> bool:
        if _forced(state):
            return True
        # A dismissed worker takes no commands, and may still be saving the result.
        awaited = state.awaited_save
        if awaited and time.time() < awaited.time + decisions.final_save_seconds(state, job.spec):
            return False
        return time.monotonic() > deadline or all(reply.done() for reply in replies)

    advance(job, until=is_over)
    return _answered(replies)


def _forced(state: JobState) -> bool:
    return bool(state.stop and state.stop.force)
