"""Imports large libraries without the garbage collector's overhead."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Keep what the block loads out of garbage collection, now and later.

    Collecting now would add a quarter to the time. Later, one pass would take longer than a
    recovery's tasks, and in a fork it would touch, and so copy, every page.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()
