"""Taking charge of a job's name: what is resumed, what is set aside, and what is refused."""

import contextlib
import os
import shlex
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from regrow.core import checkpoint as layout
from regrow.core import events as ev
from regrow.core.command import same_command
from regrow.core.errors import BadInput
from regrow.core.fold import apply, fold
from regrow.core.spec import JobSpec
from regrow.core.state import JobState
from regrow.core.text import gives_away
from regrow.infra import journal, live, specs
from regrow.infra.home import JobFolder, home, make_folder, replace_file, take_lock
from regrow.infra.providers import local

# `regrow status` holds the lock for an instant to test it, and a job that just ended for longer.
_LOCK_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class Claim:
    spec: JobSpec
    folder: JobFolder
    lock: BinaryIO
    writer: journal.Writer
    state: JobState
    journal_offset: int  # where this run's events begin
    environment: dict[str, str]  # before Prefect's settings are added to it


def claim(
    spec: JobSpec, *, resume: bool = False, fresh: bool = False, start_from: str | None = None
) -> Claim:
    """Starts no thread, so the caller may still fork."""
    if fresh and (resume or start_from):
        raise BadInput("--fresh starts over, so it cannot go with --resume or --from. Choose one.")
    if problems := specs.missing_secrets(spec):
        raise specs.InvalidJob(f"The job {spec.name}", problems)
    _refuse_secret_in_command(spec)
    folder = JobFolder(spec.name)
    make_folder(folder.lock.parent, "REGROW_HOME")
    if not (lock := take_lock(folder.lock, _LOCK_PATIENCE_SECONDS)):
        raise BadInput(
            f"The job {spec.name} is already running. Stop it with `regrow stop {spec.name}`, "
            "or give this one another name."
        )
    try:
        return _open(spec, folder, lock, resume=resume, fresh=fresh, start_from=start_from)
    except BaseException:
        lock.close()
        raise


def _open(
    spec: JobSpec,
    folder: JobFolder,
    lock: BinaryIO,
    *,
    resume: bool,
    fresh: bool,
    start_from: str | None,
) -> Claim:
    assert spec.checkpoints.path
    store = Path(spec.checkpoints.path)
    _refuse_another_jobs_store(spec, store)
    source = _find_checkpoint(start_from, store) if start_from else None
    reader = journal.Reader(folder.journal)
    before = JobState() if fresh else fold(reader.read())
    if not (resume or source):
        _refuse_changed_command(spec, before.started)
    make_folder(store, "checkpoints.path")
    local.end_orphans(folder)
    step = 0 if fresh else max(before.step, live.read(folder).step)
    reason = f"from {source}" if source else "resuming" if before.started else "a new job"
    if fresh and (place := _set_aside(folder, store)):
        reason = f"starting over; the earlier run is now in {place}"
    make_folder(folder.path, "REGROW_HOME")
    folder.stop_request.unlink(missing_ok=True)
    folder.progress.unlink(missing_ok=True)
    replace_file(folder.spec, spec.model_dump_json(indent=2))
    started = ev.JobStarted(
        time=time.time(),
        name=spec.name,
        run_id=before.started.run_id if before.started else uuid.uuid4().hex,
        epoch=max(before.epoch, _fence(store).epoch) + 1,
        command=spec.command,
        workdir=spec.workdir,
        nodes=spec.nodes,
        spares=spec.spares,
        checkpoints=str(store),
        start_from=str(source) if source else None,
        step=step,
        reason=reason,
    )
    writer = journal.Writer(folder.journal, reader.offset)
    writer.append(started)
    return Claim(spec, folder, lock, writer, apply(before, started), reader.offset, {**os.environ})


def _refuse_secret_in_command(spec: JobSpec) -> None:
    for name in spec.secrets:
        if any(gives_away(word, os.environ[name]) for word in spec.command):
            raise BadInput(
                f"command: it holds the value of the secret {name}, which the journal would "
                "record. Have the script read the variable instead."
            )


def _refuse_changed_command(spec: JobSpec, last: ev.JobStarted | None) -> None:
    if last and not same_command(last.command, last.workdir, spec.command, spec.workdir):
        raise BadInput(
            f"The job {spec.name} has run before with another command.\n"
            f"  before: {shlex.join(last.command)}  (in {last.workdir})\n"
            f"  now:    {shlex.join(spec.command)}  (in {spec.workdir})\n"
            "Add --resume to go on from its state, or --fresh to set that run aside. "
            "Either goes before the script's name."
        )


def _checkpoints(store: Path) -> list[Path]:
    return sorted(path for path in store.glob("step-*") if layout.step_of(path.name) is not None)


def _marker(checkpoint: Path) -> layout.Marker | None:
    with contextlib.suppress(OSError, ValidationError):
        return layout.read_marker((checkpoint / layout.MARKER).read_bytes(), str(checkpoint))
    return None


def _fence(store: Path) -> layout.Fence:
    with contextlib.suppress(OSError, ValidationError):
        return layout.Fence.model_validate_json((store / layout.FENCE).read_bytes())
    return layout.Fence()


def _refuse_another_jobs_store(spec: JobSpec, store: Path) -> None:
    for checkpoint in _checkpoints(store):
        if (marker := _marker(checkpoint)) and marker.job != spec.name:
            raise BadInput(
                f"checkpoints.path: {store} holds checkpoints of the job {marker.job}, and two "
                "jobs would delete each other's. Name another folder; to start from that job's "
                f"state, add --from {shlex.quote(str(_checkpoints(store)[-1]))}."
            )


def _find_checkpoint(wanted: str, store: Path) -> Path:
    places = [Path(wanted), store / wanted]
    if wanted.isdecimal():
        places.insert(0, store / layout.folder_name(int(wanted)))
    for place in places:
        if _marker(place):
            return place.resolve()
    choices = ", ".join(map(str, _checkpoints(Path(wanted)) or _checkpoints(store)))
    raise BadInput(
        f"--from {wanted}: that is not a checkpoint. Give a step number of this job, or a "
        f"folder that holds {layout.MARKER}" + (f": {choices}" if choices else ".")
    )


def _set_aside(folder: JobFolder, store: Path) -> str:
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    places = []
    if folder.journal.exists() or (store.is_relative_to(folder.path) and _checkpoints(store)):
        shelf = make_folder(home() / "set-aside", "REGROW_HOME")
        places.append(folder.path.rename(shelf / f"{folder.name}-{stamp}"))
    if checkpoints := _checkpoints(store):
        places.append(make_folder(store / layout.SET_ASIDE / stamp, "checkpoints.path"))
        for checkpoint in checkpoints:
            checkpoint.rename(places[-1] / checkpoint.name)
    return " and ".join(map(str, places))
