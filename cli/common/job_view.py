"""What `regrow run` shows: a live view on a terminal, and plain lines otherwise."""

import sys
import time
from collections import deque
from collections.abc import Callable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from regrow.cli.common.terminal_text import LogReader, format_time, progress_line
from regrow.core.common.text import one_line, printable
from regrow.core.common.units import count
from regrow.core.job import events as ev
from regrow.core.job.narrate import format_recovery_times, narrate
from regrow.core.job.state import JobState
from regrow.infra.jobs.opening import OpenedJob
from regrow.infra.jobs.status import JobStatus, status_of
from regrow.infra.state import journal

_STYLES: dict[type[ev.Event], str] = {
    ev.JobStarted: "bold",
    ev.TakenOver: "bold",
    ev.FlowLinked: "bold",
    ev.NodeLaunched: "",
    ev.NodeRebooted: "",
    ev.NodesPlaced: "",
    ev.StateRestored: "",
    **dict.fromkeys([ev.StepsBegan, ev.SizePinned], ""),
    ev.Recovered: "green",
    ev.Resized: "green",
    **dict.fromkeys([ev.ScaleRequested, ev.GrowthHeld, ev.SaveRequested], ""),
    ev.Diagnosed: "red",
    **dict.fromkeys([ev.NodeLost, ev.Waiting, ev.WarmingFailed, ev.Notice], "yellow"),
    **dict.fromkeys([ev.NodeDelayed, ev.NodeWarned, ev.NodeRecalled, ev.Suspected], "yellow"),
    **dict.fromkeys([ev.TimeoutLengthened, ev.WitnessWanted, ev.LinksProbed, ev.Cleared], "yellow"),
    **dict.fromkeys([ev.CheckpointFailed, ev.CheckpointSkipped, ev.StopRequested], "yellow"),
}
_ROLE_STYLES = {"active": "green", "spare": "cyan", "starting": "yellow"}
_DRAW_SECONDS = 0.25
_PLAIN_PROGRESS_SECONDS = 5.0
_INCIDENTS_SHOWN = 3
_NODES_SHOWN = 32


class JobView:
    """Shows a running job's events, output and progress.

    It reads the job's files, so a slow or closed terminal cannot delay the job.
    """

    def __init__(
        self,
        opened: OpenedJob,
        *,
        with_output: bool = True,
        say: Callable[[str], None] | None = None,
    ) -> None:
        """With `say`, lines go to that function, and there is no live display."""
        self._write = say
        self._folder = opened.folder
        self._events = journal.JournalReader(opened.folder.journal)
        self._events.offset = opened.journal_offset
        self._output = LogReader(opened.folder.log, 0, from_start=False) if with_output else None
        self._console = Console(highlight=False, soft_wrap=True)
        self._live: Live | None = None
        if sys.stdout.isatty() and not (say or self._console.is_dumb_terminal):
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._due = 0.0
        self._shown_step: int | None = None
        self._faults: list[str] = []
        self.incidents: list[tuple[str, ev.Recovered]] = []

    def say(self, *lines: str, style: str = "") -> None:
        """Print lines above the live display."""
        if not lines:
            return
        text = printable("\n".join(lines))
        try:
            if self._write:
                self._write(text)
            elif self._live:
                self._console.print(Text(text, style))
            else:
                print(text, flush=True)
        except OSError:  # the reader has gone away, and the job goes on
            self._live = None

    def update(self, state: JobState, *, last: bool = False) -> None:
        """Print new output and events, and redraw the progress if that is due."""
        self.say(*(self._output.read() if self._output else ()))
        for event in self._events.read():
            self._show(event)
        if time.monotonic() < self._due and not last:
            return
        self._due = time.monotonic() + _DRAW_SECONDS
        status = status_of(self._folder, state, controlled=True, most_nodes=_NODES_SHOWN)
        if self._live and not last:
            self._draw(self._render(status))
        elif status.loss is not None and status.step != self._shown_step:
            self._due, self._shown_step = time.monotonic() + _PLAIN_PROGRESS_SECONDS, status.step
            self.say(f"{format_time()} {progress_line(status)}")

    def close(self, state: JobState) -> None:
        """Print what is left, and remove the live display."""
        self.update(state, last=True)
        self._draw(None)

    def _draw(self, renderable: RenderableType | None) -> None:
        try:
            if self._live and renderable:
                self._live.update(renderable, refresh=True)
            elif self._live:
                self._live.stop()
        except OSError:
            self._live = None

    def _show(self, event: ev.Event) -> None:
        if isinstance(event, ev.Diagnosed):
            self._faults.append(event.reason)
            if event.action in ("fail", "reboot", "replace"):
                return  # the last line says it, or the node's loss did
        elif isinstance(event, ev.Recovered):
            self.incidents.append(("; ".join(self._faults), event))
            self._faults = []
        if (style := _STYLES.get(type(event))) is not None:
            self.say(f"{format_time(event.time)} {narrate(event)}", style=style)

    def _render(self, status: JobStatus) -> RenderableType:
        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=status.total, completed=status.step, width=30)
        state = Text(status.state, "green" if status.state == "training" else "yellow")
        top.add_row(Text(status.name, "bold"), state, bar, count(status.incidents, "incident"))
        nodes = [Text(f"{n.id} {n.role}", _ROLE_STYLES[n.role]) for n in status.nodes]
        rows = [Text(""), top, Text(progress_line(status) if status.total or status.step else "")]
        rows.append(Text("  ").join(nodes))
        for cause, healed in deque(self.incidents, _INCIDENTS_SHOWN):
            line = f"#{healed.incident} {format_recovery_times(healed)}: {cause}"
            rows.append(Text(one_line(line, self._console.width), "dim"))
        return Group(*rows)  # type: ignore[arg-type]
