"""Reads the source and the variables of the running function that holds the script's loop."""

import ast
import ctypes
import dis
import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from regrow.core.common.package import PACKAGE_ROOT
from regrow.core.reproducibility import liveness
from regrow.core.reproducibility.dataflow import (
    DataFlow,
    Scope,
    read_all_flows,
    read_flow,
    read_function,
    scope_at,
)

_OWN = f"{PACKAGE_ROOT}/"
# A recipe is a training script like any other.
_RECIPES = f"{_OWN}training/recipes/"
_STANDARD = sysconfig.get_path("stdlib")


def is_library(filename: str) -> bool:
    """Tell whether a file belongs to Regrow, Python or an installed package."""
    installed = "site-packages" in filename or "dist-packages" in filename
    return installed or filename.startswith((_OWN, _STANDARD, "<frozen"))


def loop_frames() -> Iterator[FrameType]:
    """Yield the script's frame that called Regrow and, if it is a generator, its consumers."""
    for frame in _stack():
        code = frame.f_code
        if code.co_filename.startswith(_OWN) and not code.co_filename.startswith(_RECIPES):
            continue
        if not is_generator(code):
            yield frame
            return
        if not is_library(code.co_filename):
            yield frame


def running(code: CodeType) -> FrameType | None:
    """Find the frame that runs `code`.

    It is looked up each time, as a kept frame would keep the steps' generator from closing.
    """
    return next((frame for frame in _stack() if frame.f_code is code), None)


def before_code_after_the_loop(action: Callable[[], None]) -> None:
    """Call `action` when the script moves past its loop without an exception.

    A generator cannot tell a `break` or a `return` from an error, so the frame is traced.
    """
    frame = [*loop_frames()][-1]
    flow = flow_of(frame)
    last = (flow and flow.last_line) or sys.maxsize

    def follow(frame: FrameType, event: str, _: object) -> Any:
        operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        returns = event == "return" and operation in ("RETURN_VALUE", "RETURN_CONST")
        is_past = event == "line" and frame.f_lineno > last
        if (returns or is_past) and sys.exc_info()[1] is handled:
            action()
        return follow

    handled, frame.f_trace = sys.exc_info()[1], follow
    sys.settrace(sys.gettrace() or (lambda *_: None))


def flow_of(frame: FrameType) -> DataFlow | None:
    """Analyse the loop that a frame is running."""
    code = frame.f_code
    module = _module_of(code, frame.f_globals)
    return read_flow(module, _first_line(code), frame.f_lineno) if module else None


def scope_of(frame: FrameType) -> Scope | None:
    """Return the syntax tree of the function or module that a frame is running."""
    module = _module_of(frame.f_code, frame.f_globals)
    return scope_at(module, _first_line(frame.f_code)) if module else None


def own_function(code: CodeType) -> Scope | None:
    """Return the syntax tree of one of the script's own functions. None for a library's."""
    module = None if is_library(code.co_filename) else _module_of(code)
    return scope_at(module, code.co_firstlineno) if module else None


def is_generator(code: CodeType) -> bool:
    """Tell whether code is a generator function's."""
    return bool(code.co_flags & inspect.CO_GENERATOR)


def is_module(code: CodeType) -> bool:
    """Tell whether code is a module's top level, whose variables are its globals."""
    return code.co_name == "<module>"


def _first_line(code: CodeType) -> int:
    return 0 if is_module(code) else code.co_firstlineno


def source_in(file: str, module_globals: dict[str, Any] | None = None) -> str:
    """Return a file's source. The globals name its loader, if it is not on disk."""
    return "".join(linecache.getlines(file, module_globals))


def read_ahead(function: Callable[..., Any]) -> None:
    """Analyse the function's file now, as a spare has time that a recovery does not."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and (module := _module_of(code)):
        read_all_flows(module)


def read_file_ahead(file: str) -> None:
    """Analyse a file of a protected script, in the process from which its workers are forked."""
    if module := _parsed(source_in(file)):
        liveness.read_ahead(module)
    linecache.cache.pop(file, None)  # a worker may run another version of it


@functools.lru_cache(maxsize=1024)
def flow_in(code: CodeType) -> DataFlow | None:
    """Analyse one of the script's own functions. None for a library's."""
    if is_library(code.co_filename):
        return None
    module = _module_of(code)
    return read_function(module, code.co_firstlineno) if module else None


def _module_of(code: CodeType, module_globals: dict[str, Any] | None = None) -> ast.Module | None:
    return _parsed(source_in(code.co_filename, module_globals))


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file is no longer what runs
        return None


def has_source(frame: FrameType) -> bool:
    """Tell whether a frame's source is at hand, which it is not under `python -c`."""
    code = frame.f_code
    lines = linecache.getlines(code.co_filename, frame.f_globals)
    is_anonymous = code.co_name.startswith("<")
    return is_anonymous or any(
        f"def {code.co_name}" in s for s in lines[code.co_firstlineno - 1 :][:9]
    )


def own_names(code: CodeType) -> set[str]:
    """Return the names of a function's local and closure variables."""
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def read(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those of `names` that are bound in a frame."""
    own, variables = own_names(frame.f_code), frame.f_locals
    found = {}
    for name in names:
        if name in (scope := variables if name in own else frame.f_globals):
            found[name] = scope[name]
    scope = frame.f_globals
    # Before Python 3.13 this is a copy, which would hold on to the last step's activations.
    if sys.version_info < (3, 13) and own and sys.getrefcount(variables) <= 3:
        variables.clear()
    return found


def write(frame: FrameType, name: str, value: Any) -> None:
    """Assign to a variable of a running frame."""
    if name not in own_names(frame.f_code):
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame
