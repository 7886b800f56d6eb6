"""Tells from a thread's Python stack, read from another thread, whether it works or waits."""

import dis
import sysconfig
import traceback
from collections.abc import Sequence
from itertools import dropwhile, islice, zip_longest
from pathlib import Path
from types import FrameType

import torch

from regrow.core.common.package import PACKAGE_ROOT
from regrow.core.health import stacks
from regrow.training.distributed import process_group, transfer

_REGROW = str(PACKAGE_ROOT)
_TORCH = str(Path(torch.__file__).parent)
_LIBRARIES = (_REGROW, _TORCH, *map(sysconfig.get_path, ("stdlib", "purelib")), "<frozen")
_COLLECTIVES = ("distributed/distributed_c10d.py", "distributed/rendezvous.py")
_MAX_FRAMES = 30
_MAX_STACK_CHARS = 6000


def describe(frame: FrameType) -> tuple[str, str]:
    """Return the stack as a traceback shows it, and the script's own innermost lines."""
    summary = traceback.extract_stack(frame)
    own = [at for at, one in enumerate(summary) if not one.filename.startswith(_LIBRARIES)]
    shown = summary[own[0] if own else 0 :][-_MAX_FRAMES:]
    lines = [summary[at] for at in own] or summary
    location = " < ".join(f"{Path(one.filename).name}:{one.lineno}" for one in lines[:-4:-1])
    return "".join(traceback.format_list(shown))[-_MAX_STACK_CHARS:], location


def calls(frame: FrameType) -> list[stacks.StackFrame]:
    """Return the stack's files and functions, the outermost first."""
    codes = [one.f_code for one, _ in traceback.walk_stack(frame)]
    return [(code.co_filename, code.co_name) for code in reversed(codes)]


def is_in_own_code(frame: FrameType, loop: Sequence[stacks.StackFrame]) -> bool:
    """Whether the thread is outside forward, backward, the optimizer and collectives.

    The frames in `loop`, which call the optimizer, are ignored, though one may be named `forward`.
    """
    inside = dropwhile(lambda pair: pair[0] == pair[1], zip_longest(calls(frame), loop))
    return stacks.is_own_code(call for call, _ in inside if call)


def is_waiting(frame: FrameType, *, pending: bool) -> bool:
    """Whether the thread waits for other ranks. `pending` says that a gloo collective is open."""
    file = frame.f_code.co_filename
    in_regrow = process_group.__file__ in _callers(frame) or is_in_transfer(frame)
    # gloo's collectives can end out of order, so one may seem pending when none is.
    blocking = file.startswith(_TORCH) or "wait" in frame.f_code.co_names
    return in_regrow or file.endswith(_COLLECTIVES) or (pending and blocking)


def is_in_transfer(frame: FrameType) -> bool:
    """Whether the thread is in one of Regrow's exchanges over gloo, where it only waits."""
    return transfer.__file__ in _callers(frame)


def _callers(frame: FrameType) -> list[str]:
    return [one.f_code.co_filename for one, _ in islice(traceback.walk_stack(frame), 5)]


def is_spinning(frame: FrameType) -> bool:
    """Whether the thread is in a loop that calls nothing, and changes nothing or has no exit."""
    at, code = frame.f_lasti, frame.f_code
    if "JUMP_BACKWARD" not in dis.opname[code.co_code[at]]:
        return False
    steps = list(dis.get_instructions(code))
    target = next(one.argval for one in steps if one.offset == at)
    body = " ".join(one.opname for one in steps if target <= one.offset <= at)
    return not ("CALL" in body or "FOR_ITER" in body or ("STORE" in body and "_IF_" in body))
