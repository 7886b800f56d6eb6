"""Opens a job: locks its name, and takes over, resumes, archives or refuses its earlier run."""

import contextlib
import os
import shlex
import time
import uuid
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import BinaryIO

from regrow.core.checkpoint import layout
from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.common.units import count
from regrow.core.config.command import recipe_in, same_command
from regrow.core.config.recipe_spec import differences
from regrow.core.config.spec import JobSpec
from regrow.core.job import events as ev
from regrow.core.job.fold import apply, fold
from regrow.core.job.state import JobState
from regrow.core.protocol.messages import RetrainingOptions
from regrow.core.recovery.takeover import taking_over
from regrow.core.reproducibility import file_checksums
from regrow.infra.jobs import specs, takeover
from regrow.infra.providers import lookup
from regrow.infra.providers.base import ProviderError
from regrow.infra.state import inputs, journal, live_progress
from regrow.infra.state.home import (
    JobFolder,
    home,
    make_folder,
    replace_file,
    sent_jobs_folder,
    take_lock,
)
from regrow.infra.state.identity import LeaderRecord
from regrow.infra.storage import ownership
from regrow.infra.storage.checkpoint_store import CheckpointStore, StoreContents
from regrow.infra.storage.factory import job_checkpoint_store, open_checkpoint_store
from regrow.infra.storage.folder_checkpoints import FolderCheckpointStore, prune_runs

# `regrow status` holds the lock for an instant to test it, and a job that just ended for longer.
_LOCK_TIMEOUT_SECONDS = 2.0


@dataclass(frozen=True)
class OpenedJob:
    """A job whose name is locked and whose run is journaled, from which a `Controller` is made."""

    spec: JobSpec
    folder: JobFolder
    lock: BinaryIO
    writer: journal.JournalWriter
    state: JobState
    journal_offset: int  # where this run's events begin
    environment: dict[str, str]  # before Prefect's settings are added to it
    retraining: RetrainingOptions
    spec_digest: str  # of the spec as it was asked for
    previous_leader: LeaderRecord | None = None  # the controller whose nodes it takes over
    last_event: ev.Event | None = None  # which that controller may not have followed up


def open_job(
    spec: JobSpec,
    *,
    resume: bool = False,
    fresh: bool = False,
    start_from: str | None = None,
    retraining: RetrainingOptions | None = None,
    takeover_mode: takeover.TakeoverMode = "same job",
) -> OpenedJob:
    """Lock a job's name, and take over a dead controller's nodes or else start a new run.

    It starts no thread, so the caller may still fork.
    """
    _refuse_both(resume=resume, fresh=fresh, start_from=start_from)
    specs.check_secrets(spec)
    folder = JobFolder(spec.name)
    make_folder(folder.lock.parent, "REGROW_HOME")
    if not (lock := take_lock(folder.lock, _LOCK_TIMEOUT_SECONDS)):
        raise BadInput(
            f"The job {spec.name} is already running. Stop it with `regrow stop {spec.name}`, "
            "or give this one another name."
        )
    opening: ev.JobStarted | ev.TakenOver
    try:
        asked = takeover.digest(spec)
        reader = journal.JournalReader(folder.journal)
        before = JobState() if fresh else fold(reader.read())
        if fresh and folder.leader_record.exists():
            before = _dead_run_only(folder)
        starts_over = fresh or start_from
        if not starts_over and (
            found := takeover.adoptable_run(folder, before, spec, takeover_mode)
        ):
            spec, leader = found[0].with_env_secrets(spec.env_secrets), found[1]
            specs.check_secrets(spec)  # the file may since have lost one that the nodes need
            asked = leader.asked  # the run goes on as it was, whatever its file says by now
            journal.fence_last_writer(folder.journal)
            before = reduce(apply, reader.read(), before)
            opening = taking_over(before, leader.term, time.time())
            if edited := inputs.changed_code(spec, folder):
                kept = (
                    f"; it goes on with {file_checksums.format_names(edited)} as when the run began"
                )
                opening = opening.model_copy(update={"reason": opening.reason + kept})
            replace_file(folder.spec, spec.model_dump_json(indent=2))
        else:
            spec, leader = lookup.preflight(lookup.with_defaults(spec)), None
            if takeover_mode != "pool":  # which stores nothing
                lookup.plugin(spec.provider).check_storage(spec)
            opening = _open(spec, folder, before, resume=resume, fresh=fresh, start_from=start_from)
        writer = journal.JournalWriter(folder.journal, reader.offset)
    except BaseException:
        lock.close()
        raise
    writer.append(opening)
    retraining = retraining or RetrainingOptions(data_path=specs.data_path(spec))
    state, environment = apply(before, opening), {**os.environ, **spec.env_secrets}
    return OpenedJob(
        spec,
        folder,
        lock,
        writer,
        state,
        reader.offset,
        environment,
        retraining,
        asked,
        leader,
        reader.last,
    )


