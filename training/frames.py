"""What a thread's Python stack says about it, read from another thread."""

import dis
import sysconfig
import traceback
from collections.abc import Sequence
from itertools import dropwhile, islice, zip_longest
from pathlib import Path
from types import FrameType

import torch

from regrow.core import stacks
from regrow.core.package import PACKAGE_ROOT
from regrow.training import group, transfer

_REGROW = str(PACKAGE_ROOT)
_TORCH = str(Path(torch.__file__).parent)
_LIBRARIES = (_REGROW, _TORCH, *map(sysconfig.get_path, ("stdlib", "purelib")), "<frozen")
_COLLECTIVES = ("distributed/distributed_c10d.py", "distributed/rendezvous.py")
_MOST_FRAMES = 30
_LONGEST_STACK = 6000


def describe(frame: FrameType) -> tuple[str, str]:
    """The stack as a traceback shows it, and the script's own innermost lines."""
    summary = traceback.extract_stack(frame)
    own = [at for at, one in enumerate(summary) if not one.filename.startswith(_LIBRARIES)]
    shown = summary[own[0] if own else 0 :][-_MOST_FRAMES:]
    lines = [summary[at] for at in own] or summary
    place = " < ".join(f"{Path(one.filename).name}:{one.lineno}" for one in lines[:-4:-1])
    return "".join(traceback.format_list(shown))[-_LONGEST_STACK:], place


def calls(frame: FrameType) -> list[stacks.Call]:
    """The outermost first."""
    codes = [one.f_code for one, _ in traceback.walk_stack(frame)]
    return [(code.co_filename, code.co_name) for code in reversed(codes)]


def is_in_own_code(frame: FrameType, loop: Sequence[stacks.Call]) -> bool:
    """The `loop` that calls the optimizer is no forward pass, though it may be in a `forward`."""
    inside = dropwhile(lambda pair: pair[0] == pair[1], zip_longest(calls(frame), loop))
    return stacks.is_own_code(call for call, _ in inside if call)


def is_waiting(frame: FrameType, *, pending: bool) -> bool:
    """For other ranks. `pending`: one of gloo's collectives has begun, and may not have ended."""
    file = frame.f_code.co_filename
    meeting = group.__file__ in _callers(frame) or is_in_transfer(frame)
    # gloo's collectives can end out of order, so one may seem pending when none is.
    blocking = file.startswith(_TORCH) or "wait" in frame.f_code.co_names
    return meeting or file.endswith(_COLLECTIVES) or (pending and blocking)


def is_in_transfer(frame: FrameType) -> bool:
    """In one of Regrow's own exchanges over gloo, where a rank does nothing but wait."""
    return transfer.__file__ in _callers(frame)


def _callers(frame: FrameType) -> list[str]:
    return [one.f_code.co_filename for one, _ in islice(traceback.walk_stack(frame), 5)]


def is_spinning(frame: FrameType) -> bool:
    """In a loop that calls nothing, and that changes nothing or has no way out."""
    at, code = frame.f_lasti, frame.f_code
    if "JUMP_BACKWARD" not in dis.opname[code.co_code[at]]:
        return False
    steps = list(dis.get_instructions(code))
    target = next(one.argval for one in steps if one.offset == at)
    body = " ".join(one.opname for one in steps if target <= one.offset <= at)
    return not ("CALL" in body or "FOR_ITER" in body or ("STORE" in body and "_IF_" in body))
