"""Turns a worker's exception or exit code into a `WorkerFailed` event."""

import signal
import traceback
from typing import Literal

from regrow.core.common.errors import BadInput, Diverged, StateLost
from regrow.core.common.package import PACKAGE_ROOT
from regrow.core.common.text import encodable
from regrow.core.job import events as ev

# The exit code of a worker whose CUDA context is broken, which only a new process fixes.
DEVICE_UNUSABLE = 113
# The exit code of a survivor that is stuck in a collective, and has left its state with its agent.
STUCK_COLLECTIVE = 114

_MAX_TRACEBACK = 16_000
_LAUNCHING = (str(PACKAGE_ROOT), "<frozen runpy")
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError")
# A shell reports its child's signal as this plus the signal's number.
_SHELL_SIGNAL_BASE = 128
# torch's message says that the script asked for it.
_ON_DETERMINISM = (
    "Exact reduction turns deterministic kernels on. To keep this operation, and give up the same "
    "bits, call torch.use_deterministic_algorithms(True, warn_only=True) before run.steps.\n"
)


def from_exception(error: BaseException, generation: int, step: int | None) -> ev.WorkerFailed:
    """Return the report of an exception in the script."""
    message = encodable(str(error))
    if isinstance(error, Diverged):
        return ev.WorkerFailed(generation=generation, how="diverged", error=message)
    if isinstance(error, BadInput | StateLost):
        how: Literal["bad_input", "state_lost"]
        how = "bad_input" if isinstance(error, BadInput) else "state_lost"
        return ev.WorkerFailed(generation=generation, how=how, error=message)
    advice = _ON_DETERMINISM if "does not have a deterministic implementation" in message else ""
    return ev.WorkerFailed(
        generation=generation,
        how="import_error" if isinstance(error, ImportError | SyntaxError) else "error",
        error=f"{type(error).__name__}: {message}"[:_MAX_TRACEBACK],
        traceback=encodable(_format_from_user_code(error) + advice)[-_MAX_TRACEBACK:],
        step=step,
    )


def _format_from_user_code(error: BaseException) -> str:
    """Format the traceback without the frames that started the script, which are Regrow's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_LAUNCHING):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames))


def from_exit(
    code: int, generation: int, tail: str, *, memory_ran_out: bool, signalled: bool = True
) -> ev.WorkerFailed:
    """Return the report of a worker's exit.

    `code` is negative for a signal, and `tail` is the end of the worker's output. A shell or a
    signal handler exits with 128 + N. Unless `signalled`, that is just a code.
    """
    number = -code if code < 0 else code - _SHELL_SIGNAL_BASE if signalled or memory_ran_out else 0
    how: Literal["exit", "signal", "oom", "import_error"] = "exit"
    error = f"exited with code {code}"
    if number == signal.SIGKILL and memory_ran_out:
        how, error = "oom", "was killed when its node ran out of memory"
    elif number in _FROM_OUTSIDE:
        how, error, tail = "signal", f"was killed by {signal.Signals(number).name}", ""
    elif code == DEVICE_UNUSABLE and "device is unusable" in tail:
        error = "exited because its device is unusable"
    elif code < 0:
        error = f"crashed with signal {number} ({signal.strsignal(number)})"
    elif (last_line := tail.rpartition("\n")[2]).startswith(_IMPORT_ERRORS):
        how, error = "import_error", last_line
    return ev.WorkerFailed(
        generation=generation, how=how, error=error, traceback=tail[-_MAX_TRACEBACK:]
    )
