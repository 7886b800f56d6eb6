"""The writer process: a short-lived fork of the agent's that writes snapshots to its disk."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from regrow.core.checkpoint import layout, snapshot_protocol
from regrow.core.job.events import AgentReport, CheckpointSaved
from regrow.core.protocol import json_lines
from regrow.core.protocol.messages import ChildPayload
from regrow.training.checkpoint.disk import final_save, shard_writer
from regrow.training.checkpoint.disk.checkpoint_folder import CheckpointFolder
from regrow.training.checkpoint.disk.sharded_snapshot import ShardedSnapshot, newest_in_memory
from regrow.training.checkpoint.memory.client import SnapshotClient


def serve_write_request(link: int) -> ChildPayload:
    """Reads one write request from the agent's socket, carries it out, and returns the reply."""
    with open(link, "rb", closefd=False) as file:
        message = json_lines.decode(ChildPayload, file.readline())

    def report(event: AgentReport) -> None:
        os.write(link, json_lines.encode(event))

    try:
        reply = _write(snapshot_protocol.REQUEST.validate_json(message.text), message.key, report)
    except (OSError, layout.Fenced) as error:
        reply = snapshot_protocol.SnapshotReply(error=str(error))
    return ChildPayload(text=reply.model_dump_json())


def _write(
    request: snapshot_protocol.SnapshotRequest, key: str, report: Callable[[AgentReport], None]
) -> snapshot_protocol.SnapshotReply:
    if isinstance(request, snapshot_protocol.WriteAll):
        return _write_all(request, report)
    assert isinstance(request, snapshot_protocol.WritePart)
    if not Path(request.folder).is_dir():  # its name is new, so no other disk has one like it
        return snapshot_protocol.SnapshotReply()
    return snapshot_protocol.SnapshotReply(
        written=shard_writer.write_part(SnapshotClient(key), request).model_dump()
    )


def _write_all(
    request: snapshot_protocol.WriteAll, report: Callable[[AgentReport], None]
) -> snapshot_protocol.SnapshotReply:
    plan, save, began = request.plan, request.save, time.monotonic()
    if request.key:
        contents = ShardedSnapshot(
            request.key, plan.restore.snapshot_key, save.snapshot_addresses or ()
        )
        contents.delegates = False
    elif newest := newest_in_memory(plan, save):
        contents = newest
    else:
        return snapshot_protocol.SnapshotReply()
    fence = layout.Fence(epoch=plan.run_epoch, generation=plan.generation)

    def attempt() -> CheckpointSaved:
        path, seconds = (
            CheckpointFolder.of(plan).save(contents, lambda: fence),
            time.monotonic() - began,
        )
        return CheckpointSaved(step=contents.step, path=str(path), seconds=seconds)

    if request.key or not save.final:
        return snapshot_protocol.SnapshotReply(saved=attempt())
    report(
        final_save.save_with_fallback(
            attempt, contents, plan, plan.checkpoint.final_save_seconds, report
        )
    )
    return snapshot_protocol.SnapshotReply()
