"""`regrow diagnose`: finds known faults in a log, and prints the action that they call for."""

import codecs
import json
import sys
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import cast

from regrow.core.common.errors import BadInput
from regrow.core.health import classify

_BLOCK_BYTES = 2**20
_PATTERN_SECONDS = 10.0
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"PK\x03\x04")


def diagnose_log(file: str, job: Path | None, *, each: bool, as_json: bool) -> None:
    """Print the most serious signal in a log, or with `each` every one as it is read."""
    overrides = {}
    if job:
        from regrow.infra.jobs import specs

        overrides = specs.from_file(job).health.signals
    table = classify.SignalClassifier(overrides, _PATTERN_SECONDS)
    signals = (signal for text in _blocks(file) for signal in table.read(text))
    if each:
        signals = (signal for signal in signals if signal.action != "ignore")
    for signal in signals if each else [classify.strongest(signals)]:
        facts = {"action": signal.action, "cause": signal.cause, "evidence": classify.shown(signal)}
        template = (
            "{action} ({cause}): {evidence}" if signal.evidence else "ignore: no known signal"
        )
        print(json.dumps(facts) if as_json else template.format(**facts), flush=True)


def _blocks(file: str) -> Iterator[str]:
    try:
        with (
            cast(BufferedReader, sys.stdin.buffer) if file == "-" else Path(file).open("rb") as log
        ):
            yield from _whole_lines(log, file)
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}. Name a log file, or -.") from None


def _whole_lines(log: BufferedReader, file: str) -> Iterator[str]:
    """Yield blocks of whole lines as they arrive, so that a pipe which stays open is read too."""
    if (head := log.peek(8)).startswith(_COMPRESSED):
        raise BadInput(
            f"{file} is compressed. Unpack it into a pipe: zcat FILE | regrow diagnose -"
        )
    # Bad bytes are replaced, as logs often hold some. In UTF-16 that would hide every fault.
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadInput(f"{file} is not UTF-8 text, as it starts like UTF-16. Save it as UTF-8.")
    decoder, rest = codecs.getincrementaldecoder("utf-8-sig")("replace"), ""
    while data := log.read1(_BLOCK_BYTES):
        lines, _, rest = (rest + decoder.decode(data).replace("\r", "\n")).rpartition("\n")
        if len(rest) > _BLOCK_BYTES:
            lines, rest = f"{lines}\n{rest}", ""
        yield lines
    yield rest