def _dead_run_only(folder: JobFolder) -> JobState:
    """Keep only the link to the flow run of a run that is archived. Its journal may be damaged."""
    with contextlib.suppress(BadInput):
        if not (last := fold(journal.JournalReader(folder.journal).read())).ended:
            return JobState(abandoned_url=last.url or last.abandoned_url)
    return JobState()


def check_resumable(
    spec: JobSpec, *, resume: bool, fresh: bool, start_from: str | None
) -> str | None:
    """Refuse what `open_job` would, as far as the journal tells. Return `start_from`, resolved."""
    _refuse_both(resume=resume, fresh=fresh, start_from=start_from)
    if not (resume or fresh or start_from):
        before = fold(journal.JournalReader((folder := JobFolder(spec.name)).journal).read())
        _refuse_changed_command(spec, before.started)
        _refuse_changed_result(folder, before, _changed_files(spec, folder, before))
    if start_from and not spec.own_machines:
        return _find_checkpoint(spec, start_from, job_checkpoint_store(spec).contents())
    return start_from


def _refuse_both(*, resume: bool, fresh: bool, start_from: str | None) -> None:
    if fresh and (resume or start_from):
        raise BadInput("--fresh starts over, so it cannot go with --resume or --from. Choose one.")


def _open(
    spec: JobSpec,
    folder: JobFolder,
    before: JobState,
    *,
    resume: bool,
    fresh: bool,
    start_from: str | None,
) -> ev.JobStarted:
    """Check that a new run may start, prepare its folder and store, and return its first event."""
    store = job_checkpoint_store(spec)
    stored = store.contents()
    _refuse_another_jobs_store(spec, stored)
    source = _find_checkpoint(spec, start_from, stored) if start_from else None
    owner = stored.owner if stored.job and not fresh else None
    changed = _changed_files(spec, folder, before)
    if not (resume or source):
        _refuse_changed_command(spec, before.started or owner)
        _refuse_changed_result(folder, before, changed)
        ownership.require_same_run(spec, stored, before.started)
        ownership.require_same_code(spec, owner, before.started)
    store.require_writable()
    epoch = ownership.acquire(spec, stored, max(before.run_epoch, stored.epoch) + 1)
    if folder.leader_record.exists() and folder.journal.exists():
        journal.fence_last_writer(folder.journal)
    try:
        orphans = lookup.end_orphans(folder, then=spec)
    except ProviderError as error:
        raise BadInput(f"The nodes of an earlier run could not be ended: {error}") from None
    latest = live_progress.LiveProgress() if fresh else live_progress.read(folder)
    earlier = before.started or owner
    reason = f"from {source}" if source else "resuming" if earlier else "a new job"
    if changed:
        reason += f", with the changes to {file_checksums.format_names(changed)}"
    if fresh and (location := _archive(folder, spec, store)):
        reason = f"starting over; the earlier run is now in {location}"
    if orphans:
        reason += f", after ending {count(orphans, 'node')} that had no controller"
    started = ev.JobStarted(
        time=time.time(),
        name=spec.name,
        run_id=earlier.run_id if earlier else uuid.uuid4().hex,
        epoch=epoch,
        command=spec.command,
        workdir=spec.workdir,
        nodes=spec.nodes,
        spares=spec.spares,
        checkpoints=str(spec.checkpoints.path),
        start_from=source,
        step=max(before.progress.step, latest.step),
        tally=latest.tally,
        fresh=fresh,
        node_hour_price=spec.node_hour_price,
        reason=reason,
    )
    store.set_owner(
        layout.CheckpointOwner(job=spec.name, run_id=started.run_id, command=spec.command),
        started.epoch,
    )
    make_folder(folder.nodes, "REGROW_HOME")
    lookup.plugin(spec.provider).prepare_output(spec, folder, started.run_id)
    inputs.begin(spec, folder, finished=not (resume or source) and _has_finished(folder, before))
    folder.stop_request.unlink(missing_ok=True)
    folder.scale_request.unlink(missing_ok=True)
    folder.progress.unlink(missing_ok=True)
    for path in (folder.spec, folder.unreleased) if spec.remote else (folder.spec,):
        replace_file(path, spec.model_dump_json(indent=2))
    return started


def _refuse_changed_command(
    spec: JobSpec, last: ev.JobStarted | layout.CheckpointOwner | None
) -> None:
    if last is None:
        return
    # Another machine's folder says nothing, and each copy of a job that is sent has a new one.
    workdir = last.workdir if isinstance(last, ev.JobStarted) else spec.workdir
    if any(Path(one).is_relative_to(sent_jobs_folder()) for one in (workdir, spec.workdir)):
        workdir = spec.workdir
    if same_command(last.command, workdir, spec.command, spec.workdir):
        return
    advice = "Add --resume to go on from its state, or --fresh to set that run aside."
    if spec.recipe and (earlier := recipe_in(last.command)):
        changes = differences(earlier, spec.recipe)
        lines = changes or [f"workdir was {workdir} and is now {spec.workdir}"]
        message = "\n  ".join([f"The job {spec.name} has run before with another recipe.", *lines])
        raise BadInput(f"{message}\n{advice}")
    raise BadInput(
        f"The job {spec.name} has run before with another command.\n"
        f"  before: {shlex.join(last.command)}  (in {workdir})\n"
        f"  now:    {shlex.join(spec.command)}  (in {spec.workdir})\n"
        f"{advice} With no job file, either goes before the script's name."
    )


