"""`regrow stop` and `regrow down`: stop jobs, their orphaned nodes and Regrow's servers."""

import contextlib
import sys
from pathlib import Path

import httpx

from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput, ServerError
from regrow.core.common.fields import is_s3
from regrow.core.common.text import printable
from regrow.core.common.units import count
from regrow.core.config.spec import JobSpec
from regrow.infra.cluster.submissions import withdraw
from regrow.infra.jobs import run_requests, specs, stopping
from regrow.infra.jobs.status import read_status
from regrow.infra.prefect import local_server, serving
from regrow.infra.providers.base import ProviderError
from regrow.infra.retraining.retrainer import Retrainer
from regrow.infra.state import live_progress
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.home import JobFolder
from regrow.infra.storage import factory
from regrow.infra.system import processes

_LAST_REPORT_SECONDS = 15.0

_SERVER_SECONDS = 2.0


def stop_job(name: str, *, force: bool) -> None:
    """Stop a job, or take it off the shared cluster's queue."""
    folder = JobFolder.existing(name)
    queued = withdraw(ClusterStore(), name, "`regrow stop` took it off the cluster's queue")
    if not _stop_all([folder], "`regrow stop`", force=force):
        idle = f"is not running: its state is {read_status(folder).state}"
        print(f"{name} {'is off the queue' if queued else idle}.")


def stop_everything(file: Path | None, *, force: bool) -> None:
    """Stop all of this home's jobs and servers, or only the job in `file`.

    That job's nodes are ended even if another home started them.
    """
    if file:
        _stop_job_from_file(file, force=force)
        return
    controllers = [
        processes.read_pid_file(one.controller_pid) for one in JobFolder.all() if one.running
    ]
    try:
        stopped = _stop_all(JobFolder.all(), "`regrow down`", force=force)
        if not force:  # controllers release their jobs first, and report to Prefect afterwards
            processes.wait_gone([one for one in controllers if one], _LAST_REPORT_SECONDS)
    finally:
        if served := serving.stop():
            print("`regrow serve` is stopped.")
        if own := local_server.stop_own():
            print("The Prefect server is stopped.")
    if not (stopped or served or own):
        print("Nothing was running.")


def _stop_job_from_file(file: Path, *, force: bool) -> None:
    spec = specs.from_file(file)
    jobs = [spec, *(Retrainer(spec, force=False).unfinished_jobs() if spec.retrain else [])]
    anything = _stop_all([JobFolder(job.name) for job in jobs], "`regrow down`", force=force)
    try:
        orphans = sum(stopping.end_all_nodes(job, force=force) for job in jobs)
    except ProviderError as error:
        sys.exit(printable(f"Error: {spec.name} may still hold nodes: {error}"))
    if orphans or not anything:
        print(f"{spec.name}: ended {count(orphans, 'node')} that had no controller.")


def _stop_all(folders: list[JobFolder], command: str, *, force: bool) -> bool:
    running = [folder for folder in folders if folder.running]
    for folder in running:
        stopping.request_stop(folder, f"{command} was run", force=force)
    anything, problems, without_controller = bool(running), [], []
    for folder in folders:
        if folder.unreleased.exists() and not force:
            print(f"{folder.name}: waiting for its nodes to save. --force skips that.", flush=True)
        try:
            orphans = stopping.wait_stopped(folder, force=force)
        except ProviderError as error:  # the other jobs must still be stopped
            problems.append(f"Error: {folder.name} may still hold nodes: {error}")
            continue
        if orphans or folder in running or len(folders) == 1:
            without_controller.append(folder)
        if orphans:
            anything = True
            print(f"{folder.name}: ended {count(orphans, 'node')} that had no controller.")
            problems += [] if force else _unsaved_progress(folder)
        elif folder in running:
            status = read_status(folder)
            line = f"{folder.name} {status.state}: {status.reason}"
            lost = run_requests.job_state(folder.name).progress.unsaved
            if status.state == "failed" and lost and not force:
                problems.append(line)
            else:
                print(printable(line))
    _close_dead_runs(without_controller, command)
    if problems:
        sys.exit(printable("\n".join(problems)))
    return anything


def _unsaved_progress(folder: JobFolder) -> list[str]:
    """Report steps that orphaned nodes failed to save, which only the checkpoint store can tell."""
    with contextlib.suppress(ValueError, OSError):
        spec = JobSpec.model_validate_json(folder.spec.read_bytes())
        readable = not spec.own_machines or is_s3(spec.checkpoints.path)
        if not (readable and run_requests.job_state(folder.name).adapter.keeps_state):
            return []
        source, reached = factory.locate(folder.name), live_progress.read(folder).step
        with source.explaining_errors():
            saved = max(source.checkpoints(), default=0)
        if saved < reached:
            newest = (
                f"its newest checkpoint is of step {saved}" if saved else "it has no checkpoint"
            )
            rescued = sorted(folder.output.glob(f"{layout.RESCUED}/step-*"))
            where = f" A later one is in {rescued[-1]}." if rescued else ""
            return [f"Error: {folder.name} had reached step {reached}, but {newest}.{where}"]
    return []


def _close_dead_runs(folders: list[JobFolder], command: str) -> None:
    """Close dead controllers' Prefect runs if the server is up. Else the job's next run does."""
    for folder in folders:
        with contextlib.suppress(BadInput, ServerError, httpx.HTTPError):
            job = run_requests.job_state(folder.name)
            if job.ended or folder.running or not (link := job.url or job.abandoned_url):
                continue
            api = local_server.users_api() or f"{link.partition('/v2/runs/')[0]}/api"
            if not local_server.is_reachable(api, _SERVER_SECONDS):
                return
            local_server.connect()
            # Prefect reads its settings as it is imported, which must therefore follow `connect`.
            from regrow.flows import dead_runs

            dead_runs.close_link(link, f"{dead_runs.DIED}, and {command} was run")
