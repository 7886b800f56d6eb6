"""Expands shell words as far as that can be done before the job runs.

What only a running shell can expand is *deferred*: its source is encoded in the word, between
private-use characters. The encoding has no spaces, so the word can still be split and parsed.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping

import regex

from regrow.core.manifest import shell
from regrow.core.manifest.placeholders import REFERENCE, name_in

KnownVariables = Mapping[str, str | list[str]]
_OPEN, _QUOTED, _BARE, _BREAK = "\ue002", "\ue003", "\ue004", "\ue005"
_DEFERRED = re.compile(f"{_OPEN}((?:[0-9a-f][0-9a-f])*)([{_QUOTED}{_BARE}])")
_PIECE = regex.compile(
    shell.NESTING
    + r"(?&ansi)|(?&single)|(?&double)|(?&dollar)|[<>](?&paren)|\\."
    + r"|\{[\w./-]*(,|\.\.)[\w.,/-]*\}|.",
    regex.VERBOSE | regex.DOTALL,
)
_QUOTED_PIECE = regex.compile(shell.NESTING + r"""\\[$`"\\\n]|(?&dollar)|.""", regex.X | regex.S)
_WHOLE_ARRAY = re.compile(r"\$\{(\w+)\[[@*]\]\}")


def defer(source: str, *, quoted: bool = True) -> str:
    """Encode shell source that is to be expanded in the pod."""
    return f"{_OPEN}{source.encode(errors='replace').hex()}{_QUOTED if quoted else _BARE}"


def _source(found: re.Match[str]) -> str:
    return bytes.fromhex(found[1]).decode(errors="replace")


def deferred_in(word: str) -> list[str]:
    """Return the source of each deferred part of a word."""
    return [_source(found) for found in _DEFERRED.finditer(word)]


def readable(word: str) -> str:
    """Return a word with its deferred parts decoded, for a message."""
    return _DEFERRED.sub(_source, word)


def with_sources(word: str, change: Callable[[str], str]) -> str:
    """Return a word with `change` applied to the source of each deferred part."""
    return _DEFERRED.sub(
        lambda found: defer(change(_source(found)), quoted=found[2] == _QUOTED), word
    )


def split_at_deferred(word: str) -> Iterator[tuple[str, str]]:
    """Yield each stretch of plain text, with the encoded deferred part that follows it."""
    at = 0
    for found in _DEFERRED.finditer(word):
        yield word[at : found.start()], found[0]
        at = found.end()
    yield word[at:], ""


def for_shell(word: str) -> str:
    """Quote a word for a shell, which then expands only its deferred parts."""
    parts = []
    for text, after in split_at_deferred(word):
        source = re.sub(r"^\$([A-Za-z_]\w*)$", r"${\1}", readable(after))
        parts += [text and shlex.quote(text), f'"{source}"' if _QUOTED in after else source]
    return "".join(parts) or "''"


def pieces(word: str) -> list[str]:
    """Split a word as written into quoted strings, substitutions and single characters."""
    return [found[0] for found in _PIECE.finditer(word, timeout=shell.TIMEOUT_SECONDS)]


def value_of(word: str, known: KnownVariables) -> str:
    """Expand a word as on the right of an assignment, where nothing is split."""
    return "".join(_bounded(_expanded(word, known, split=False))).replace(_BREAK, " ")


def fields_of(word: str, known: KnownVariables) -> list[str]:
    """Expand a word and split it into fields, as for a command's arguments."""
    fields: list[str | None] = [None]  # None until something, if only "", is in it
    for text in _bounded(_expanded(word, known, split=True)):
        if text == _BREAK:
            fields.append(None)
        else:
            fields[-1] = (fields[-1] or "") + text
    return [field for field in fields if field is not None]


def _bounded(texts: Iterator[str]) -> Iterator[str]:
    length = 0
    for text in texts:
        shell.check_length(length := length + len(text))
        yield text


def _expanded(word: str, known: KnownVariables, *, split: bool) -> Iterator[str]:
    # No file is named `--flag=x`, so the shell leaves such a pattern as it is.
    may_match = split and not word.startswith("-") and "=" not in word
    for index, piece in enumerate(pieces(word)):
        if piece.startswith("'"):
            yield piece[1:-1]
        elif piece.startswith('"'):
            yield from _in_quotes(piece[1:-1], known)
        elif piece.startswith("\\"):
            yield from piece[1:].strip("\n")
        elif len(piece) > 1:
            yield from _looked_up(piece, known, quoted=not split and not piece.startswith("$'"))
        elif piece == "~" and not index:
            yield defer("$HOME")
        else:
            yield defer(piece, quoted=False) if piece in "*?" and may_match else piece


def _in_quotes(text: str, known: KnownVariables) -> Iterator[str]:
    if not text:
        yield ""
    for found in _QUOTED_PIECE.finditer(text, timeout=shell.TIMEOUT_SECONDS):
        if len(piece := found[0]) == 1:
            yield piece
        elif piece.startswith("\\"):
            yield piece[1:].strip("\n")
        else:
            yield from _looked_up(piece, known, quoted=True)


def _looked_up(source: str, known: KnownVariables, *, quoted: bool) -> Iterator[str]:
    values = _values(source, known)
    if values is None:
        yield defer(source, quoted=quoted)
        return
    for index, value in enumerate(values):
        if index:
            yield _BREAK
        if quoted:
            yield value.replace(_BARE, _QUOTED)
        else:
            parts = re.split(r"([ \t\n]+)", value.replace(_QUOTED, _BARE))
            yield from (part if part.strip(" \t\n") else _BREAK for part in parts if part)


def _values(source: str, known: KnownVariables) -> list[str] | None:
    if (array := _WHOLE_ARRAY.fullmatch(source)) and isinstance(items := known.get(array[1]), list):
        return items
    if source == "$@":
        return items if isinstance(items := known.get("@"), list) else None
    if re.fullmatch(r"\$[0-9]", source):
        return [value] if isinstance(value := known.get(source[1]), str) else None
    reference = REFERENCE.fullmatch(source)
    if not reference or not isinstance(value := known.get(name_in(reference)), str):
        return None
    return [value or (reference["default"] or "" if ":-" in source else "")]
