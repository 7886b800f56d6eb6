"""Debug logging for the controller, agents and workers, switched on by `REGROW_LOG_LEVEL`.

The controller reads the variable and sends the level to each agent. An agent gives each worker a
pipe for its log lines alone, so that nothing takes them for the script's output. Only the `regrow`
logger is configured.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.common.text import Redactor

LEVEL_VARIABLE = "REGROW_LOG_LEVEL"
# As "level:descriptor:inode". The inode tells the pipe from a file that has reused its descriptor.
_PIPE_VARIABLE = "REGROW_LOG_PIPE"
_LEVELS = ("debug", "info", "warning", "error")
LINE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_LOGGER = logging.getLogger("regrow")

Write = Callable[[str, int], None]  # takes a record's text and its level


class _Handler(logging.Handler):
    def __init__(self, write: Write, secrets: Iterable[str]) -> None:
        super().__init__()
        self._write = write
        self._redact = Redactor(secrets)
        self.setFormatter(logging.Formatter(LINE_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a full disk or a closed pipe must not end the job
            self._write(self._redact(self.format(record)), record.levelno)


def level_from(environment: Mapping[str, str]) -> str | None:
    """Return the level that `REGROW_LOG_LEVEL` names, or None if it is unset."""
    value = environment.get(LEVEL_VARIABLE, "")
    if value and value.lower() not in _LEVELS:
        raise BadInput(
            f"{LEVEL_VARIABLE} is {value!r}. Set it to debug, info, warning or error, or unset it."
        )
    return value.lower() or None


def configure(level: str | None, write: Write, secrets: Iterable[str] = ()) -> None:
    """Send Regrow's records to `write`, with secrets redacted. None undoes an earlier call."""
    earlier = [one for one in _LOGGER.handlers if isinstance(one, _Handler)]
    if level:
        _LOGGER.addHandler(_Handler(write, secrets))
    for handler in earlier:
        _LOGGER.removeHandler(handler)
    if level or earlier:
        _LOGGER.setLevel(level.upper() if level else logging.NOTSET)
        _LOGGER.propagate = not level


def configure_controller(level: str | None, path: Path, secrets: Iterable[str]) -> None:
    """Append Regrow's records to the controller's log."""

    def write(text: str, _: int) -> None:
        with path.open("a", errors="backslashreplace") as file:
            file.write(f"{text}\n")

    configure(level, write, secrets)


def export_pipe(level: str, descriptor: int) -> None:
    """Name a worker's log pipe in its environment, so that it survives a shell script's `exec`."""
    os.set_inheritable(descriptor, True)
    os.environ[_PIPE_VARIABLE] = f"{level}:{descriptor}:{os.fstat(descriptor).st_ino}"


def configure_worker() -> None:
    """Send Regrow's records to the agent, which redacts them, if it has given a pipe for them."""
    _LOGGER.setLevel(logging.WARNING)  # or a script whose root logger is verbose would print them
    with contextlib.suppress(KeyError, ValueError, OSError):
        level, descriptor, inode = os.environ[_PIPE_VARIABLE].split(":")

        def write(text: str, _: int) -> None:
            if os.fstat(int(descriptor)).st_ino == int(inode):
                os.write(int(descriptor), f"{text}\n".encode(errors="backslashreplace"))

        configure(level, write)
