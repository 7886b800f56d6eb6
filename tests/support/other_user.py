"""A second user of the machine, for tests that run as root."""

import contextlib
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")


@contextlib.contextmanager
def as_stranger(steps, uid=STRANGER):
    """Runs a generator in a child, and yields what it yields first. It stays there until the end.

    Python may be installed where that user cannot read, so all that it needs must be imported.
    """

    def run():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
        going = steps()
        theirs.send(next(going))
        theirs.recv()
        next(going, None)

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    try:
        yield ours.recv()
        ours.send(None)
        child.join()
        assert child.exitcode == 0
    finally:
        child.kill()
        child.join()


def by_stranger(function, *args, uid=STRANGER):
    """Returns the result, or the OSError that was raised."""

    def steps():
        try:
            result = function(*args)
        except OSError as error:
            result = error
        yield result

    with as_stranger(steps, uid) as result:
        return result


@contextlib.contextmanager
def open_folder():
    """pytest's own folders are closed to other users, which would hide an open one inside."""
    with tempfile.TemporaryDirectory(prefix="regrow-test-", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        before = os.umask(0)
        try:
            yield Path(folder)
        finally:
            os.umask(before)


def within_reach(top):
    """For the stranger: the files under `top` that it can read or write, and folders to write."""
    found = []
    for folder, _, files in os.walk(top):
        paths = [Path(folder, name) for name in files]
        found += [one for one in paths if os.access(one, os.R_OK) or os.access(one, os.W_OK)]
        found += [Path(folder)] * os.access(folder, os.W_OK)
    return found
