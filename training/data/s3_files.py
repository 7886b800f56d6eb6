"""Reads files in S3 in blocks, through a cache on the node's disk that its workers share."""

import contextlib
import fnmatch
import functools
import hashlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import boto3
from botocore import exceptions

from regrow.core.common.errors import BadInput
from regrow.core.protocol.messages import CACHE_VARIABLE
from regrow.training.data import cache
from regrow.training.util.files import atomic_write

T = TypeVar("T")

BLOCK_BYTES = 2**20
# Checkpoints need the disk more. With less than this share free, blocks are read and not kept.
_FREE_SHARE = 0.1
_GIVE_UP_SECONDS = 300.0
_RETRY_SECONDS = 2.0
_BLOCKS_PER_TRIM = 4096
_blocks_kept = itertools.count()
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


@dataclass(frozen=True)
class RemoteFile:
    """An S3 object, pinned to its ETag."""

    name: str
    size: int
    tag: str

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of bytes, fetching the blocks that are not cached."""
        pieces = []
        for block in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
            first = block * BLOCK_BYTES
            span = slice(max(start - first, 0), min(stop - first, BLOCK_BYTES))
            pieces.append(self._cached(block, span) or self._fetch(block)[span])
        return b"".join(pieces)

    def _block_path(self, block: int) -> Path:
        root = os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache" / "regrow"
        digest = hashlib.sha256(f"{self.name} {self.tag}".encode()).hexdigest()
        return Path(root, digest[:32], str(block))

    def _cached(self, block: int, span: slice) -> bytes | None:
        with contextlib.suppress(OSError), self._block_path(block).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), span.stop - span.start, span.start)
        return None

    def _fetch(self, block: int) -> bytes:
        bucket, key = _split(self.name)
        span = f"bytes={block * BLOCK_BYTES}-{min((block + 1) * BLOCK_BYTES, self.size) - 1}"
        request = {"Bucket": bucket, "Key": key, "Range": span, "IfMatch": self.tag}
        data: bytes = _with_retries(self.name, lambda s3: s3.get_object(**request)["Body"].read())
        with contextlib.suppress(OSError):
            _store_block(self._block_path(block), data)
        return data


def find(url: str, endings: tuple[str, ...]) -> list[RemoteFile]:
    """Return one object, those that match a pattern, or those with `endings` under a prefix."""
    bucket, key = _split(url)
    request = {"Bucket": bucket, "Prefix": re.split(r"[*?\[]", key)[0]}
    folder = f"{key.rstrip('/')}/".lstrip("/")

    def listed(s3: Any) -> list[Any]:
        pages = s3.get_paginator("list_objects_v2").paginate(**request)
        return [one for page in pages for one in page.get("Contents", [])]

    def matches(name: str) -> bool:
        inside = name.startswith(folder) and name.endswith(endings)
        return not name.endswith("/") and (inside or name == key or fnmatch.fnmatchcase(name, key))

    files = [
        RemoteFile(f"s3://{bucket}/{one['Key']}", one["Size"], one["ETag"])
        for one in _with_retries(url, listed)
        if matches(one["Key"])
    ]
    for file in files:
        cache.use(file._block_path(0).parent)
    return files


def _store_block(path: Path, data: bytes) -> None:
    """Write a block so that it appears whole or not at all, even after a power loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if next(_blocks_kept) % _BLOCKS_PER_TRIM == 0:
        cache.trim(path.parents[1])
    disk = shutil.disk_usage(path.parent)
    if disk.free < disk.total * _FREE_SHARE:
        return
    with atomic_write(path, path.with_name(f".{path.name}-{os.getpid()}")) as draft:
        draft.write_bytes(data)


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


@functools.cache
def _client(pid: int) -> Any:
    """Make one client for each process, as a fork must not share its parent's connections."""
    return boto3.Session().client("s3")


def _with_retries(url: str, work: Callable[[Any], T]) -> T:
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while True:
        try:
            return work(_client(os.getpid()))
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            response = getattr(error, "response", None) or {}
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 412:
                raise BadInput(
                    f"TokenFiles: {url} was changed while the job was reading it. Put it back, or "
                    "run the job again to go on with the new one."
                ) from None
            if not (isinstance(error, _TRANSIENT_ERRORS) or status >= 500 or status in (408, 429)):
                advice = "Check the name, and that this node has the right to read it"
                raise BadInput(f"TokenFiles: {url} cannot be read: {error}. {advice}.") from None
            if time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)
