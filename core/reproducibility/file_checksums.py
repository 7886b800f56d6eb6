"""Checksums ("stamps") of the files that a script reads.

Every worker imports this as it starts, so it imports no third-party library.
"""

import zlib
from typing import BinaryIO

FOLDER_VARIABLE = "REGROW_INPUTS"  # where a node keeps its workers' notes and the run's record
MAX_FILES = 128
MAX_FULL_READ_BYTES = 4 * 2**20
DATASET = "<dataset>"  # stands among the files for what `run.data` was given
SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".json")
_BLOCKS, _BLOCK_BYTES = 16, 4096
# torch.save, safetensors, Arrow and the like write these natively, where Python cannot see it.
_WRITTEN_UNSEEN = (
    *(".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors", ".pkl", ".model", ".state"),
    *(".h5", ".hdf5", ".arrow", ".feather", ".parquet", ".db", ".sqlite", ".mdb"),
)


def of_bytes(content: bytes) -> str:
    """Return the checksum of some bytes."""
    return f"{len(content)}-{zlib.crc32(content):08x}"


def of_file(file: BinaryIO, size: int) -> str:
    """Return a file's checksum. Of a large file, only the size and evenly spaced blocks count."""
    if size <= MAX_FULL_READ_BYTES:
        return of_bytes(file.read(size))
    checksum = 0
    for block in range(_BLOCKS):
        file.seek((size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
        checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    return f"{size}-{checksum:08x}"


def may_be_written_unseen(name: str) -> bool:
    """Return whether native code may write such a file, where Python's audit hook cannot see it."""
    return name.endswith(_WRITTEN_UNSEEN) or "." not in name.rpartition("/")[2]


def format_names(names: list[str]) -> str:
    """Return the first three names, and how many more there are."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
