"""What an adapter needs when it cannot protect a loop, and resumes from the framework's files."""

import os
import zipfile
from pathlib import Path

from regrow.training.frameworks.common.versions import KnownReleases


def explain(caller: str, reason: str) -> str:
    """Return the notice that a loop, such as `Trainer.train`, is not protected."""
    return (
        f"{caller} is not protected, as {reason}. After a fault it resumes from its own newest "
        "whole checkpoint, so it repeats the steps since then"
    )


def unknown_release(library: str, version: str, known: KnownReleases) -> str | None:
    """Return the reason for `explain` if a library's version is not known to work."""
    if known.includes(version):
        return None
    return f"{library} {version} is outside the releases that are known to work ({known})"


def run_id() -> str:
    """Return what identifies the job. `--resume` keeps it, and `--fresh` does not."""
    return os.environ.get("TORCHELASTIC_RUN_ID", "")


def is_restart() -> bool:
    """Whether the script has been started before in this run."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


def is_cut_short(path: Path) -> bool:
    """Whether a file is the beginning of what `torch.save` writes, and lacks the end."""
    with path.open("rb") as file:
        return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(path)
