"""Finds the Trainer's newest whole checkpoint. A kill can cut one short, as it writes in place."""

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from regrow.training.frameworks.common import fallback
from regrow.training.frameworks.common.patches import Patches
from regrow.training.util.agent_link import notify
from regrow.training.util.resuming import resuming

Checkpoint = str | bool | None
STATE_FILE = "trainer_state.json"
# Names the job, and the call of `train` in it, that wrote a checkpoint.
_WRITER_FILE = "regrow-writer.txt"
_UNFINISHED_FILE = "checkpoint-is-incomplete.txt"
_PLACEHOLDER = "checkpoint-held-by-regrow"
_calls = itertools.count(1)


def patch(module: ModuleType) -> None:
    """Have `get_last_checkpoint` of `transformers.trainer_utils` pass over cut-short folders."""
    plain = module.get_last_checkpoint

    @functools.wraps(plain)
    def get_last_checkpoint(folder: Any) -> str | None:
        newest = next(iter(whole_checkpoints(folder)), None)
        # transformers' example scripts refuse an output folder that has files and no checkpoint.
        # The files are this job's own, as the script has passed that check once.
        refuses_files = "listdir" in sys._getframe(1).f_code.co_names
        if not newest and refuses_files and any(Path(folder).iterdir()):
            is_again = fallback.is_restart() or resuming()
            return str(Path(folder, _PLACEHOLDER)) if is_again else None
        return newest

    # The fork server may have loaded these, with the name bound, before this worker was forked.
    for one in (module, *map(sys.modules.get, ("transformers", "transformers.trainer"))):
        if one is not None and vars(one).get("get_last_checkpoint") is plain:
            vars(one)["get_last_checkpoint"] = get_last_checkpoint


def without_placeholder(checkpoint: Checkpoint) -> Checkpoint:
    """Return the script's `resume_from_checkpoint`, or None if it only stands for no checkpoint."""
    return None if str(checkpoint).endswith(_PLACEHOLDER) else checkpoint


def whole_checkpoints(folder: str) -> list[str]:
    """List the checkpoints in an output folder that were written to their end, newest first."""
    paths = [one for one in Path(folder).iterdir() if re.fullmatch(r"checkpoint-\d+", one.name)]
    paths.sort(key=lambda one: -int(one.name.partition("-")[2]))
    # Each rank writes its own random state, and rank 0 does not wait for the others.
    ranks = {path: len(list(path.glob("rng_state*.pth"))) for path in paths}
    expected = min(int(os.environ.get("WORLD_SIZE", 1)), max(ranks.values(), default=0))
    return [str(path) for path in paths if ranks[path] >= expected and _has_whole_files(path)]


def train_from_newest(
    trainer: Any, train_from: Callable[[Checkpoint], Any], own: Checkpoint
) -> Any:
    """Train from the newest whole checkpoint that this call has written before, or else `own`.

    The output folder may also hold checkpoints of other jobs, so each is marked with its writer.
    """
    writer, folder = f"{fallback.run_id()} {next(_calls)}\n", trainer.args.output_dir

    def mark(on_save: Callable[..., Any], args: Any, state: Any, *rest: Any, **more: Any) -> Any:
        saved = Path(folder, f"checkpoint-{state.global_step}")
        if args.should_save and saved.is_dir():
            (saved / _WRITER_FILE).write_text(writer)
        return on_save(args, state, *rest, **more)

    # Without the optimizer's state, going on from a checkpoint would give another result.
    is_usable = Path(folder).is_dir() and not trainer.args.save_only_model
    found = whole_checkpoints(folder) if is_usable else []
    newest = next((path for path in found if _writer_of(path) == writer), None)
    if newest:
        notify(f"the Trainer resumes from {newest}")
    elif fallback.is_restart():
        notify(f"{folder} has no whole checkpoint of this job, so the Trainer begins again")
    with Patches() as patches:
        patches.wrap(trainer.callback_handler, "on_save", mark)
        return train_from(newest or own)


def _writer_of(checkpoint: str) -> str | None:
    path = Path(checkpoint, _WRITER_FILE)
    return path.read_text() if path.is_file() else None


def _has_whole_files(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / STATE_FILE).read_bytes())  # rank 0 writes it last
        # A step that is repeated writes its checkpoint again, over the first.
        files = [path for path in checkpoint.rglob("*") if path.is_file()]
        return not any(path.name == _UNFINISHED_FILE or _is_cut_short(path) for path in files)
    except (OSError, ValueError):
        return False


def _is_cut_short(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return path.suffix in (".pt", ".pth", ".bin") and fallback.is_cut_short(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))
        ends = [one["data_offsets"][1] for name, one in header.items() if name != "__metadata__"]
        return size < file.tell() + max(ends, default=0)
