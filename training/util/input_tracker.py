"""Tracks the files that a worker reads and writes, and refuses data that changes during the run.

Each use is appended to a file that the agent passes on, and the agent leaves the run's record
beside it. No torch is loaded, as this starts before the script does.
"""

import contextlib
import functools
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.common.package import path_suffix
from regrow.core.reproducibility import file_checksums

_CODE = (".py", ".pyc", ".so", ".sh")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/run/", "/var/run/")
# Hidden files, libraries, and Regrow's checkpoints.
_NOT_INPUT = re.compile(r"/(\.|site-packages/|dist-packages/|__pycache__/|step-\d{8})")
_LOADER_FILES = (
    path_suffix("regrow.training.data.indexed"),
    path_suffix("regrow.training.data.shard_reader"),
)


@functools.lru_cache(4 * file_checksums.MAX_FILES)
def stamp_of(path: str, size: int, changed: int) -> str:
    """Return a file's fingerprint. `changed` only keeps its versions apart in the cache."""
    with Path(path).open("rb") as file:
        return file_checksums.of_file(file, size)


def refusal(what: str) -> BadInput:
    """Return the error for an input that has changed during the run."""
    return BadInput(
        f"{what} has changed since this run began, so its steps would not all have the same data "
        "and settings. No node is at fault. Put it back and run the job again, or run it again as "
        "it is to go on with the change."
    )


