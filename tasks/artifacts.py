"""Keeps a run's artifacts current: its progress, its incidents, and its timeline with a summary."""

import contextlib
import time
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.runtime import flow_run

from regrow.core.common.text import markdown_text
from regrow.core.job.state import JobState
from regrow.infra.analysis import overview
from regrow.infra.controller.controller import Controller

_POLL_SECONDS = 1.0
_UPDATE_SECONDS = 15.0
# The share of a core that updating a large job's artifacts may use.
_BUDGET = 0.01
_TIMEOUT_SECONDS = 10.0


def keep_current(job: Controller) -> None:
    """Update the artifacts until the job closes, but not during a recovery.

    Run it in its own thread.
    """
    artifacts, due, shown = _Artifacts(job), 0.0, None
    with get_client(httpx_settings={"timeout": _TIMEOUT_SECONDS}, sync_client=True) as client:
        while True:
            over = job.closed.wait(_POLL_SECONDS)
            milestones = _milestones(job.state)
            if over or (job.state.is_steady and (milestones != shown or time.monotonic() > due)):
                began, shown = time.thread_time(), milestones
                with contextlib.suppress(Exception):  # the job does not need the server
                    artifacts.update(client)
                cost = time.thread_time() - began + artifacts.child_cpu_seconds
                due = time.monotonic() + max(_UPDATE_SECONDS, cost / _BUDGET)
            if over:
                return


def _milestones(state: JobState) -> object:
    return (
        state.phase,
        state.incidents.count,
        state.incidents.last_recovered,
        state.elasticity.resize_count,
        state.waiting,
    )


class _Artifacts:
    def __init__(self, job: Controller) -> None:
        self._job = job
        self._source = overview.OverviewSource(job.folder)
        self.child_cpu_seconds = 0.0  # of a core, for the last update
        self._posted: dict[str, tuple[UUID, object]] = {}

    def update(self, client: SyncPrefectClient) -> None:
        now, name = self._source.read(), markdown_text(self._job.spec.name)
        self.child_cpu_seconds = now.cpu_seconds
        self._post(client, "progress", f"{name}: {now.headline}", now.percent)
        self._post(client, "table", f"{name}: incidents", now.incidents)
        self._post(client, "markdown", f"{name}: timeline and goodput", now.page)

    def _post(self, client: SyncPrefectClient, kind: str, description: str, data: Any) -> None:
        known, before = self._posted.get(kind, (None, None))
        if known is None:
            run = UUID(str(flow_run.id))
            new = ArtifactCreate(type=kind, description=description, data=data, flow_run_id=run)
            known = client.create_artifact(new).id
        elif before != (description, data):
            # `update_artifact` would also queue an event with all the data, and hold it for a time.
            changes = {"description": description, "data": data}
            client.request("PATCH", "/artifacts/{id}", path_params={"id": known}, json=changes)
        self._posted[kind] = known, (description, data)
