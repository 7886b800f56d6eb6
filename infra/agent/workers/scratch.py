"""The folder that a node keeps for its workers."""

import asyncio
import base64
import contextlib
import os
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from regrow.core.protocol import messages as msg
from regrow.core.reproducibility import file_checksums
from regrow.core.reproducibility.inputs import FileUse
from regrow.infra.agent.workers import code_pinning

_HYPERPOD_PACKAGE = {
    # Whatever else a real package of that name has can still be imported.
    "__init__.py": "import pkgutil\n__path__ = pkgutil.extend_path(__path__, __name__)\n",
    "elastic_event_handler.py": "from regrow import elastic_event_detected\n",
}


class NodeScratch:
    """Holds the run's code, the record of its input files, a cache, and flag files.

    The agent and an unprotected script signal each other through the flag files.
    """

    def __init__(self, scratch: Path, *, drills: bool = False) -> None:
        self.run = ""
        self._drills = drills
        self._scratch = scratch
        self._mailbox = scratch / "mailbox"
        self.imports = scratch / "imports"
        self._inputs = scratch / "inputs"
        self._code: str | None = None
        self._workdir = ""
        self._uses_offset = 0  # in uses.jsonl

    def prepare(self) -> None:
        """Create the folders, and the modules that go on the workers' path."""
        shutil.rmtree(self._mailbox, ignore_errors=True)  # from before a reboot
        self._mailbox.mkdir(parents=True, exist_ok=True)
        (package := self.imports / "hyperpod_elastic_agent").mkdir(parents=True, exist_ok=True)
        for name, source in _HYPERPOD_PACKAGE.items():
            (package / name).write_text(source, encoding="utf-8")
        shutil.copyfile(code_pinning.__file__, self.imports / "sitecustomize.py")
        shutil.rmtree(self._inputs, ignore_errors=True)
        self._inputs.mkdir(0o700)
        (self._inputs / "uses.jsonl").touch()

    def on_new_uses(self, call: Callable[[], None]) -> None:
        """Call back whenever a worker has recorded the use of a file."""
        os.mkfifo(self._inputs / "wake", 0o600)
        pipe = os.open(self._inputs / "wake", os.O_RDWR | os.O_NONBLOCK)

        def wake() -> None:
            with contextlib.suppress(BlockingIOError):
                os.read(pipe, 2**16)
            call()

        asyncio.get_running_loop().add_reader(pipe, wake)

    def write_code(self, given: str | None, own: str | None, workdir: str) -> msg.InputsUsed | None:
        """Store the run's code.

        If the controller has none, return this node's for it to pass on.
        """
        self._workdir = os.path.realpath(workdir)
        if self._code is None and (code := given or own):
            self._code = code
            self._write("code.zip", base64.b64decode(code))
        return msg.InputsUsed(code=self._code) if self._code and not given else None

    def write_record(self, record: str) -> None:
        """Store the controller's record of the files that the run has read."""
        # It seldom changes, and replacing a file can wait for the disk, here in every recovery.
        with contextlib.suppress(OSError):
            if (self._inputs / "record.json").read_bytes() == record.encode():
                return
        self._write("record.json", record.encode())

    def new_uses(self) -> msg.InputsUsed | None:
        """Return the uses of files that the workers have recorded since the last call."""
        uses_file, uses = self._inputs / "uses.jsonl", []
        with contextlib.suppress(OSError):
            if uses_file.stat().st_size > self._uses_offset:
                with uses_file.open("rb") as file:
                    file.seek(self._uses_offset)
                    lines = file.read(2**20).split(b"\n")[:-1]
                self._uses_offset += sum(len(line) + 1 for line in lines)
                for line in lines:
                    with contextlib.suppress(ValidationError):  # a name that is not UTF-8
                        uses.append(FileUse.model_validate_json(line))
        return msg.InputsUsed(uses=uses) if uses else None

    def _write(self, name: str, content: bytes) -> None:
        with contextlib.suppress(OSError):  # the disk probe reports a disk that is unfit
            (draft := self._inputs / f".{name}").write_bytes(content)
            draft.replace(self._inputs / name)

    def variables(self, generation: int, local_rank: int) -> dict[str, str]:
        """Return the environment variables by which a worker finds these files."""
        drill = str(self._scratch / msg.DRILL_FILE) if self._drills and not local_rank else ""
        return {
            msg.DRILL_VARIABLE: drill,
            msg.CACHE_VARIABLE: os.environ.get(msg.CACHE_VARIABLE) or str(self._scratch / "cache"),
            msg.MAILBOX_VARIABLE: str(self._mailbox / str(generation)),
            code_pinning.ARCHIVE_VARIABLE: str(self._inputs / "code.zip"),
            code_pinning.WORKDIR_VARIABLE: self._workdir,
            code_pinning.RUN_VARIABLE: self.run,
            file_checksums.FOLDER_VARIABLE: str(self._inputs),
        }

    def has_flag(self, generation: int, flag: msg.Flag) -> bool:
        """Return whether the agent or a worker has set the flag in this generation."""
        return self._file(generation, flag).exists()

    def has_handled(self, generation: int, number: signal.Signals) -> bool:
        """Return whether a worker's Python handler has received the signal in this generation."""
        try:
            return number in self._file(generation, "signals").read_bytes()
        except OSError:
            return False

    def set_flag(self, generation: int, flag: msg.Flag) -> None:
        """Set a flag for this generation's workers."""
        with contextlib.suppress(OSError):  # the workers are then ended when their grace is over
            self._file(generation, flag).touch()

    def _file(self, generation: int, flag: msg.Flag) -> Path:
        return self._mailbox / f"{generation}.{flag}"