def _changed_files(spec: JobSpec, folder: JobFolder, before: JobState) -> list[str]:
    if not before.started:
        return []
    ended = before.ended.time if before.ended else time.time()
    if before.ended and before.ended.outcome == "refused" and not _has_finished(folder, before):
        ended = before.started.time  # perhaps for this very change
    files = inputs.changed_code(spec, folder) + inputs.changed_data(spec, folder, ended)
    return files + inputs.changed_env(spec, folder)


def _has_finished(folder: JobFolder, before: JobState) -> bool:
    """Return whether the job has succeeded. A run that was refused since does not undo that."""
    outcome = before.ended and before.ended.outcome
    return outcome == "succeeded" or (outcome == "refused" and inputs.read(folder).finished)


def _refuse_changed_result(folder: JobFolder, before: JobState, changed: list[str]) -> None:
    """Refuse a finished job whose inputs have changed, as it would succeed with the old model."""
    if changed and _has_finished(folder, before):
        raise BadInput(
            f"The job {folder.name} has finished, and {file_checksums.format_names(changed)} "
            f"{'has' if len(changed) == 1 else 'have'} changed since its run began.\n"
            "Add --fresh to train anew and set that run aside, or --resume to go on from its "
            "state. With no job file, either goes before the script's name."
        )


def _refuse_another_jobs_store(spec: JobSpec, stored: StoreContents) -> None:
    if stored.job not in (None, spec.name):
        raise BadInput(
            f"checkpoints.path: {spec.checkpoints.path} holds checkpoints of the job {stored.job}, "
            "and two jobs would delete each other's. Name another folder; to start from that "
            f"job's state, add --from {shlex.quote(stored.locations[max(stored.locations)])}."
        )


def _find_checkpoint(spec: JobSpec, wanted: str, stored: StoreContents) -> str:
    traits = spec.provider.traits
    own = stored.locations.get(int(wanted) if wanted.isdecimal() else layout.step_of(wanted) or -1)
    for location in filter(None, [own, wanted] if wanted.isdecimal() else [wanted, own]):
        if not open_checkpoint_store(location, spec).is_checkpoint():
            continue
        if is_s3(location):
            return location.rstrip("/")
        if traits.code != "shared" and is_s3(spec.checkpoints.path):
            raise BadInput(
                f"--from {wanted}: the nodes cannot read this machine's disk. Copy the folder "
                "to S3 with `aws s3 sync`, and name its URL."
            )
        return str(Path(location).resolve())
    if traits.private_mounts and not (
        stored.locations or is_s3(wanted) or is_s3(spec.checkpoints.path)
    ):
        return _unseen_checkpoint(spec, wanted)
    inside = FolderCheckpointStore(Path(wanted)).contents().locations
    choices = ", ".join((inside or stored.locations).values())
    raise BadInput(
        f"--from {wanted}: that is not a checkpoint. Give a step number of this job, or a "
        f"folder that holds {layout.MARKER}" + (f": {choices}" if choices else ".")
    )


def _unseen_checkpoint(spec: JobSpec, wanted: str) -> str:
    """Name a checkpoint on a volume that only the nodes see. Rank 0 refuses a missing one."""
    step = int(wanted) if wanted.isdecimal() else layout.step_of(wanted)
    if step is not None:
        return f"{spec.checkpoints.path}/{layout.folder_name(step)}"
    if not wanted.startswith("/"):
        raise BadInput(
            f"--from {wanted}: give a step number of this job, or a folder's full path in the pods."
        )
    return wanted


def _archive(folder: JobFolder, spec: JobSpec, store: CheckpointStore) -> str:
    """Archive the job's folder and checkpoints, and return where they are now."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    inside = Path(str(spec.checkpoints.path)).is_relative_to(folder.path)
    locations = []
    begun = folder.journal.exists() and folder.journal.stat().st_size  # a queued job's is empty
    if begun or (inside and store.contents().locations):
        archive = make_folder(home() / "set-aside", "REGROW_HOME")
        kept = folder.path.glob(f"*/{layout.ARCHIVE}/*")  # it would be deleted with the folder
        ending = layout.EXPIRES if all(one.suffix == layout.EXPIRES for one in kept) else ""
        locations.append(str(folder.path.rename(archive / f"{folder.name}-{stamp}{ending}")))
        prune_runs(archive, folder.name)
    return " and ".join(filter(None, [*locations, store.archive_all(stamp + layout.EXPIRES)]))
