"""Runs the pre-train and post-train scripts that hyperpodrun's flags name."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from regrow.core.common.errors import BadInput
from regrow.infra.providers.launched import secret
from regrow.infra.providers.launched.console import say
from regrow.infra.system import processes

_EXIT_SECONDS = 5.0


def check_hook(flag: str, words: list[str]) -> None:
    """Refuse a script that does not exist."""
    if words and not os.path.isfile(words[0]):  # noqa: PTH113 - Path's raises on a long name
        raise BadInput(f"{flag} {words[0]:.200}: there is no such file. Check its path.")


def run_hook(flag: str, words: list[str]) -> bool:
    """Run the script, if there is one, and return whether it succeeded."""
    if not words:
        return True
    script = Path(words[0]).absolute()
    runner = [sys.executable if script.suffix == ".py" else "bash"]
    try:
        with script.open("rb") as file:
            direct = os.access(script, os.X_OK) and file.read(4).startswith((b"#!", b"\x7fELF"))
        code = _call([*([] if direct else runner), str(script), *words[1:]])
    except OSError as error:
        say(f"{flag} {shlex.quote(words[0])} could not be run: {error.strerror}")
        return False
    if code:
        say(f"{flag} {shlex.quote(words[0])} exited with code {code}")
    return code == 0


def _call(words: list[str]) -> int:
    variables = {name: value for name, value in os.environ.items() if name != secret.VARIABLE}
    spared = psutil.Process().children()  # such as the Prefect server, which other jobs use
    try:
        return subprocess.Popen(words, env=variables).wait()
    except BaseException:  # the launcher has been told to exit
        # The script may be forking just now, and that child would outlive it unseen.
        processes.adopt_orphans()
        started = [child for child in psutil.Process().children() if child not in spared]
        family = [one for child in started for one in processes.with_descendants(child)]
        processes.send_signal(family, signal.SIGTERM)
        processes.wait_gone(family, _EXIT_SECONDS)
        processes.kill_children([child.pid for child in spared])
        raise
