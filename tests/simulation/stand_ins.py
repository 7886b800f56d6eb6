"""Replaces the clock, threads, sockets, files and Prefect for the simulated controller.

A real object is found by identity in every module of Regrow that holds it, so the controller's code
can be moved, split or renamed without getting the real clock.
"""

import contextlib
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from greenlet import getcurrent
from prefect import Task
from prefect.runtime import flow_run

from regrow.core.config.providers.registry import SECTIONS
from regrow.core.protocol import messages as msg
from regrow.flows import run_sync, train
from regrow.infra.controller.server import ControllerServer
from regrow.infra.providers import lookup
from regrow.infra.providers.base import ProviderError
from regrow.infra.state import curve, machine_history
from regrow.infra.state.home import replace_file
from regrow.infra.system import log_files, processes
from regrow.tasks.stage import log, title
from regrow.tasks.training import _hold_reports
from simulation import clock
from simulation.job_folder import File
from simulation.network import SimulatedServer


def _run_task(task, *args):
    """As Prefect would, but only the provider's errors are retried. Any other fails the test."""
    for delay in [*task.retry_delay_seconds, None]:
        clock.sleep(0.02)
        try:
            return task.fn(*args)
        except ProviderError:
            if delay is None:
                raise
            clock.sleep(delay)
        except Exception as error:  # noqa: BLE001
            _fail(None, error)
    return None


def _nothing(*_, **__):
    pass


def _fail(_job, error):
    """Straight out of the simulation, or the flow would hide it by ending the job."""
    if isinstance(error, Exception):
        getcurrent().parent.throw(type(error), error, error.__traceback__)


class _Sink:
    """For the files that no decision reads: logs, curves and the machines' history."""

    refusal = None

    def __getattr__(self, name):
        return lambda *_, **__: self if name[0].isupper() else None  # a class, or a function


_FAKES = (
    (time, clock.time),
    (threading, clock.threading),
    (ControllerServer, SimulatedServer),
    (replace_file, File.write_text),
    *((module, _Sink()) for module in (processes, machine_history, curve, log_files)),
    (run_sync.synced_with_prefect, lambda *_, **__: contextlib.nullcontext()),
    (flow_run, SimpleNamespace(id="run")),
    (run_sync.run_link, str),
    (train._save_and_end, _fail),
    *((function, _nothing) for function in (title, log, _hold_reports, msg.build_schemas)),
)


class _StandIn:
    """The fake in a simulated thread, and the real object anywhere else in the test's process."""

    def __init__(self, real, fake, uses):
        self._real, self._fake, self._uses, self._name = real, fake, uses, real.__name__
        uses[self._name] = 0

    def _choose(self):
        if not isinstance(getcurrent(), clock.SimulatedThread):
            return self._real
        self._uses[self._name] += 1
        return self._fake

    def __getattr__(self, name):
        return getattr(self._choose(), name)

    def __call__(self, *args, **kwargs):
        return self._choose()(*args, **kwargs)


def _holders():
    """Each module of Regrow, with its name for a real object that it holds."""
    reals = {id(real) for real, _ in _FAKES}
    return [
        (module, name)
        for path, module in list(sys.modules.items())
        if path.startswith("regrow.") and not hasattr(module, "__path__")
        for name, value in vars(module).items()
        if id(value) in reals
    ]


@contextlib.contextmanager
def simulated():
    """Put the stand-ins in place, and yield a count of the uses of each."""
    for kind in ("local", "slurm"):  # or the controller would import them after the patching
        lookup.plugin(SECTIONS[kind])
    uses = Counter()
    stand_ins = {id(real): _StandIn(real, fake, uses) for real, fake in _FAKES}
    with contextlib.ExitStack() as stack:
        for module, name in _holders():
            stand_in = stand_ins[id(getattr(module, name))]
            stack.enter_context(mock.patch.object(module, name, stand_in))
        stack.enter_context(mock.patch.object(Task, "__call__", _run_task))
        yield uses
        assert not _holders(), f"imported too late to get stand-ins: {_holders()}"
