"""Regrow's deployments on a Prefect server, made with no checkout and no prefect.yaml."""

import contextlib
import time
import zoneinfo
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import LogFilter, LogFilterFlowRunId
from prefect.client.schemas.objects import FlowRun
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from regrow.core.common.errors import BadInput
from regrow.flows.govern import govern_cluster
from regrow.flows.retrain import retrain_job
from regrow.flows.train import train_job
from regrow.infra.prefect.serving import POOL

_POLL_SECONDS = 0.5


@contextmanager
def server() -> Iterator[SyncPrefectClient]:
    """Yield a Prefect client, and turn the server's errors into `BadInput`."""
    try:
        with get_client(sync_client=True) as client:
            yield client
    except (httpx.HTTPError, DeploymentApplyError) as error:
        problem = str(error).partition("\n")[0]
        raise BadInput(f"The Prefect server refused: {problem}. Check its URL and key.") from None


def set_up(client: SyncPrefectClient) -> None:
    """Create the work pool and the three deployments, leaving those that exist as they are."""
    template = ProcessWorker.get_default_base_job_template()
    with contextlib.suppress(ObjectAlreadyExists):
        client.create_work_pool(
            WorkPoolCreate(name=POOL, type="process", base_job_template=template)
        )
    for flow in (train_job, retrain_job, govern_cluster):
        if not _find(client, flow, flow.name):
            _deploy(flow, flow.name)


def cron_schedule(cron: str, timezone: str | None) -> Schedule:
    """Check `--cron` and `--timezone`, and return their schedule."""
    try:
        Cron(cron)
    except ValueError:
        raise BadInput(
            f"--cron {cron!r}: that is not a cron expression. Give minute, hour, day, month and "
            'weekday, in quotes: "0 3 * * *" is 03:00 every day.'
        ) from None
    if timezone and timezone not in zoneinfo.available_timezones():
        raise BadInput(f"--timezone {timezone!r}: there is no such zone. Name one like Asia/Tokyo.")
    return Cron(cron, timezone=timezone or "UTC")


def schedule(client: SyncPrefectClient, name: str, job_file: str, when: Schedule) -> UUID:
    """Create a deployment that retrains a job on a schedule, and return its id."""
    set_up(client)
    return _deploy(retrain_job, name, schedule=when, parameters={"job_file": job_file})


def unschedule(client: SyncPrefectClient, name: str) -> None:
    """Delete a scheduled retraining."""
    if not (deployment := _find(client, retrain_job, name)):
        names = [
            one.name
            for one in client.read_deployments()
            if one.schedules and one.work_pool_name == POOL
        ]
        known = f"These are: {', '.join(names)}." if names else "None is."
        raise BadInput(f"No retraining named {name!r} is scheduled. {known}")
    client.delete_deployment(deployment)


def start_training(client: SyncPrefectClient, name: str, parameters: dict[str, Any]) -> UUID:
    """Create a run of the `train` deployment, and return its id."""
    set_up(client)
    deployment = _find(client, train_job, train_job.name)
    assert deployment
    return client.create_flow_run_from_deployment(deployment, parameters=parameters, name=name).id


def has_worker(client: SyncPrefectClient) -> bool:
    """Return whether a Prefect worker is online in Regrow's work pool."""
    return any(one.status.value == "ONLINE" for one in client.read_workers_for_work_pool(POOL))


def wait_until_begun(client: SyncPrefectClient, run_id: UUID) -> FlowRun:
    """Wait until a flow run has logged its job's start, or has ended as a refused job does."""
    of_the_run = LogFilter(flow_run_id=LogFilterFlowRunId(any_=[run_id]))
    while True:
        run = client.read_flow_run(run_id)
        begun = any(log.message.startswith("job ") for log in client.read_logs(of_the_run))
        if begun or (run.state and run.state.is_final()):
            return run
        time.sleep(_POLL_SECONDS)


def _find(client: SyncPrefectClient, flow: Flow[..., Any], name: str) -> UUID | None:
    with contextlib.suppress(ObjectNotFound, ValueError):
        return client.read_deployment_by_name(f"{flow.name}/{name}").id
    return None


def _deploy(flow: Flow[..., Any], name: str, **settings: Any) -> UUID:
    deployment = RunnerDeployment.from_flow(
        flow, name, work_pool_name=POOL, entrypoint_type=EntrypointType.MODULE_PATH, **settings
    )
    made: UUID = deployment.apply()  # type: ignore[assignment]
    return made
