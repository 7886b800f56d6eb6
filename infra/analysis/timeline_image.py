"""Draws a job's timeline as a small PNG.

This runs in the controller's process, where a plotting library would hold the GIL for a second.
Pillow takes milliseconds.
"""

import io

from PIL import Image, ImageDraw, ImageFont

from regrow.core.common.units import format_seconds
from regrow.core.goodput.ledger import GoodputReport
from regrow.core.goodput.summary import PART_STYLES

_WIDTH, _LEFT, _RIGHT = 900, 76, 884
_JOB_TOP, _LANES_TOP, _LANE, _MAX_LANES_HEIGHT = 40, 66, 16, 320
_INK, _MARK = "#39414d", "#b3121b"
_MAX_NUMBERED = 20


def draw(account: GoodputReport) -> bytes:
    """Return a PNG with one lane for the job, one for each node, and a dot for each incident."""
    ledger = account.ledger
    length = max(ledger.ended - ledger.began, 1e-3)
    nodes = sorted(
        {period.node for period in account.node_spans}, key=lambda node: (len(node), node)
    )
    each = min(_LANE, _MAX_LANES_HEIGHT / max(len(nodes), 1))
    tops = {node: _LANES_TOP + round(at * each) for at, node in enumerate(nodes)}
    bottom, thick = _LANES_TOP + round(len(nodes) * each), max(int(each) - 2, 1)
    image = Image.new("RGB", (_WIDTH, bottom + 50), "white")
    pen = ImageDraw.Draw(image)
    pen.font = ImageFont.load_default(12)

    def x_of(time: float) -> int:
        return _LEFT + round((time - ledger.began) / length * (_RIGHT - _LEFT))

    for span in account.spans:
        image.paste(PART_STYLES[span.part].colour, (x_of(span.start), _JOB_TOP, x_of(span.end), 58))
    job = image.crop((0, _JOB_TOP, _WIDTH, _JOB_TOP + thick))
    for period in account.node_spans:
        left, right, top = x_of(period.start), x_of(period.end), tops[period.node]
        if period.part == "as the job":
            image.paste(job.crop((left, 0, right, thick)), (left, top))
        else:
            image.paste(PART_STYLES[period.part].colour, (left, top, right, top + thick))
    for name, top in [("job", _JOB_TOP + 2), *list(tops.items())[:: round(_LANE / each + 0.49)]]:
        pen.text((_LEFT - 6, top + 7), name, _INK, anchor="rm")
    for quarter in range(5):
        label = format_seconds(length * quarter / 4) if quarter else "0"
        anchor = "rm" if quarter == 4 else "mm"
        pen.text((x_of(ledger.began + length * quarter / 4), 9), label, _INK, anchor=anchor)
    few = len(ledger.incidents) <= _MAX_NUMBERED
    for incident in ledger.incidents:
        x = x_of(incident.began)
        _dot(pen, x, 29, 8 if few else 1)
        if few:
            pen.text((x, 29), str(incident.number), "white", anchor="mm")
        for node in tops.keys() & incident.culprits:
            _dot(pen, x, tops[node] + thick // 2, 4 if each == _LANE else 1)
    _legend(pen, bottom + 10)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _legend(pen: ImageDraw.ImageDraw, top: int) -> None:
    for at, style in enumerate(PART_STYLES.values()):
        x, y = _LEFT + at % 5 * 164, top + at // 5 * 18
        pen.rectangle((x, y, x + 9, y + 9), style.colour)
        pen.text((x + 15, y + 5), style.label, _INK, anchor="lm")


def _dot(pen: ImageDraw.ImageDraw, x: int, y: int, radius: int) -> None:
    pen.ellipse((x - radius, y - radius, x + radius, y + radius), _MARK)
