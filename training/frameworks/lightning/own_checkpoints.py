"""Resumes a `Trainer.fit` that cannot be protected from Lightning's own newest whole checkpoint."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

from regrow.training.frameworks.common import fallback
from regrow.training.frameworks.lightning import loggers
from regrow.training.frameworks.lightning.callbacks import is_a

# What DeepSpeed and Lightning's sharded strategies write last into a checkpoint's folder.
_LAST_FILES = ("latest", "meta.pt")


def prepare(trainer: Any, number: int) -> Path | None:
    """Return the newest whole checkpoint that this job's `number`th fit has written, if any.

    A hidden file notes when that fit began and in which folders it logs, so that no other job's
    checkpoint is taken for its own.
    """
    if "://" in trainer.default_root_dir:
        return None
    note = Path(trainer.default_root_dir, f".regrow-{fallback.run_id()}-{number}.json")
    try:
        versions, began = json.loads(note.read_bytes()), note.stat().st_mtime_ns
    except FileNotFoundError:
        if os.environ["RANK"] == "0":
            note.parent.mkdir(parents=True, exist_ok=True)
            partial = note.with_suffix(".partial")
            partial.write_text(json.dumps(loggers.versions_of(trainer)))
            partial.replace(note)
        return None
    loggers.reopen(trainer, versions, {})
    found = [
        (changed, path)
        for callback in trainer.callbacks
        if is_a(callback, "ModelCheckpoint") and not callback.save_weights_only
        for path in _folder_of(callback, trainer).rglob(f"*{callback.FILE_EXTENSION}")
        if path.exists() and (changed := _last_change(path)) >= began
    ]
    return next((path for _, path in sorted(found, reverse=True) if _is_whole(path)), None)


def _folder_of(callback: Any, trainer: Any) -> Path:
    """Where the callback saves. It settles that itself only after a checkpoint has been chosen."""
    if callback.dirpath is not None:
        return Path(callback.dirpath)
    if not (logger := trainer.logger):
        return Path(trainer.default_root_dir, "checkpoints")
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    return Path(root, str(logger.name), version, "checkpoints")


def _last_change(path: Path) -> int:
    return max(one.stat().st_mtime_ns for one in (path, *path.rglob("*")))


def _is_whole(path: Path) -> bool:
    if path.is_file():
        return zipfile.is_zipfile(path)
    files = [one for one in path.rglob("*") if one.is_file()]
    marks = [one.stat().st_mtime_ns for one in files if one.name in _LAST_FILES]
    # A folder that is overwritten keeps its old mark until the new one is written.
    is_marked = bool(marks) and all(one.stat().st_mtime_ns <= max(marks) for one in files)
    return is_marked and not any(map(fallback.is_cut_short, files))
