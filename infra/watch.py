"""Asks the provider about its machines, and takes out of the job those that it warns of."""

import time
from concurrent.futures import Future
from functools import partial

from regrow.core import events as ev
from regrow.core import messages as msg
from regrow.core import recovery, survey
from regrow.core.state import Node
from regrow.infra.controller import Controller
from regrow.infra.generations import RESTART_GRACE_SECONDS
from regrow.infra.providers.base import ProviderError

_FAILURES_WORTH_A_WORD = 3


def keep_surveying(job: Controller, seconds: float) -> None:
    """A provider that does not answer says nothing against a node, however long that lasts."""
    failures, end = 0, None
    while not job.state.closing:
        try:
            found = job.provider.survey()
        except ProviderError as error:
            if (failures := failures + 1) == _FAILURES_WORTH_A_WORD:
                job.record(
                    ev.Notice(reason=f"the nodes' status is unknown, and the job goes on: {error}")
                )
        else:
            news = [found.end.detail] if found.end and found.end != end else []
            failures, end = 0, found.end
            for note in [*news, *found.notes]:
                job.record(ev.Notice(reason=note))
            for finding in found.findings:
                job.decide(partial(survey.judge, finding=finding, now=time.time()))
        if end:
            job.decide(partial(survey.stop_before, spec=job.spec, end=end, now=time.time()))
        job.wait_for(lambda state: state.closing, seconds)


def retire(job: Controller) -> None:
    """The ranks leave the loop at the end of a step, so a spare takes over with none lost."""
    if not (node := survey.to_retire(job.state)):
        return
    assert node.warning
    if node.id in job.state.members and job.state.has_state:
        _hand_over(job, node)
    if job.state.closing or (node.id in job.state.members and job.state.generation.dismissed):
        return
    job.evict(ev.NodeLost(node=node.id, how="retired", reason=node.warning.reason))
    job.call(node.id, msg.Halt(grace_seconds=RESTART_GRACE_SECONDS))


def _hand_over(job: Controller, node: Node) -> None:
    def wait(reply: Future[msg.Reply]) -> None:
        seconds = recovery.stop_seconds(job.state, job.spec)
        job.wait_for(lambda state: reply.done() or state.closing or state.generation.signs, seconds)

    wait(job.call(node.id, msg.Pause()))
    if job.state.members == (node.id,):  # no peer has the state
        wait(job.call(node.id, msg.Save(rank=0, published=job.published)))
