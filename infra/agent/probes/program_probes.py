"""The probes that are other programs: the user's own, and `dcgmi diag`."""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from regrow.core.common.model import Model
from regrow.core.common.units import format_seconds
from regrow.core.config.check_spec import UserProbe
from regrow.core.config.command import parse_command
from regrow.core.health import dcgm, grading
from regrow.core.job import events as ev
from regrow.infra.system import processes

# By level. Far more than a run takes, as they only have to end one that hangs.
_DIAG_SECONDS = {1: 300.0, 2: 1800.0, 3: 7200.0, 4: 21600.0}
_KEPT_BYTES = 2**20
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2.0


class DcgmProbe(Model):
    """Describes a run of `dcgmi diag`."""

    kind: Literal["diag"] = "diag"
    level: int

    @property
    def timeout(self) -> float:
        return _DIAG_SECONDS[self.level]


def run_user_probe(probe: UserProbe) -> ev.Probe:
    """Run a probe from the job file. As for the job's command, Python is the agent's own."""
    argv = list(probe.command)
    if argv[0] in ("python", "python3"):
        argv[0] = sys.executable
    elif parse_command(argv).kind != "program":
        argv.insert(0, sys.executable)
    return _run(probe.name, argv, probe.timeout, partial(grading.of_exit, probe.name))


def run_diag(diag: DcgmProbe) -> ev.Probe:
    """Run `dcgmi diag` and grade its report."""
    return _run("dcgm", ["dcgmi", "diag", "-r", str(diag.level), "-j"], diag.timeout, dcgm.read)


def _run(
    name: str, argv: list[str], seconds: float, grade: Callable[[int, str], ev.Probe]
) -> ev.Probe:
    """Run a program and grade it. Only for a forked child: it kills all of its descendants."""
    processes.adopt_orphans()
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # or a script's `kill 0` would end the node
        )
    except OSError as error:
        return grading.doubtful(name, f"{argv[0]} could not be started: {error.strerror}")
    output = _follow(process, seconds)
    if (code := process.returncode) is None:
        process.terminate()  # dcgmi then calls off the run, which is the host engine's child
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    _end_descendants()
    if code is None:
        return grading.doubtful(name, f"did not finish in {format_seconds(seconds)}\n{output}")
    return grade(code, output)


def _follow(process: subprocess.Popen[bytes], seconds: float) -> str:
    """Return the end of the output. The exit ends the wait, as a descendant may hold the pipe."""
    assert process.stdout
    pipes, kept, deadline = [process.stdout.fileno()], b"", time.monotonic() + seconds
    exited = False
    while not exited and time.monotonic() < deadline:
        exited = process.poll() is not None
        if select.select(pipes, [], [], 0 if exited else _POLL_SECONDS)[0]:
            data = os.read(pipes[0], _KEPT_BYTES)  # all that a pipe can hold
            kept, pipes = (kept + data)[-_KEPT_BYTES:], pipes if data else []
    return kept.decode(errors="replace")


def _end_descendants() -> None:
    """Returns once all are reaped, or the grace is over."""
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            processes.kill_children()
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(_POLL_SECONDS)
