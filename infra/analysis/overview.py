"""A job's progress, incidents and timeline, as Prefect's artifacts show them.

Run as a module with a job's name, it prints them as JSON.
"""

import base64
import json
import math
import os
import subprocess
import sys
import time
from datetime import UTC, datetime

from regrow.core.common.model import Model
from regrow.core.common.text import markdown_text, one_line
from regrow.core.common.units import format_seconds
from regrow.core.goodput import summary
from regrow.core.goodput.incidents import IncidentRecord
from regrow.core.goodput.ledger import PARTS, GoodputLedger, GoodputReport
from regrow.infra.analysis import timeline_image
from regrow.infra.analysis.goodput_reader import GoodputReader
from regrow.infra.state import live_progress
from regrow.infra.state.home import JobFolder

# The ledger holds every incident. For a longer journal it is built in a child process, whose memory
# is then freed.
LONG_JOURNAL_BYTES = 2**20
_MOST_ROWS = 200
_TIMEOUT_SECONDS = 600.0


class Overview(Model):
    """The contents of a job's three artifacts."""

    headline: str
    percent: float
    incidents: str  # rows, as JSON
    page: str
    cpu_seconds: float = 0.0  # of that process


class OverviewSource:
    """Builds a job's overview, in bounded memory however long the job runs."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._goodput_reader: GoodputReader | None = GoodputReader(folder)

    def read(self) -> Overview:
        """Return the overview as of now."""
        if self._goodput_reader and self._folder.journal.stat().st_size < LONG_JOURNAL_BYTES:
            return _overview(self._goodput_reader.read_report(), self._folder)
        self._goodput_reader = None
        printed = subprocess.check_output(
            [sys.executable, "-P", "-m", __name__, self._folder.name],
            stdin=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
        )
        return Overview.model_validate_json(printed)


def _overview(account: GoodputReport, folder: JobFolder) -> Overview:
    ledger, total = account.ledger, live_progress.read(folder).total
    done = 100.0 if ledger.state == "succeeded" else 100 * ledger.step / (total or math.inf)
    step = f", step {ledger.step}{f' of {total}' if total else ''}" if ledger.step else ""
    return Overview(
        headline=f"{ledger.state}{step}",
        percent=min(done, 100.0),
        incidents=json.dumps(_rows(ledger)),
        page=_page(account),
    )


def _rows(ledger: GoodputLedger) -> list[dict[str, object]]:
    """Return the table of incidents, the newest first."""
    return [_row(incident, ledger.ended) for incident in reversed(ledger.incidents[-_MOST_ROWS:])]


def _row(incident: IncidentRecord, now: float) -> dict[str, object]:
    phases = ", ".join(f"{name} {format_seconds(one)}" for name, one in incident.phases.items())
    return {  # Prefect wraps no cell, so the short ones come first
        "Incident": incident.number,
        "Time (UTC)": f"{datetime.fromtimestamp(incident.began, UTC):%Y-%m-%d %H:%M:%S}",
        "Cause": summary.cause_in_words(incident.cause),
        "Culprit": summary.culprit_of(incident),
        "Down for": format_seconds(max((incident.ended or now) - incident.began, 0)),
        "What happened": one_line(incident.reason, 300),
        "Action": one_line(": ".join(filter(None, [incident.action, incident.remedy])), 160),
        "Tier": incident.rung or "",
        "Phases": phases or incident.outcome,
        "Evidence": one_line(incident.evidence.rstrip().rpartition("\n")[2], 200),
    }


def _page(account: GoodputReport) -> str:
    ledger = account.ledger
    image = base64.b64encode(timeline_image.draw(account)).decode()
    rows = [
        f"| {summary.PART_STYLES[part].label} | {format_seconds(ledger.seconds[part])} "
        f"| {ledger.seconds[part] / (ledger.wall_seconds or 1):.1%} "
        f"| {summary.format_node_hours(ledger.node_hours[part])} |"
        for part in PARTS
        if ledger.seconds[part] or ledger.node_hours[part]
    ]
    return "\n\n".join(
        [
            markdown_text(" ".join(summary.summary(ledger))),
            f"![The timeline](data:image/png;base64,{image})",
            "\n".join(["| Part | Time | Share | Node-hours |", "| --- " * 4 + "|", *rows]),
            f"`regrow report {ledger.name}` writes the whole report, with all the evidence.",
        ]
    )


def _print(folder: JobFolder) -> None:
    os.nice(10)  # the next recovery may have begun
    found = _overview(GoodputReader(folder).read_report(), folder)
    found = found.model_copy(update={"cpu_seconds": time.process_time()})
    sys.stdout.buffer.write(found.model_dump_json().encode())


if __name__ == "__main__":
    _print(JobFolder(sys.argv[1]))
