"""The rule for whether a checkpoint is intact, wherever it is stored."""

from collections.abc import Callable

from regrow.core.checkpoint.layout import MARKER, STATE_FILE, CheckpointMarker

_REQUIRED_FILES = (STATE_FILE, ".metadata")


def find_damage(
    marker: CheckpointMarker | None, digest_of: Callable[[str], str | None]
) -> str | None:
    """Returns the first thing that is wrong with a checkpoint, or None if it is intact.

    `marker` is None if it cannot be read. `digest_of` gives a file's SHA-256 in hex, or None if
    there is no such file.
    """
    if marker is None:
        return f"{MARKER} is missing or unreadable"
    for name in dict.fromkeys([*_REQUIRED_FILES, *marker.sha256]):
        # The names come from a file, and must not lead the reader out of the folder.
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            return f"{MARKER} lists {name!r}, which is no file name"
        if (digest := digest_of(name)) is None:
            return f"{name} is missing"
        if digest != marker.sha256.get(name):
            return f"{name} does not match its checksum"
    return None
