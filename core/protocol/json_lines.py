"""The encoding of messages on a byte stream: one JSON object a line."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter

T = TypeVar("T", bound=BaseModel)


def encode(message: BaseModel) -> bytes:
    """Return the message as one line, with its newline."""
    return message.model_dump_json().encode() + b"\n"


def decode(schema: type[T] | TypeAdapter[T], line: bytes) -> T:
    """Parse one line. A bad one, or the empty line at a stream's end, raises `ValidationError`."""
    if isinstance(schema, TypeAdapter):
        return schema.validate_json(line)
    return schema.model_validate_json(line)


def decode_all(schema: type[T] | TypeAdapter[T], lines: Iterable[bytes]) -> Iterator[T]:
    """Parse each line of a blocking stream as it arrives."""
    return (decode(schema, line) for line in lines)


class LineBuffer:
    """Collects the reads of a non-blocking stream into complete lines."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Return the lines that `data` completes."""
        *lines, self._partial = (self._partial + data).split(b"\n")
        return lines
