"""Decodes users' text, and makes text safe to show: no terminal controls, and no secrets."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import IO
from urllib.parse import unquote

from regrow.core.common import secret_encodings
from regrow.core.common.errors import BadInput

NO_BREAK_SPACE = "[\xa0\u2007\u202f]"  # a pattern
LONGEST_LINE = 2**26
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Shorter text, such as the "}" that ends a key file, may turn up anywhere by chance.
_MIN_SECRET_LENGTH = 8
_WORD = re.compile("[A-Za-z0-9]+")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")


def decoded_lines(stream: IO[bytes], source: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines of a UTF-8 stream, with `\\n` for any line end.

    A line longer than `LONGEST_LINE` comes in parts. `source` names the file in an error.
    """
    number = 1
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        try:
            while line := text.readline(LONGEST_LINE):
                yield number, line.removeprefix("\ufeff")  # `cat` keeps the BOM of each file
                number += line.endswith("\n")
        except UnicodeDecodeError as error:
            # The stream is decoded in blocks, so the bad byte may be some lines ahead.
            number += len(error.object[: error.start + 1].splitlines()) - 1
            raise BadInput(
                f"{source}, line {number}: is not UTF-8 text, as it has the byte "
                f"0x{error.object[error.start]:02x}. Save the file as UTF-8."
            ) from None


def decode(data: bytes, source: str) -> str:
    """Decode a UTF-8 file's bytes, and normalise its line ends. `source` names it in an error."""
    return "".join(line for _, line in decoded_lines(io.BytesIO(data), source))


def without_colours(text: str) -> str:
    """Remove ANSI escape sequences."""
    return _ESCAPE.sub("", text)


def printable(text: str) -> str:
    """Remove colours, and escape every character that could control a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_colours(text))


def encodable(text: str) -> str:
    """Escape surrogates, which a non-UTF-8 file name has and a JSON message cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def one_line(text: str, limit: int) -> str:
    """Return printable text on one line of at most `limit` characters."""
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def markdown_text(text: str) -> str:
    """Return text on one line, with everything escaped that could become Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", " ".join(text.split()))


def reveals_secret(word: str, secret: str) -> bool:
    """Return whether a word of a command line reveals a secret."""
    if len(secret) >= _MIN_SECRET_LENGTH:
        return secret in word
    return secret in (word, word.partition("=")[2])


class Redactor:
    """Masks secrets in text, also where they are escaped, in base64 or cut short."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        whole = {secret.strip() for secret in secrets} - {""}
        passwords = {one for secret in whole for one in _URL_PASSWORD.findall(secret)}
        whole |= {one for one in map(unquote, passwords) if len(one) >= _MIN_SECRET_LENGTH}
        # Output is handled a line at a time.
        lines = {line.strip() for secret in whole for line in secret.splitlines()}
        plain = whole | {line for line in lines if len(line) >= _MIN_SECRET_LENGTH}
        encoded = {form for secret in whole for form in secret_encodings.in_base64(secret)}
        self._patterns = [
            # No escaping changes letters and digits, so most text is passed without a search.
            (max(_WORD.findall(form), key=len, default=""), secret_encodings.pattern_for(form))
            for form in _longest_first(plain | encoded)
        ]
        self._compiled = cache(re.compile)
        spelled = {form for secret in plain for form in secret_encodings.usual_spellings(secret)}
        self._spellings = _longest_first(spelled | encoded)
        self._any_spelling = "\0".join(self._spellings)

    def __call__(self, text: str) -> str:
        for word, pattern in self._patterns:
            if word in text:
                text = self._compiled(pattern).sub("***", text)
        if len(text) >= _MIN_SECRET_LENGTH and _may_be_cut(text, self._any_spelling):
            for secret in self._spellings:
                text = _mask_cut_ends(text, secret)
        return text


def _longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(texts, key=lambda text: (-len(text), text))


def _may_be_cut(text: str, secret: str) -> bool:
    return text[:_MIN_SECRET_LENGTH] in secret or text[-_MIN_SECRET_LENGTH:] in secret


def _mask_cut_ends(text: str, secret: str) -> str:
    """Mask part of a secret at either end of a text, as long text is truncated before this."""
    if not _may_be_cut(text, secret):
        return text
    sizes = range(min(len(secret), len(text)), _MIN_SECRET_LENGTH - 1, -1)
    if size := next((size for size in sizes if text.startswith(secret[-size:])), 0):
        text = f"***{text[size:]}"
    if size := next((size for size in sizes if text.endswith(secret[:size])), 0):
        text = f"{text[:-size]}***"
    return text
