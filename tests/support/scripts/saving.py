"""A save that is killed at a chosen stage, for a child process to run."""

import itertools
import os
import signal
import sys

import torch

from regrow.core.checkpoint.layout import Fence
from regrow.core.checkpoint.peer_transfer import SavedValues
from regrow.core.config.spec import CheckpointSpec
from regrow.training.checkpoint.disk.checkpoint_folder import CheckpointFolder
from regrow.training.state.snapshot import Snapshot, SnapshotMetadata

FENCE = Fence(epoch=1, generation=1)


def store_in(folder):
    return CheckpointFolder(CheckpointSpec(path=str(folder), keep=1), "job")


def snapshot_at(step):
    metadata = SnapshotMetadata(step=step, schedule={}, parts={}, values=SavedValues())
    return Snapshot(metadata, {"model.weight": torch.arange(100.0) + step})


def save_and_die(folder, step, stage):
    """Every opening, renaming and removal of a file in the folder is a stage."""
    stages = itertools.count(1)

    def watch(event, arguments):
        touches = event in ("open", "os.rename", "os.mkdir") and str(folder) in str(arguments[0])
        if (touches or event in ("os.remove", "os.rmdir")) and next(stages) == stage:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    store_in(folder).save(snapshot_at(step), lambda: FENCE)
    os._exit(0)
