"""What it takes to run a script up to the place in its loops where its last step ended."""

import ctypes
import gc
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from regrow.training.discovery import frames


def advance_enumerates(skipped: int) -> None:
    """Add to the count of each `enumerate` that is drawing from the calling generator.

    It has no setter, and cannot be advanced by `next` while the generator runs.
    """
    if not any("enumerate" in frame.f_code.co_names for frame in frames.loop_frames()):
        return
    for one in gc.get_objects():
        if type(one) is not enumerate:
            continue
        arguments: Any = one.__reduce__()[1]
        source, index = arguments
        if getattr(source, "gi_running", False):
            count = ctypes.c_ssize_t.from_address(id(one) + object.__basicsize__)
            assert count.value == index
            count.value += skipped


def keep_saved_files() -> Callable[[], None]:
    """Have `torch.save` overwrite no file, until the returned function is called.

    The code before the place where a script resumes runs again, but with later weights.
    """
    save, is_over = torch.save, False

    def save_if_new(value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if is_over or not (isinstance(f, str | os.PathLike) and Path(f).exists()):
            save(value, f, *args, **kwargs)

    def end() -> None:
        nonlocal is_over
        is_over, torch.save = True, save

    torch.save = save_if_new  # type: ignore[assignment]
    return end


def script_digest() -> str:
    """Identify the script's source and arguments, so that a later run can tell an edit."""
    sources = [frames.source_in(frame.f_code.co_filename) for frame in frames.loop_frames()]
    main = getattr(sys.modules["__main__"], "__file__", "")
    text = repr([sys.argv[1:], sources, frames.source_in(main)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
