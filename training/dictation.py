"""The writer process: a short-lived fork of the agent's that writes snapshots to its disk."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from regrow.core import checkpoint as layout
from regrow.core import json_lines
from regrow.core import vault_messages as protocol
from regrow.core.events import CheckpointSaved, Report
from regrow.core.messages import Dictation
from regrow.training import last_save, scribe
from regrow.training.scattered import Scattered, newest_in_vaults
from regrow.training.store import Store
from regrow.training.vaults import Lines


def take_dictation(link: int) -> Dictation:
    """Reads one write request from the agent's socket, carries it out, and returns the reply."""
    with open(link, "rb", closefd=False) as file:
        message = json_lines.decode(Dictation, file.readline())

    def report(event: Report) -> None:
        os.write(link, json_lines.encode(event))

    try:
        reply = _write(protocol.REQUEST.validate_json(message.text), message.key, report)
    except (OSError, layout.Fenced) as error:
        reply = protocol.Answer(error=str(error))
    return Dictation(text=reply.model_dump_json())


def _write(
    request: protocol.Request, key: str, report: Callable[[Report], None]
) -> protocol.Answer:
    if isinstance(request, protocol.WriteAll):
        return _write_all(request, report)
    assert isinstance(request, protocol.WritePart)
    if not Path(request.folder).is_dir():  # its name is new, so no other disk has one like it
        return protocol.Answer()
    return protocol.Answer(written=scribe.write_part(Lines(key), request).model_dump())


def _write_all(request: protocol.WriteAll, report: Callable[[Report], None]) -> protocol.Answer:
    plan, save, began = request.plan, request.save, time.monotonic()
    if request.key:
        contents = Scattered(request.key, plan.restore.snapshot_key, save.snapshot_addresses or ())
        contents.delegates = False
    elif newest := newest_in_vaults(plan, save):
        contents = newest
    else:
        return protocol.Answer()
    fence = layout.Fence(epoch=plan.run_epoch, generation=plan.generation)

    def attempt() -> CheckpointSaved:
        path, seconds = Store.of(plan).save(contents, lambda: fence), time.monotonic() - began
        return CheckpointSaved(step=contents.step, path=str(path), seconds=seconds)

    if request.key or not save.final:
        return protocol.Answer(saved=attempt())
    report(last_save.insist(attempt, contents, plan, plan.checkpoint.last_save_seconds, report))
    return protocol.Answer()
