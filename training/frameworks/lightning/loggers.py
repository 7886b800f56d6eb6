"""Has Lightning's file loggers go on in the folder, and the file, that the job began with."""

import csv
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from regrow.training.frameworks.common.patches import Patches
from regrow.training.frameworks.common.position_values import Position


def versions_of(trainer: Any) -> list[Any]:
    """The version of each logger that numbers its folders, and None for the others."""
    return [one.version if _numbers_folders(one) else None for one in trainer.loggers]


def reopen(trainer: Any, versions: list[Any], kept_rows: Mapping[str, int]) -> None:
    """Point the loggers at these versions, before Lightning opens them.

    A CSV file keeps all of its rows, or as many as `kept_rows` gives for its path.
    """
    for logger, version in zip(trainer.loggers, versions, strict=False):
        # Once the script has read the version, it may have built other paths from it.
        if _numbers_folders(logger) and logger._version is None:
            logger._version = version
    for logger in _csv_loggers(trainer):
        _reopen_csv(logger, kept_rows)
    for callback in trainer.callbacks:
        if hasattr(callback, "already_saved"):  # LightningCLI's refuses a folder with a config
            callback.overwrite = True


def _numbers_folders(logger: Any) -> bool:
    return hasattr(logger, "_get_next_version") and hasattr(logger, "_version")


def _csv_loggers(trainer: Any) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else ()
    return [one for one in loggers if any(k.__name__ == "CSVLogger" for k in type(one).__mro__)]


def _reopen_csv(logger: Any, kept_rows: Mapping[str, int]) -> None:
    files, path = logger._fs, f"{logger.log_dir}/metrics.csv"
    aside = f"{path}.kept"
    # Lightning deletes the file as it opens it. After a kill in here, the copy is the whole one.
    if not files.isfile(aside):
        if logger._experiment is not None or not files.isfile(path):
            return
        files.mv(path, aside)
    with files.open(aside, "r", newline="") as file:
        header, *rows = list(csv.reader(file)) or [[]]
    with warnings.catch_warnings(action="ignore"):  # that the logs are deleted
        writer = logger.experiment
    if header:
        writer.metrics_keys = header
        with files.open(path, "w", newline="") as file:
            csv.writer(file).writerows([header, *rows[: kept_rows.get(path)]])
    files.rm_file(aside)


class Loggers:
    """The loggers' versions, and the rows that each CSV file had when a step ended."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        """Call it once Lightning has opened the loggers."""
        self._versions = versions_of(trainer) if trainer.is_global_zero else []
        self._writers = [one.experiment for one in _csv_loggers(trainer)]
        self._rows = {one.metrics_file_path: _count_rows(one) for one in self._writers}
        for writer in self._writers:
            patches.wrap(writer, "log_metrics", self._counter(writer.metrics_file_path))

    def _counter(self, path: str) -> Callable[..., None]:
        def count(log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self._rows[path] += 1
            log(*args, **kwargs)

        return count

    def save(self) -> Position:
        """Write the rows that are still in memory, and return the entries for `reopen`."""
        for writer in self._writers:
            writer.save()
        return {"loggers.versions": self._versions, "loggers.rows": dict(self._rows)}


def _count_rows(writer: Any) -> int:
    writer.save()
    if not writer._fs.isfile(writer.metrics_file_path):
        return 0
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        return sum(1 for _ in csv.DictReader(file))
