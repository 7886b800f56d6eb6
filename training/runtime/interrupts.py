"""How a lost peer takes a worker out of the user's function."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from regrow.core.job.fault_signs import mentions_lost_peer
from regrow.training import torch_compat


class Interrupted(BaseException):
    """Raised to leave the user's function. Not an `Exception`, so `except Exception` lets it by."""


@contextmanager
def interrupt_on_lost_peer() -> Iterator[None]:
    """Turn a lost peer's error in one of Regrow's own collectives into `Interrupted`."""
    try:
        yield
    except RuntimeError as error:
        if _is_lost_peer(error):
            raise Interrupted from error
        raise


@contextmanager
def interrupt_script_collectives() -> Iterator[None]:
    """Turn a lost peer's error in the script's own collectives into `Interrupted`.

    That must happen before the script's `except Exception` sees it. torch logs a collective's error
    before it raises it, and a filter on that log may raise something else.
    """
    thread, logger = threading.current_thread(), torch_compat.collective_error_logger()

    def interrupt(_: logging.LogRecord) -> bool:
        error = sys.exception()
        if error and threading.current_thread() is thread and _is_lost_peer(error):
            raise Interrupted from error
        return True

    logger.addFilter(interrupt)
    try:
        yield
    finally:
        logger.removeFilter(interrupt)


def _is_lost_peer(error: BaseException) -> bool:
    return mentions_lost_peer(f"{type(error).__name__}: {error}")
