"""Keeps a run's code and the checksums of the files it has read, and finds what has changed."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from regrow.core.common.model import read_versioned
from regrow.core.config.spec import JobSpec
from regrow.core.job.state import JobState
from regrow.core.protocol import messages as msg
from regrow.core.reproducibility import file_checksums, inputs
from regrow.infra.state.home import JobFolder, replace_file, sent_jobs_folder
from regrow.infra.state.sources import Sources, is_packed_on_node, name_of

# Their libraries open them natively, so no worker can report them.
_READ_UNSEEN = (".parquet", ".arrow", ".feather", ".h5", ".hdf5")


def begin(spec: JobSpec, folder: JobFolder, *, finished: bool) -> None:
    """Pack a new run's code and record its inputs. A `finished` job keeps its last run's record."""
    began, sources = time.time(), Sources(spec)
    if is_packed_on_node(spec):
        folder.code.unlink(missing_ok=True)
    else:
        replace_file(folder.code, sources.pack())
    code = {
        name_of(path, spec.workdir): file_checksums.of_bytes(one)
        for path, one in sources.used.items()
    }
    named = sources.named_files(spec.command, _READ_UNSEEN)[: file_checksums.MAX_FILES]
    data = {name_of(path, spec.workdir): stamp for path in named if (stamp := _stamp(path))}
    varying = sorted(name_of(path, spec.workdir) for path in sources.written)
    record = inputs.RunInputs(began=began, code=code, data=data, varying=varying)
    if finished and (earlier := read(folder)).began:
        record = earlier.model_copy(update={"finished": True})
    replace_file(folder.inputs, record.model_dump_json())


def read(folder: JobFolder) -> inputs.RunInputs:
    """Return the record of what a job's last run has read."""
    with contextlib.suppress(OSError, ValidationError):
        text = folder.inputs.read_bytes()
        return read_versioned(inputs.RunInputs, text, str(folder.inputs), "inputs")
    return inputs.RunInputs()


def changed_code(spec: JobSpec, folder: JobFolder) -> list[str]:
    """Return the source files that have changed since the job's last run began."""
    record = read(folder)
    code = {name: stamp for name, stamp in record.code.items() if name not in record.varying}
    return [name for name, _, same in _compare(spec, code, record.began) if not same]


def changed_env(spec: JobSpec, folder: JobFolder) -> list[str]:
    """Return the `env` keys that differ from the last run's, other than secrets.

    A secret decides no result, and earlier releases stored some.
    """
    with contextlib.suppress(OSError, ValidationError):
        last = JobSpec.model_validate_json(folder.spec.read_bytes())
        names = {*last.env, *spec.env} - {*last.secrets, *spec.secrets}
        return [f"env.{one}" for one in sorted(names) if last.env.get(one) != spec.env.get(one)]
    return []


def changed_data(spec: JobSpec, folder: JobFolder, ended: float) -> list[str]:
    """Return the data files that have changed since the job's last run read them.

    A change before the run `ended` may be its own work, such as a checkpoint.
    """
    record, changed = read(folder), []
    is_copy = Path(spec.workdir).is_relative_to(sent_jobs_folder())
    for name, stat, same in _compare(spec, record.fixed, record.began):
        own = file_checksums.may_be_written_unseen(name) and stat.st_ctime <= ended
        # The checksum of a large file covers only parts of it.
        rewritten = (
            stat.st_size > file_checksums.MAX_FULL_READ_BYTES
            and stat.st_mtime > ended
            and not is_copy
        )
        changed += [name] if rewritten or not (same or own) else []
    return changed


def _compare(
    spec: JobSpec, known: dict[str, str], began: float
) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Yield whether each file is unchanged.

    Skip missing ones, and old ones that nodes have their own of.
    """
    for name, stamp in known.items():
        with contextlib.suppress(OSError):
            stat = (path := Path(spec.workdir, name)).stat()
            if (not spec.own_machines or stat.st_ctime > began) and (now := _stamp(path)):
                yield name, stat, now == stamp


def _stamp(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file_checksums.of_file(file, path.stat().st_size)
    return None


class InputsRecorder:
    """A running job's code and record of inputs, kept in its folder to survive a takeover."""

    def __init__(self, spec: JobSpec, folder: JobFolder) -> None:
        self._spec, self._folder = spec, folder
        self._lock = threading.Lock()
        self._known = read(folder)
        self.code: str | None = None
        with contextlib.suppress(OSError):
            self.code = folder.code.read_bytes().decode()

    def for_workers(self) -> str:
        """Return, as JSON, the part of the record that workers compare their files with."""
        known = self._known
        varying = [name for name in known.varying if name.endswith(file_checksums.SETTINGS)]
        own = {"code": {}, "data": known.fixed, "varying": varying, "changed": []}
        return known.model_copy(update=own).model_dump_json()

    def add_uses(self, node: str, used: msg.InputsUsed, state: JobState) -> list[str]:
        """Merge what a node has read into the record, and return warnings for the user."""
        with self._lock:
            if used.code and not self.code:
                self.code = used.code
                self._write(self._folder.code, used.code)
            first_generation = (
                node in state.members and state.generation.number == state.first_generation
            )
            before = self._known
            self._known = after = inputs.merge(
                before,
                used.uses,
                first_generation=first_generation,
                own_disks=self._spec.own_machines,
            )
            if after != before:
                self._write(self._folder.inputs, after.model_dump_json())
        return [
            f"{name} has changed since this run first read it"
            for name in after.changed[len(before.changed) :]
            if not file_checksums.may_be_written_unseen(name)
        ]

    def _write(self, path: Path, text: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the job
            replace_file(path, text)