class InputTracker:
    """Compares the files that this worker uses with those that the run began with."""

    def __init__(self, folder: str, workdir: str) -> None:
        self._folder, self._workdir = Path(folder), f"{workdir.rstrip('/')}/"
        home = Path(os.environ.get("REGROW_HOME") or "~/.regrow").expanduser().resolve()
        own = [self._folder.parent, home / "jobs", home / "models", os.environ.get("REGROW_CACHE")]
        self._own = tuple(f"{path}/" for path in own if path)
        self._system = (*_SYSTEM, f"{sys.prefix}/", f"{sys.base_prefix}/")
        self._reentered = threading.local()
        self._recorded: set[tuple[str, str, str]] = set()
        self._read: dict[str, str] = {}  # each as it was last read
        self._set_up: set[str] = set()  # read before the first step
        self._declared: dict[str, str] = {}
        self._written: set[str] = set()
        self._known: dict[str, str] = {}
        self._entries = 0
        self._finished = False

    def on_open(self, path: Any, *, writes: bool) -> None:
        """Note that the script opens a file."""
        if isinstance(path, int) or getattr(self._reentered, "now", False):
            return
        self._reentered.now = True
        try:
            (self._on_write if writes else self._on_read)(os.fsdecode(path))
        except BadInput:
            raise
        except (OSError, ValueError, TypeError):
            pass  # the call itself is about to say what is wrong
        finally:
            self._reentered.now = False

    def imported(self, path: str, content: bytes) -> None:
        """Note that the script has imported this source."""
        self._record(self._name(path), "imported", file_checksums.of_bytes(content))

    def rewritten(self, path: str) -> None:
        """Note that the script writes this file itself, so that it may change."""
        self._exempt(self._name(path))

    def declare(self, path: str, stamp: str) -> None:
        """Note a file that is known to be training data, wherever it is."""
        self._declared[name := self._name(path)] = stamp
        self._record(name, "read", stamp)

    def check(self, checksum: Callable[[], str | None], *, plain: bool) -> None:
        """Refuse changed inputs, before a generation's first step.

        A `plain` dataset holds nothing but its samples.
        """
        record: dict[str, Any] = {"data": {}, "dataset_agreed": False}
        with contextlib.suppress(OSError, ValueError):
            record = json.loads((self._folder / "record.json").read_bytes())
        known = self._known = record["data"]
        self._finished = record.get("finished", False)
        self._entries += 1
        others = self._set_up - self._written - self._declared.keys()
        suspects = sorted(one for one in others if known.get(one) not in (None, self._read[one]))
        dataset = checksum() if suspects or self._entries == 1 else None
        differs = bool(dataset) and known.get(file_checksums.DATASET, dataset) != dataset
        if dataset and self._entries == 1:
            self._record(file_checksums.DATASET, "read", dataset)
        changed = [name for name, now in self._declared.items() if known.get(name, now) != now]
        for name in suspects:
            # Any other file may be the script's own checkpoint, or a machine's own settings.
            is_given = not name.startswith("/") or any(name in argument for argument in sys.argv)
            if differs or (is_given and not file_checksums.may_be_written_unseen(name)):
                changed.append(name)
        if changed:
            raise self._refusal(file_checksums.format_names(changed))
        if differs and plain and record["dataset_agreed"] and self._entries == 1:
            raise self._refusal("The dataset that run.data is given")

    def _name(self, path: str) -> str:
        return path.removeprefix(self._workdir)

    def _input(self, path: str) -> str | None:
        full = os.path.abspath(path)  # noqa: PTH100 - it also takes `..` out
        name = self._name(full)
        outside = name == full and full.startswith(self._system)
        return (
            None if outside or full.startswith(self._own) or _NOT_INPUT.search(f"/{name}") else name
        )

    def _on_write(self, path: str) -> None:
        if not (name := self._input(path)) or name in self._written:
            return
        if (
            name in self._read
            or name in self._known
            or len(self._written) < file_checksums.MAX_FILES
        ):
            self._exempt(name)

    def _on_read(self, path: str) -> None:
        if path.endswith(_CODE) or not (name := self._input(path)) or name in self._written:
            return
        if len(self._read) >= file_checksums.MAX_FILES and name not in self._read:
            return
        if not stat.S_ISREG((facts := Path(path).stat()).st_mode):
            return
        stamp = stamp_of(str(Path(path).absolute()), facts.st_size, facts.st_ctime_ns)
        if not self._entries:
            self._set_up.add(name)
        elif _is_called_from(_LOADER_FILES):
            if self._known.get(name, stamp) != stamp:
                raise self._refusal(name)
        elif name in self._read and is_looping():
            self._exempt(name)  # the loop's body reads it again, so it is meant to change
            return
        self._read[name] = stamp
        self._record(name, "read", stamp)

    def _exempt(self, name: str) -> None:
        self._written.add(name)
        self._record(name, "written", "")

    def _refusal(self, what: str) -> BadInput:
        if not self._finished:
            return refusal(what)
        return BadInput(
            f"{what} has changed since the job finished. Add --fresh to train anew and set that "
            "run aside, or --resume to go on from its state."
        )

    def _record(self, name: str, how: str, stamp: str) -> None:
        if (name, how, stamp) in self._recorded or len(
            self._recorded
        ) > 64 * file_checksums.MAX_FILES:
            return
        self._recorded.add((name, how, stamp))
        line = json.dumps({"name": name, "how": how, "stamp": stamp})
        with contextlib.suppress(OSError), (self._folder / "uses.jsonl").open("ab", 0) as file:
            file.write(f"{line}\n".encode())
        with contextlib.suppress(OSError):  # this node may be lost before it next reports
            pipe = os.open(self._folder / "wake", os.O_RDWR | os.O_NONBLOCK)
            with open(pipe, "wb", 0) as file:  # noqa: PTH123
                file.write(b"\n")


def is_looping() -> bool:
    """Whether this worker has made a step of `run.steps`, and is still in that loop."""
    watchdog = sys.modules.get("regrow.training.health.watchdog")
    return bool(watchdog and watchdog.status.looping)


def _is_called_from(files: tuple[str, ...]) -> bool:
    frame = sys._getframe().f_back
    while frame and not frame.f_code.co_filename.endswith(files):
        frame = frame.f_back
    return frame is not None


watched: InputTracker | None = None  # only under `regrow run`


def start(workdir: str) -> InputTracker:
    """Create this process's tracker. The caller tells it of each file that is opened."""
    global watched
    watched = InputTracker(os.environ[file_checksums.FOLDER_VARIABLE], workdir)
    return watched
