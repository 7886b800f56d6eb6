"""A short-lived fork of the agent's, which writes from the vaults to this node's disk."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from regrow.core import checkpoint as layout
from regrow.core import json_lines
from regrow.core import vault_messages as vm
from regrow.core.events import CheckpointSaved, Report
from regrow.core.messages import Dictation
from regrow.training import last_save, scribe
from regrow.training.scattered import Scattered, newest_in_vaults
from regrow.training.store import Store
from regrow.training.vaults import Lines


def take_dictation(link: int) -> Dictation:
    with open(link, "rb", closefd=False) as file:
        order = json_lines.decode(Dictation, file.readline())

    def report(event: Report) -> None:
        os.write(link, json_lines.encode(event))

    try:
        answer = _carry_out(vm.REQUEST.validate_json(order.text), order.key, report)
    except (OSError, layout.Fenced) as error:
        answer = vm.Answer(error=str(error))
    return Dictation(text=answer.model_dump_json())


def _carry_out(request: vm.Request, key: str, report: Callable[[Report], None]) -> vm.Answer:
    if isinstance(request, vm.WriteAll):
        return _write_all(request, report)
    assert isinstance(request, vm.WritePart)
    if not Path(request.folder).is_dir():  # its name is new, so no other disk has one like it
        return vm.Answer()
    return vm.Answer(written=scribe.write_part(Lines(key), request).model_dump())


def _write_all(order: vm.WriteAll, report: Callable[[Report], None]) -> vm.Answer:
    plan, save, began = order.plan, order.save, time.monotonic()
    if order.key:
        contents = Scattered(order.key, plan.restore.vault_key, save.vaults or ())
        contents.delegates = False
    elif newest := newest_in_vaults(plan, save):
        contents = newest
    else:
        return vm.Answer()
    fence = layout.Fence(epoch=plan.epoch, generation=plan.generation)

    def attempt() -> CheckpointSaved:
        path, seconds = Store.of(plan).save(contents, lambda: fence), time.monotonic() - began
        return CheckpointSaved(step=contents.step, path=str(path), seconds=seconds)

    if order.key or not save.last:
        return vm.Answer(saved=attempt())
    report(last_save.insist(attempt, contents, plan, plan.checkpoint.last_save_seconds, report))
    return vm.Answer()
