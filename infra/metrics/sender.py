"""The controller's handle on the metrics process.

That process only reads the job's files, so no sink or library can delay a step or a recovery.
"""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from regrow.core.job import events as ev
from regrow.infra.state.home import home

if TYPE_CHECKING:
    from regrow.infra.jobs.opening import OpenedJob

FLUSH_SECONDS = 20.0  # for what is left to send when the job has ended
_MAX_STARTS = 4


class MetricsProcess:
    """Starts the metrics process, restarts it after a crash, and journals its notices."""

    def __init__(self, opened: OpenedJob, record: Callable[[ev.Notice], None]) -> None:
        self._opened, self._record = opened, record
        self._finishing, self._lock = False, threading.Lock()
        self._process = self._start()
        self._listener = threading.Thread(target=self._supervise, daemon=True)
        self._listener.start()

    def finish(self) -> None:
        """Give the process a limited time to send what is left, and then end it."""
        with self._lock:
            self._finishing = True
        assert self._process.stdin
        self._process.stdin.close()
        self._listener.join(FLUSH_SECONDS)
        self._process.kill()
        spec = self._opened.spec
        if self._process.wait() and spec.metrics.trackers:
            self._notify(
                f"not all metrics could be sent; `regrow metrics {spec.name}` sends the rest"
            )

    def _start(self) -> subprocess.Popen[bytes]:
        opened, program = self._opened, [sys.executable, "-P", "-m", "regrow.infra.metrics"]
        with opened.folder.controller_log.open("ab") as log:
            return subprocess.Popen(
                [*program, opened.spec.name, *opened.spec.metrics.sinks],
                env=opened.environment | {"REGROW_HOME": str(home())},
                stdin=subprocess.PIPE,  # it ends when this closes, also if the controller is killed
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # or Ctrl-C would end it before the job's last step
            )

    def _supervise(self) -> None:
        for starts in range(1, _MAX_STARTS + 1):
            assert self._process.stdout
            with self._process.stdout as lines:
                for line in lines:
                    self._notify(line.decode(errors="replace").strip())
            code = self._process.wait()
            with self._lock:
                if self._finishing:
                    return
                if again := starts < _MAX_STARTS:
                    assert self._process.stdin
                    self._process.stdin.close()
                    self._process = self._start()
            then = (
                "is started again"
                if again
                else f"stays off; see {self._opened.folder.controller_log}"
            )
            self._notify(f"the process that sends metrics ended with code {code}, and {then}")

    def _notify(self, reason: str) -> None:
        self._record(ev.Notice(reason=reason))
