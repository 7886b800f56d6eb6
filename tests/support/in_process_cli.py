"""Runs a command in the test's own process, which has torch loaded already."""

import contextlib
import io
import json
import signal
import sys
from unittest import mock

import pytest

from regrow.cli.main import main


def regrow(*words, code=0):
    """Returns what it printed, errors included."""
    screen = io.TextIOWrapper(io.BytesIO(), write_through=True)
    numbers = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1)
    handlers = {number: signal.getsignal(number) for number in numbers}
    with (
        mock.patch.object(sys, "argv", ["regrow", *map(str, words)]),
        contextlib.redirect_stdout(screen),
        contextlib.redirect_stderr(screen),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    said, result = screen.buffer.getvalue().decode(), ended.value.code
    if isinstance(result, str):  # Python prints it, and exits with 1
        said, result = said + result, 1
    assert result == code, said
    return said


def listed(*words, code=0):
    return json.loads(regrow("checkpoints", *words, "--json", code=code))
