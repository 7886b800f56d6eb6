"""The entry point of every child of the agent's fork server."""

import contextlib
import importlib
import logging
import os
import random
import runpy
import shlex
import signal
import socket
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from regrow.core.common.model import Model
from regrow.core.config.command import Command, parse_command
from regrow.core.job import fault_signs
from regrow.core.protocol import failure_reports, json_lines
from regrow.core.protocol import messages as msg
from regrow.infra.agent.common import lazy_modules
from regrow.infra.agent.probes import machine_probes
from regrow.infra.agent.workers import code_pinning, libraries
from regrow.infra.system import debug_log, forking, page_tables, processes

_LOG = logging.getLogger(__name__)
_READ_BYTES = 2**16


class ChildSpec(Model):
    """What a forked child is to be: a probe, a shard writer, a job's agent, or else a worker."""

    environment: dict[str, str] = {}
    imports: str | None = None  # a folder to put on the script's path
    probe: machine_probes.ProbeSpec | None = None
    shard_writer: bool = False
    job_agent: bool = False
    local_rank: int | None = None  # for `${local_rank}` in the arguments, as in torchrun
    huge_heap: bool = False
    seed: str = ""  # for a script whose set-up must draw the same numbers after a fault
    # The pid of a running worker. The child prepares to succeed it, and waits for another spec.
    succeeds: int | None = None
    log_level: str | None = None  # if set, the last descriptor is a pipe for log lines


def run_child(
    request: forking.ForkRequest,
    argv: list[str],
    run_job_agent: Callable[[int], NoReturn] | None = None,
) -> NoReturn:
    """Set up a new child's signals, output and environment, and run what its spec names."""
    spec = ChildSpec.model_validate_json(request.body)
    link, *outputs = request.descriptors
    if spec.log_level:
        debug_log.export_pipe(spec.log_level, outputs.pop())
    processes.on_parent_death(signal.SIGKILL)
    if spec.huge_heap:
        importlib.import_module(lazy_modules.MEMORY_PAGES).use_huge_heap()
    if spec.succeeds:
        spec = _wait_until_needed(link, spec.succeeds)
    # A detached controller inherits these as ignored, and a worker should not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.dup2(outputs[0], 1)
    os.dup2(outputs[-1], 2)
    for output in outputs:
        os.close(output)
    os.environ.update(spec.environment)
    if spec.probe:
        _send(link, machine_probes.run(spec.probe))
        os._exit(0)
    if spec.shard_writer:
        _send(link, importlib.import_module(lazy_modules.SHARD_WRITER).serve_write_request(link))
        os._exit(0)
    if spec.job_agent:
        assert run_job_agent
        run_job_agent(link)
    os.set_inheritable(link, True)  # a shell script passes it on to Python
    os.environ[msg.WORKER_LINK_VARIABLE] = f"{link}:{os.fstat(link).st_ino}"
    if spec.imports:
        sys.path.insert(0, spec.imports)
        folders = [spec.imports, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    _prepare_worker(spec)
    if spec.local_rank is not None:
        argv = [arg.replace("${local_rank}", str(spec.local_rank)) for arg in argv]
    _run_and_exit(argv, link)


def _wait_until_needed(link: int, worker: int) -> ChildSpec:
    # Some schedulers warn every process of a job, and this one has nothing to save.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    page_tables.prefault_like(worker)
    line = b""
    with socket.socket(fileno=os.dup(link)) as connection:
        while not line.endswith(b"\n"):  # and no further, as the worker's commands follow
            if not (ahead := connection.recv(_READ_BYTES, socket.MSG_PEEK)):
                os._exit(0)
            line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return ChildSpec.model_validate_json(line)


def _run_and_exit(argv: list[str], link: int) -> NoReturn:
    pid = os.getpid()
    try:
        _run(parse_command(argv))
    except SystemExit as request:
        if request.code:
            sys.last_value = request
        raise
    except Exception as error:  # noqa: BLE001 - the controller decides what follows
        sys.last_value = error  # as Python sets it, for the exit handlers
        # Reported now, because tearing the process down makes its peers fail first.
        report = failure_reports.from_exception(error, generation=0, step=None)
        is_protected = importlib.import_module(lazy_modules.WATCHDOG).status.looping is not None
        if not (is_protected and fault_signs.is_victim(report)):  # which is no news to the user
            print(report.traceback or report.error, file=sys.stderr)
        if os.getpid() == pid:
            _send(link, report)
        sys.exit(1)
    sys.exit(0)


def _send(link: int, message: Model) -> None:
    with contextlib.suppress(OSError), open(link, "wb", closefd=False) as file:
        file.write(json_lines.encode(message))


def _prepare_worker(spec: ChildSpec) -> None:
    _reseed()
    _record_signals()
    libraries.after_fork()
    if spec.seed:
        importlib.import_module(lazy_modules.SEEDS).seed_set_up(spec.seed)


def _reseed() -> None:
    """Seed the generators afresh, or all forks would draw the same numbers."""
    random.seed()
    np.random.seed()
    torch.default_generator.seed()


def _record_signals() -> None:
    """Record handled signals for the agent, through the wakeup file that Python writes them to."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
    with contextlib.suppress(OSError):
        signal.set_wakeup_fd(os.open(f"{os.environ[msg.MAILBOX_VARIABLE]}.signals", flags, 0o600))
        # A pool ends its processes with SIGTERM, which says nothing about this one.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _run(command: Command) -> None:
    sys.argv = [command.target, *command.args]
    importlib.invalidate_caches()
    if command.kind == "program":
        program = sys.executable if command.target in ("python", "python3") else command.target
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        os.environ[code_pinning.WATCH_VARIABLE] = "1"
        argv = _with_pinned_script([program, *command.args])
        os.execvp(argv[0], argv)
    debug_log.configure_worker()
    _LOG.debug("Running the %s %s as pid %d", command.kind, command.target, os.getpid())
    importlib.import_module(lazy_modules.WATCHDOG).start()
    code = code_pinning.start(watch=True)
    if code_pinning.claim_frameworks():
        importlib.import_module(lazy_modules.FRAMEWORK_HOOKS).install()
    # The script's names must stay in `__main__` to the end, for pickle and for exit handlers.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if command.kind == "module":
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
        return
    code.run_as_main(command.target, main)


def _with_pinned_script(argv: list[str]) -> list[str]:
    """Pass a shell script that has since changed to its shell as text, under its own name."""
    at = next((index for index, arg in enumerate(argv) if arg.endswith(".sh")), None)
    if at is None or (content := code_pinning.PinnedCode().if_changed(argv[at])) is None:
        return argv
    text = os.fsdecode(content)
    first = shlex.split(text.partition("\n")[0][2:]) if text.startswith("#!") else ["sh"]
    shell = argv[:at] or first
    if "-c" in shell or not any(Path(arg).name.endswith("sh") for arg in shell):
        return argv
    return [*shell, "-c", text, *argv[at:]]
