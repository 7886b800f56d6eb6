"""`regrow.TokenFiles`: a map-style dataset over flat files of token ids."""

import functools
import glob
import io
import math
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.reproducibility import file_checksums
from regrow.training.data.base import whole_number
from regrow.training.util import input_tracker

_ENDINGS = (".bin", ".npy")
_HEADER_BYTES = 4096
_OPEN_FILES = 256


class TokenFile(Protocol):
    """A file of tokens, on a disk or in S3."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def tag(self) -> str: ...

    def read(self, start: int, stop: int) -> bytes: ...


@dataclass(frozen=True)
class _LocalFile:
    name: str
    size: int
    changed: int  # so that a file that was replaced is opened anew
    tag: str  # a checksum of the content. Of very many files, only the first have one

    def read(self, start: int, stop: int) -> bytes:
        """Read without mmap, which would raise SIGBUS if the file were truncated."""
        try:
            opened = _opened(self)
        except FileNotFoundError:
            raise input_tracker.refusal(f"TokenFiles: {self.name}") from None
        data, now = os.pread(opened.number, stop - start, start), os.fstat(opened.number)
        touched = (now.st_size, now.st_mtime_ns) != (self.size, self.changed)
        # The tag of a large file leaves most of it out, so only a small one can be cleared.
        if touched and (
            self.size > file_checksums.MAX_FULL_READ_BYTES or _tag(self.name, now) != self.tag
        ):
            raise input_tracker.refusal(f"TokenFiles: {self.name}")
        return data


class _Descriptor:
    """A file descriptor that closes once the cache and every reader have let go of it."""

    def __init__(self, name: str) -> None:
        self.number = os.open(name, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


@functools.lru_cache(_OPEN_FILES)
def _opened(file: _LocalFile) -> _Descriptor:
    return _Descriptor(file.name)


def _tag(name: str, stats: os.stat_result) -> str:
    return input_tracker.stamp_of(name, stats.st_size, stats.st_ctime_ns)


class _Shard(NamedTuple):
    file: TokenFile
    dtype: np.dtype[Any]
    start: int  # of the tokens, in bytes
    tokens: int


class TokenFiles:
    """A dataset of `(inputs, targets)`: `context` token ids, and the ids that come one later.

    `paths` names files, folders, patterns or `s3://` prefixes. A `.npy` file states its own type.
    Any other holds bare numbers of `dtype`.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        context: int,
        dtype: Any = "uint16",
    ) -> None:
        self._context = whole_number("TokenFiles: context", context, least=1)
        locations = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = [file for location in locations for file in _find(os.fspath(location))]
        self._shards = [_describe(file, dtype) for file in files]
        samples = (max(shard.tokens - 1, 0) // self._context for shard in self._shards)
        self._firsts = [0, *accumulate(samples)]
        if len(self) == 0:
            raise BadInput(
                f"TokenFiles: no file has more than {self._context} tokens, so there is no sample. "
                "Lower `context`, or name longer files."
            )

    @property
    def too_short(self) -> list[str]:
        """The files that give no sample."""
        return [one.file.name for one in self._shards if one.tokens <= self._context]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        index = range(len(self))[index]
        number = bisect_right(self._firsts, index) - 1
        file, dtype, start, _ = self._shards[number]
        start += (index - self._firsts[number]) * self._context * dtype.itemsize
        raw = file.read(start, start + (self._context + 1) * dtype.itemsize)
        window = torch.from_numpy(np.frombuffer(raw, dtype).astype(np.int64))
        return window[:-1].clone(), window[1:]


def _find(location: str) -> Sequence[TokenFile]:
    found: Sequence[TokenFile]
    if is_s3(location):
        found = import_module("regrow.training.data.s3_files").find(location, _ENDINGS)
    else:
        path = Path(location).expanduser().absolute()
        if path.is_dir():
            paths = [one for one in path.rglob("*") if one.suffix in _ENDINGS]
        else:
            pattern = str(Path(location).expanduser())
            matches = [path] if path.exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
            paths = [Path(match).absolute() for match in matches]
        stats = {str(one): one.stat() for one in paths if one.is_file()}
        found = [
            _local(name, stats[name], tagged=number < file_checksums.MAX_FILES)
            for number, name in enumerate(sorted(stats))
        ]
    if not found:
        raise BadInput(
            f"TokenFiles: nothing is found at {location}. Name a file, a pattern, or a folder that "
            "holds .bin or .npy files."
        )
    found = sorted(found, key=lambda file: file.name)
    if input_tracker.watched:
        for file in found[: file_checksums.MAX_FILES]:
            input_tracker.watched.declare(file.name, file.tag)
        if rest := [(file.size, file.tag) for file in found[file_checksums.MAX_FILES :]]:
            input_tracker.watched.declare(
                f"A file of {location}", file_checksums.of_bytes(repr(rest).encode())
            )
    return found


def _local(name: str, stats: os.stat_result, *, tagged: bool) -> _LocalFile:
    try:
        tag = _tag(name, stats) if tagged else ""
    except PermissionError as error:
        raise BadInput(f"TokenFiles: {name} cannot be read: {error}.") from None
    return _LocalFile(name, stats.st_size, stats.st_mtime_ns, tag)


def _describe(file: TokenFile, dtype: Any) -> _Shard:
    try:
        shard = _from_header(file) if file.name.endswith(".npy") else _bare(file, np.dtype(dtype))
    except (ValueError, TypeError, EOFError, PermissionError) as error:
        raise BadInput(f"TokenFiles: {file.name} cannot be read: {error}.") from None
    if shard.dtype.kind not in "iu":
        raise BadInput(f"TokenFiles: {file.name} is of {shard.dtype}. It must be of integers.")
    if shard.start + shard.tokens * shard.dtype.itemsize != file.size:
        raise BadInput(
            f"TokenFiles: the {file.size} bytes of {file.name} do not fit its type, {shard.dtype}. "
            "Name the right `dtype`, or write the file again."
        )
    return shard


def _bare(file: TokenFile, dtype: np.dtype[Any]) -> _Shard:
    return _Shard(file, dtype, 0, file.size // (dtype.itemsize or 1))


def _from_header(file: TokenFile) -> _Shard:
    header, npy = io.BytesIO(file.read(0, min(_HEADER_BYTES, file.size))), np.lib.format
    old = npy.read_magic(header) == (1, 0)
    shape, by_column, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
        header
    )
    if by_column:
        raise ValueError("it is stored column by column. Save np.ascontiguousarray of it")
    return _Shard(file, dtype, header.tell(), math.prod(shape))
