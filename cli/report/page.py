"""Renders the report's HTML page, and writes it."""

import base64
import hashlib
import json
import re
from datetime import datetime
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from regrow.cli.report.timeline_data import timeline_data
from regrow.core.common.errors import BadInput
from regrow.core.common.text import one_line, printable
from regrow.core.common.units import count, format_money, format_seconds
from regrow.core.goodput import summary
from regrow.core.goodput.incidents import IncidentRecord
from regrow.core.goodput.ledger import PARTS, GoodputReport
from regrow.infra.analysis.goodput_reader import GoodputReader
from regrow.infra.state import curve
from regrow.infra.state.home import JobFolder

_HERE = Path(__file__).parent
_POINTS_READ = 60_000
# Shared out among the incidents, so that 500 of them leave the page under 5 MB.
_TEXT_BYTES = 2_400_000
_MIN_TEXT_BYTES = 1200


def write_report(name: str, output: Path | None, price: float | None, *, as_json: bool) -> None:
    """Write a job's report and print its summary, or print its goodput ledger as JSON."""
    folder = JobFolder.existing(name)
    account = GoodputReader(folder).read_report(price)
    if output or not as_json:
        output = output or Path(f"{name}-report.html")
        _write(output, render(account, curve.sample(folder.curve, _POINTS_READ)), folder)
    if as_json:
        print(json.dumps(account.ledger.model_dump(mode="json"), indent=2))
    else:
        print(printable("\n".join([*summary.summary(account.ledger), f"The report is {output}"])))


def _write(output: Path, page: str, folder: JobFolder) -> None:
    if output.suffix.lower() not in (".html", ".htm"):
        raise BadInput(
            f"-o {output}: the report is an HTML page, so its name must end in .html, as in "
            f"{folder.name}.html. For the figures alone, use --json."
        )
    try:
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise BadInput(
            f"-o {output}: cannot write it ({error.strerror}). Name a file in a folder that "
            f"exists, such as {folder.name}.html."
        ) from None


def render(account: GoodputReport, points: list[curve.CurvePoint]) -> str:
    """Return the report as one self-contained HTML page."""
    ledger, started = account.ledger, account.state.started
    assert started
    zone = datetime.fromtimestamp(ledger.began).astimezone()
    offset = zone.utcoffset()

    def moment(time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
        return datetime.fromtimestamp(time, zone.tzinfo).strftime(form)

    def event_lines(incident: IncidentRecord) -> str:
        return "\n".join(f"{moment(time, '%H:%M:%S')} {line}" for time, line in incident.events)

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    pages.filters.update(seconds=format_seconds, money=format_money, moment=moment, count=count)
    pages.filters.update(within=_within, with_code=_with_code, one_line=one_line)
    script = (_HERE / "timeline.js").read_text(encoding="utf-8")
    return pages.get_template("page.html").render(
        ledger=ledger,
        machines=account.machines,
        words=summary,
        event_lines=event_lines,
        parts=PARTS,
        advice=summary.advice(ledger, started.spares),
        text_bytes=max(_TEXT_BYTES // max(len(ledger.incidents), 1), _MIN_TEXT_BYTES),
        zone=zone.tzname(),
        data=timeline_data(account, points) | {"offset": offset.total_seconds() if offset else 0},
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _within(text: str, size: int) -> str:
    """Shorten a text to `size` bytes of HTML, keeping its beginning and its end."""
    text = printable(text)
    keep, shown = min(len(text), size), text
    while len(escape(shown).encode()) > size:
        keep = keep * 3 // 4
        gap = "\n[... `regrow events --json` has the rest ...]\n"
        shown = text[: keep // 3] + gap + text[len(text) - keep * 2 // 3 :]
    return shown


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
