"""Polls the provider for the status of its machines, and records its warnings."""

import logging
import time
from collections import Counter
from functools import partial

from regrow.core.health import provider_status
from regrow.core.job import events as ev
from regrow.infra.controller.controller import Controller
from regrow.infra.providers.base import ProviderError

_FAILURES_BEFORE_NOTICE = 3

_LOG = logging.getLogger(__name__)


def monitor_provider(job: Controller, seconds: float) -> None:
    """Poll until the job closes. A provider that does not answer is never held against a node."""
    failures, end = 0, None
    oom_kills: Counter[int] = Counter()  # by the highest step at the time
    while not job.state.closing:
        try:
            found = job.provider.poll_status()
        except ProviderError as error:
            if (failures := failures + 1) == _FAILURES_BEFORE_NOTICE:
                job.record(
                    ev.Notice(reason=f"the nodes' status is unknown, and the job goes on: {error}")
                )
        else:
            _LOG.debug("the provider has %d findings about its machines", len(found.findings))
            ending = [found.end.detail] if found.end and found.end != end else []
            failures, end = 0, found.end
            for note in [*ending, *found.notes]:
                job.record(ev.Notice(reason=note))
            for finding in found.findings:
                job.decide(
                    partial(provider_status.event_for_finding, finding=finding, now=time.time())
                )
            for detail in found.out_of_memory:
                earlier = oom_kills[step := job.state.progress.step]
                oom_kills[step] += 1
                job.decide(
                    partial(
                        provider_status.after_out_of_memory,
                        spec=job.spec,
                        detail=detail,
                        earlier=earlier,
                    )
                )
        if end:
            job.decide(
                partial(
                    provider_status.stop_before_capacity_ends,
                    spec=job.spec,
                    end=end,
                    now=time.time(),
                )
            )
        job.wait_for(lambda state: state.closing, seconds)
