"""Asks the provider about its machines, and records what it warns of."""

import time
from collections import Counter
from functools import partial

from regrow.core import events as ev
from regrow.core import survey
from regrow.infra.controller import Controller
from regrow.infra.providers.base import ProviderError

_FAILURES_WORTH_A_WORD = 3


def keep_surveying(job: Controller, seconds: float) -> None:
    """A provider that does not answer says nothing against a node, however long that lasts."""
    failures, end = 0, None
    starved: Counter[int] = Counter()  # by the highest step at the time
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
            for detail in found.out_of_memory:
                earlier = starved[step := job.state.progress.step]
                starved[step] += 1
                job.decide(
                    partial(survey.after_starving, spec=job.spec, detail=detail, earlier=earlier)
                )
        if end:
            job.decide(partial(survey.stop_before, spec=job.spec, end=end, now=time.time()))
        job.wait_for(lambda state: state.closing, seconds)
