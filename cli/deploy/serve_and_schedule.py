"""`regrow serve`, `schedule`, `unschedule`, `send` and `retrain`.

Prefect reads its settings as it is imported, so the flows are imported after the server is known.
"""

import sys
from pathlib import Path
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.spec import JobSpec
from regrow.infra.jobs import specs
from regrow.infra.prefect import local_server, serving
from regrow.infra.retraining.retrainer import require_section
from regrow.infra.state.home import JobFolder, is_locked, serve_lock

_NO_WORKER = (
    f"No worker is online for the pool {serving.POOL}. Nothing runs until `regrow serve` is up."
)


def serve_deployments(port: int | None) -> None:
    """Create the deployments, and keep a Prefect worker running for them."""
    own = not local_server.users_api()
    if port and not own:
        raise BadInput(
            "--port is for Regrow's own server, and PREFECT_API_URL names another. Drop one."
        )
    local_server.require_users_server()
    with serving.holding_serve_lock():
        api = local_server.connect(port)
        from regrow.flows import deployments

        with deployments.server() as client:
            deployments.set_up(client)
        print(
            f"Prefect UI: {local_server.ui_of(api)}/v2/deployments\n"
            f"The deployments train and retrain are served from the work pool {serving.POOL}. "
            "Ctrl-C saves and stops their jobs.",
            flush=True,
        )
        serving.keep_worker(own_server=own)
    if own and not any(folder.running for folder in JobFolder.all()):
        local_server.stop_own()


def schedule_retraining(file: Path, cron: str, timezone: str | None, *, send: bool) -> None:
    """Create a deployment that retrains a job on a cron schedule."""
    spec = specs.from_file(file)
    require_section(spec)
    _refuse_reserved_name(spec.name)
    ui = local_server.ui_of(_persistent_server())
    from regrow.flows import deployments

    when = deployments.cron_schedule(cron, timezone)
    data = spec.retrain.data if spec.retrain else ""
    if not (send or is_s3(data) or Path(data).exists()):
        print(f"Warning: retrain.data: {data} does not exist yet.", file=sys.stderr)
    job_file = _upload(spec) if send else str(file.absolute())
    with deployments.server() as client:
        made = deployments.schedule(client, spec.name, job_file, when)
        print(
            f"{spec.name} is retrained at {cron!r} ({when.timezone}).\n"
            f"Prefect deployment: {ui}/v2/deployments/deployment/{made}"
        )
        if not deployments.has_worker(client):
            print(_NO_WORKER, file=sys.stderr)


def unschedule_retraining(name: str) -> None:
    """Delete a job's retraining deployment."""
    _refuse_reserved_name(name)
    local_server.require_users_server()
    local_server.connect()
    from regrow.flows import deployments

    with deployments.server() as client:
        deployments.unschedule(client, name)
    print(f"{name} is no longer scheduled. A run that has begun goes on, and its models stay.")


def send_job(spec: JobSpec, parameters: dict[str, Any]) -> None:
    """Upload a job to the controller host, start its flow run, and wait until that begins."""
    _persistent_server()
    job_file = _upload(spec)
    from regrow.cli.deploy.retrain import report_outcome
    from regrow.flows import deployments
    from regrow.flows.run_sync import run_link

    with deployments.server() as client:
        run_id = deployments.start_training(client, spec.name, {"job_file": job_file, **parameters})
        print(f"{spec.name} is uploaded. Prefect run: {run_link(str(run_id))}", flush=True)
        if not deployments.has_worker(client):
            print(_NO_WORKER, file=sys.stderr)
            return
        state = deployments.wait_until_begun(client, run_id).state
    if state and state.is_final():
        sys.exit(report_outcome(state))
    print("It has started. Cancel it in the Prefect UI to save and stop.")


def retrain_now(file: Path, *, force: bool) -> None:
    """Connect to Prefect, and run the retraining flow in this process."""
    require_section(specs.from_file(file))
    local_server.require_users_server()
    api = local_server.connect()
    from regrow.cli.deploy.retrain import run_retraining_flow

    run_retraining_flow(file, api, force=force)


def _refuse_reserved_name(name: str) -> None:
    if name == "retrain":
        raise BadInput(
            "The name `retrain` belongs to the deployment for all jobs. Give this job a `name`."
        )


def _upload(spec: JobSpec) -> str:
    from regrow.infra.jobs import sending

    return sending.send(spec)


def _persistent_server() -> str:
    """Connect to a server that stays up. That of `regrow run` has no worker, and exits if idle."""
    local_server.require_users_server()
    if not (local_server.users_api() or is_locked(serve_lock())):
        raise BadInput(
            "There is no lasting Prefect server. Start one with `regrow serve`, or set "
            "PREFECT_API_URL to one, such as a controller host's."
        )
    return local_server.connect()
