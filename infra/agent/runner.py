"""The first moments of a forked child: it becomes a worker that runs the script, or a helper."""

import contextlib
import importlib
import os
import random
import runpy
import shlex
import signal
import sys
import types
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from regrow.core import failure, json_lines
from regrow.core import messages as msg
from regrow.core.command import Command, parse_command
from regrow.core.model import Model
from regrow.infra import forker, processes
from regrow.infra.agent import pinning, probes


class Errand(Model):
    environment: dict[str, str] = {}
    imports: str | None = None  # a folder to put on the script's path
    probe: probes.Assignment | None = None
    scribe: bool = False
    tenant: bool = False
    local_rank: int | None = None  # for `${local_rank}` in the arguments, as torchrun has it


def run_child(request: forker.Request, words: list[str]) -> NoReturn:
    errand = Errand.model_validate_json(request.body)
    link, *outputs = request.descriptors
    processes.on_parent_death(signal.SIGKILL)
    # A detached controller inherits these as ignored, and a worker should not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.dup2(outputs[0], 1)
    os.dup2(outputs[-1], 2)
    for output in outputs:
        os.close(output)
    os.environ.update(errand.environment)
    if errand.probe:
        _send(link, probes.run(errand.probe))
        os._exit(0)
    if errand.scribe:
        _send(link, importlib.import_module("regrow.training.dictation").take_dictation(link))
        os._exit(0)
    if errand.tenant:
        importlib.import_module("regrow.infra.agent.tenant").move_in(link)
    os.set_inheritable(link, True)  # a shell script passes it on to Python
    os.environ[msg.WORKER_LINK_VARIABLE] = f"{link}:{os.fstat(link).st_ino}"
    if errand.imports:
        sys.path.insert(0, errand.imports)
        folders = [errand.imports, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    _reseed()
    _note_signals()
    _correct_lightning()
    if errand.local_rank is not None:
        words = [word.replace("${local_rank}", str(errand.local_rank)) for word in words]
    pid = os.getpid()
    try:
        _run(parse_command(words))
    except Exception as error:  # noqa: BLE001 - the controller decides what follows
        # Said now, because tearing the process down makes its peers fail first.
        report = failure.from_exception(error, generation=0, step=None)
        print(report.traceback or report.error, file=sys.stderr)
        if os.getpid() == pid:
            _send(link, report)
        sys.exit(1)
    sys.exit(0)


def _send(link: int, message: Model) -> None:
    with contextlib.suppress(OSError), open(link, "wb", closefd=False) as file:
        file.write(json_lines.encode(message))


def _reseed() -> None:
    """Forks would otherwise all draw the same numbers."""
    random.seed()
    np.random.seed()
    torch.default_generator.seed()


def _note_signals() -> None:
    """Python writes each signal's number to the wakeup file, whoever has set the handler."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
    with contextlib.suppress(OSError):
        signal.set_wakeup_fd(os.open(f"{os.environ[msg.MAILBOX_VARIABLE]}.signals", flags, 0o600))
        # A pool ends its processes with SIGTERM, which says nothing about this one.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _correct_lightning() -> None:
    """It reads RANK as it is imported, which was before the fork."""
    if (module := sys.modules.get("lightning_utilities.core.rank_zero")) and "RANK" in os.environ:
        module.rank_zero_only.rank = int(os.environ["RANK"])


def _run(command: Command) -> None:
    sys.argv = [command.target, *command.args]
    importlib.invalidate_caches()
    if command.kind == "program":
        program = sys.executable if command.target in ("python", "python3") else command.target
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        os.environ[pinning.WATCH_VARIABLE] = "1"
        words = _as_it_began([program, *command.args])
        os.execvp(words[0], words)
    # By name, as the agent and the code that runs in a worker share nothing but `core`.
    importlib.import_module("regrow.training.pulse").start()
    code = pinning.start(watch=True)
    # The script's names must stay in `__main__` to the end, for pickle and for exit handlers.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if command.kind == "module":
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
        return
    code.run_as_main(command.target, main)


def _as_it_began(words: list[str]) -> list[str]:
    """A shell script that has changed is given to its shell as text, under its own name."""
    at = next((index for index, word in enumerate(words) if word.endswith(".sh")), None)
    if at is None or (content := pinning.Code().if_changed(words[at])) is None:
        return words
    text = os.fsdecode(content)
    first = shlex.split(text.partition("\n")[0][2:]) if text.startswith("#!") else ["sh"]
    shell = words[:at] or first
    if "-c" in shell or not any(Path(word).name.endswith("sh") for word in shell):
        return words
    return [*shell, "-c", text, *words[at:]]
