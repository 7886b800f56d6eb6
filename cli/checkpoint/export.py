"""`regrow export`: writes a checkpoint's model weights as safetensors."""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from regrow.core.checkpoint import export
from regrow.core.common.errors import BadInput
from regrow.core.common.text import printable
from regrow.core.common.units import count, format_bytes, parse_bytes
from regrow.infra.jobs import run_requests
from regrow.infra.state.home import JobFolder
from regrow.infra.storage import inventory
from regrow.infra.storage.checkpoint_store import CheckpointStore, StoredCheckpoint
from regrow.infra.storage.export_destination import ExportDestination
from regrow.infra.storage.factory import locate

_STEPS_SHOWN = 10


class _Damaged(Exception):
    """The checkpoint is damaged. The message says how."""


@dataclass(frozen=True)
class _Request:
    destination: ExportDestination
    dtype: str | None
    shard_bytes: int


def export_weights(
    wanted: str, output: str, *, step: int | None, dtype: str | None, shard_size: str, force: bool
) -> None:
    """Export the weights of one checkpoint, by default the newest."""
    if dtype not in (None, *export.DTYPES):
        raise BadInput(f"--dtype is {dtype!r}. It must be one of {', '.join(export.DTYPES)}.")
    request = _Request(ExportDestination(output, force=force), dtype, _parse_size(shard_size))
    source = locate(wanted)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the scratch folder is removed
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        request.destination.check()
        with source.explaining_errors():
            if step is None:
                _refuse_if_behind(wanted, source)
            print(printable(_export_from(source, step, request)))
    except OSError as error:
        advice = "Check the paths, your rights and the free space."
        raise BadInput(f"Cannot export to {output}: {error}. {advice}") from None


def _parse_size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise BadInput(f"--max-shard-size is {text!r}. It {error}.") from None


def _refuse_if_behind(name: str, source: CheckpointStore) -> None:
    """Exit if the job's last steps were never saved, so an older model is not taken for it."""
    try:
        job = run_requests.job_state(JobFolder.existing(name).name)
    except BadInput:  # it is a folder or a URL
        return
    lost = job.progress.unsaved
    reached = lost.step if lost else 0
    if job.ended and job.ended.outcome == "succeeded" and job.adapter.reports_steps:
        reached = max(reached, job.progress.step)
    if 0 < (saved := max(source.checkpoints(), default=0)) < reached:
        advice = f"Export {lost.kept_in}, or add" if lost and lost.kept_in else "Add"
        sys.exit(
            printable(
                f"Error: {name} reached step {reached}, but its newest checkpoint is of step "
                f"{saved}. {advice} --step {saved} to export the older one."
            )
        )


def _export_from(source: CheckpointStore, wanted: int | None, request: _Request) -> str:
    """Export a checkpoint, and choose again if a running job deletes it meanwhile."""
    for _ in range(inventory.TRIES):
        step, stored = _choose(source, wanted)
        try:
            return f"Exported step {step}: {_export_one(stored, request)}"
        except _Damaged as damage:
            if not stored.is_gone():
                problem = f"Error: {stored.location} is damaged: {str(damage).rstrip('.')}."
                advice = "Find a whole one with `regrow checkpoints`, and name it with --step."
                sys.exit(printable(f"{problem} {advice}"))
    raise inventory.deleted_too_fast(source)


def _choose(source: CheckpointStore, wanted: int | None) -> tuple[int, StoredCheckpoint]:
    if not (locations := source.checkpoints()):
        raise BadInput(
            f"There is no checkpoint in {source.location}. Name a job that has saved one, or a "
            "location that holds its `step-` folders."
        )
    step = max(locations) if wanted is None else wanted
    if step not in locations:
        steps = ", ".join(map(str, sorted(locations)[-_STEPS_SHOWN:]))
        raise BadInput(
            f"--step {step}: {source.location} has no such checkpoint. Its newest are: {steps}."
        )
    return step, source.open(locations[step])


def _export_one(stored: StoredCheckpoint, request: _Request) -> str:
    with request.destination.scratch() as scratch:
        if damage := inventory.fetch_verified(stored, scratch / "checkpoint"):
            raise _Damaged(damage)
        summary = _write(scratch / "checkpoint", scratch / "draft", request)
        request.destination.publish(scratch / "draft")
    return summary


def _write(checkpoint: Path, draft: Path, request: _Request) -> str:
    from regrow.training.export.checkpoint_weights import (  # loads torch
        CheckpointWeights,
        UnreadableCheckpoint,
    )

    try:
        weights = CheckpointWeights(checkpoint, request.dtype)
        sizes = weights.sizes()
        files, total = _assign_files(sizes, request), sum(sizes.values())
        draft.mkdir()
        for name, keys in files.items():
            weights.write(keys, draft / name)
    except UnreadableCheckpoint as error:
        raise _Damaged(error) from None
    where = str(request.destination.path)
    wants_config = not (request.destination.is_file or Path(where, export.CONFIG).exists())
    if weights.config and wants_config:
        (draft / export.CONFIG).write_text(weights.config, encoding="utf-8")
    if len(files) > 1:
        (draft / export.INDEX).write_text(export.index_of(files, total))
        where = f"{len(files)} files and an index in {where}"
    elif not request.destination.is_file:
        where = str(request.destination.path.joinpath(*files))
    return f"{count(len(sizes), 'tensor')}, {format_bytes(total)}, to {where}"


def _assign_files(sizes: dict[str, int], request: _Request) -> export.FileLayout:
    files = export.assign_files(sizes, request.shard_bytes)
    if len(files) > 1 and request.destination.is_file:
        raise BadInput(
            f"-o {request.destination.path} is one file, and the weights take "
            f"{format_bytes(sum(sizes.values()))}. Name a folder, or raise --max-shard-size above "
            f"{format_bytes(request.shard_bytes)} if they fit in memory."
        )
    return files
