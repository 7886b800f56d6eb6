"""Tokenizes text and JSON Lines once, into a cache on the node's disk that workers share."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from regrow.core.common.errors import BadInput
from regrow.core.common.units import count
from regrow.core.protocol.messages import CACHE_VARIABLE
from regrow.training.data import cache
from regrow.training.recipes import lines
from regrow.training.recipes.encoding import Encoder, MaskedIds
from regrow.training.recipes.hub import Tokenizer
from regrow.training.recipes.sources import DataFile, remark

# Added to the id that opens a document. An end token would not do: a chat that has been written
# out as text has one after each turn.
OPENS_A_DOCUMENT = 2**30

_FORMAT = 2
# A tokenizer needs many times the memory of the text that it is given at once.
_PIECE_CHARACTERS = 2**16
_UP_TO_THE_LAST_GAP = re.compile(r"(?s).*\S(?= \S)")


class Tokenized:
    """The samples of one cache entry, mapped from the disk."""

    def __init__(self, folder: Path) -> None:
        self.remarks: list[str] = json.loads((folder / "remarks.json").read_bytes())
        self._starts = np.memmap(folder / "starts", np.int64, "r")
        self._ids = np.memmap(folder / "ids", np.int32, "r") if len(self) else np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> MaskedIds:
        return self._ids[self._starts[index] : self._starts[index + 1]]


def tokenize(
    sources: list[DataFile], tokenizer: Tokenizer, context: int, *, packs: bool
) -> Tokenized:
    """Return the files' samples from the cache, tokenizing them first if no worker has."""
    root = Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache" / "regrow")
    folder = root / f"tokenized-{_fingerprint(sources, tokenizer, context, packs)}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            cache.use(folder)
            if not folder.exists():
                cache.trim(root)
                _fill(folder, sources, Encoder(tokenizer), context, packs)
    except OSError as error:
        raise BadInput(
            f"recipe: the tokenized data cannot be kept in {root}: {error.strerror}. Set "
            f"{CACHE_VARIABLE} in `env` to a folder that has room."
        ) from None
    return Tokenized(folder)


def _fingerprint(sources: list[DataFile], tokenizer: Tokenizer, context: int, packs: bool) -> str:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    special = [tokenizer.chat_template, tokenizer.bos_token_id, tokenizer.eos_token_id]
    files = [(source.name, source.version) for source in sources]
    facts = json.dumps([_FORMAT, files, context, packs, rules, special], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()[:32]


def _fill(
    folder: Path, sources: list[DataFile], encoder: Encoder, context: int, packs: bool
) -> None:
    """Write a cache entry that appears whole or not at all, even after a power loss."""
    (draft := folder.with_suffix(".draft")).mkdir(exist_ok=True)
    try:
        with (
            (draft / "ids").open("wb") as ids,
            (draft / "starts").open("wb") as starts,
            (draft / "remarks.json").open("wb") as remarks,
        ):
            writer = _Writer(ids, starts, context, packs)
            empty = []
            for source in sources:
                before = writer.taken
                read = _read_text if source.kind == "text" else _read_records
                with source.open() as stream:
                    read(lines.numbered(source.name, stream), encoder, writer)
                empty += [source.name] if writer.taken == before else []
            notes = writer.finish() + remark(empty, "with nothing to read")
            remarks.write(json.dumps(notes).encode())
            for file in (ids, starts, remarks):
                file.flush()
                os.fsync(file.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class _Writer:
    """Writes samples. Packed documents follow each other in one; an example is its own sample."""

    def __init__(self, ids: IO[bytes], starts: IO[bytes], context: int, packs: bool) -> None:
        self._ids, self._starts, self._context = ids, starts, context
        self._packs, self._written = packs, 0
        self.taken = 0  # documents and examples
        self._pending: list[int] = []
        self._noted: dict[str, tuple[int, lines.LineLocation]] = {}
        starts.write(np.int64(0).tobytes())

    def begin_document(self, ids: list[int]) -> None:
        self.taken += 1
        if not self._packs:
            self._flush()
        self.add_text([ids[0] + OPENS_A_DOCUMENT, *ids[1:]])

    def add_text(self, ids: list[int]) -> None:
        pending, context = self._pending + ids, self._context
        whole = max(len(pending) - 1, 0) // context * context
        for start in range(0, whole, context):
            self._write(np.array(pending[start : start + context + 1], np.int32))
        self._pending = pending[whole:]

    def add_example(self, where: lines.LineLocation, ids: MaskedIds) -> None:
        self.taken += 1
        kept = ids[: self._context + 1]
        if not (kept[1:] >= 0).any():
            self._note(where, f"left out, with nothing to learn in {self._context} tokens")
            return
        if len(kept) < len(ids):
            self._note(where, f"cut to {self._context} tokens")
        self._write(kept)

    def finish(self) -> list[str]:
        self._flush()
        return [
            f"{count(times, 'line')} {what}. The first is {first}"
            for what, (times, first) in self._noted.items()
        ]

    def _flush(self) -> None:
        if len(self._pending) > 1:
            self._write(np.array(self._pending, np.int32))
        self._pending = []

    def _note(self, where: lines.LineLocation, what: str) -> None:
        times, first = self._noted.get(what, (0, where))
        self._noted[what] = times + 1, first

    def _write(self, ids: MaskedIds) -> None:
        self._written += len(ids)
        self._ids.write(ids.tobytes())
        self._starts.write(np.int64(self._written).tobytes())


def _read_text(
    found: Iterable[tuple[lines.LineLocation, str]], encoder: Encoder, out: _Writer
) -> None:
    _add_document((line for _, line in found), encoder, out)


def _add_document(parts: Iterable[str], encoder: Encoder, out: _Writer) -> None:
    is_empty = True
    for piece in _pieces(parts):
        ids = encoder.plain(piece)
        if ids and is_empty:
            out.begin_document(encoder.opening + ids)
            is_empty = False
        else:
            out.add_text(ids)
    out.add_text([] if is_empty else encoder.closing)


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cut before a space between two words, where a tokenizer would split the text anyway."""
    text = ""
    for part in parts:
        text, start = text + part, 0
        while (stop := start + _PIECE_CHARACTERS) < len(text):
            gap = _UP_TO_THE_LAST_GAP.match(text, start, stop)
            stop = gap.end() if gap else stop
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def _read_records(
    found: Iterable[tuple[lines.LineLocation, str]], encoder: Encoder, out: _Writer
) -> None:
    for where, record in lines.records(found):
        if isinstance(record, str):
            _add_document([record], encoder, out)
        else:
            out.add_example(where, encoder.example(where, record))
