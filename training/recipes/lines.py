"""Parses text and JSON Lines files. An error names the file and the line."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, NoReturn

from regrow.core.common.errors import BadInput
from regrow.core.common.text import LONGEST_LINE, decoded_lines, one_line
from regrow.core.config.parsing import json_value

_FORMS = "A line has `text`, or `prompt` and `completion`, or `messages`."
_ONE_TO_A_LINE = "Write one whole object on each line, and no list."
_MESSAGE = 'A message is like {"role": "user", "content": "Hello"}.'
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class LineLocation(NamedTuple):
    """A line or array item of a file, for error messages."""

    file: str
    line: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def refuse(self, problem: str) -> NoReturn:
        """Raise BadInput about this line."""
        raise BadInput(f"{self}: {problem}") from None


class PromptCompletion(NamedTuple):
    """A prompt and its completion."""

    prompt: str
    completion: str


class Chat(NamedTuple):
    """A conversation to train on."""

    messages: list[dict[str, Any]]
    targets: list[int]  # the messages that the model learns to write
    tools: Any


def numbered(name: str, stream: IO[bytes]) -> Iterator[tuple[LineLocation, str]]:
    """Yield the lines of a plain or gzipped file, each with its location."""
    raw: Any = gzip.open(stream) if name.lower().endswith(".gz") else stream  # noqa: SIM115
    number = 0
    try:
        for number, line in decoded_lines(raw, name):
            location = LineLocation(name, number)
            if "\0" in line:  # UTF-16 with no byte-order mark passes for UTF-8
                location.refuse("is not text, as it has a NUL byte. Save the file as UTF-8.")
            yield location, line
    except (OSError, EOFError, zlib.error) as error:
        LineLocation(name, number + 1).refuse(f"cannot be read: {error}. Write the file again.")


def records(
    found: Iterable[tuple[LineLocation, str]],
) -> Iterator[tuple[LineLocation, str | PromptCompletion | Chat]]:
    """Yield the record on each line, or each item if the whole file is one JSON array."""
    rest, is_first = iter(found), True
    for where, line in rest:
        if is_first and line.lstrip().startswith("["):
            blanks = "\n" * (where.line - 1)  # so that an error names the right line
            yield from _items(where.file, "".join([blanks, line, *(more for _, more in rest)]))
        elif line.strip():
            is_first = False
            yield where, parse(where, line)


def _items(file: str, text: str) -> Iterator[tuple[LineLocation, str | PromptCompletion | Chat]]:
    try:
        items = json_value(text)
    except ValueError as error:
        advice = "Write one array of objects, or one object on each line."
        raise BadInput(f"{file}: {error}. {advice}") from None
    for number, item in enumerate(items, start=1):
        where = LineLocation(file, number, "item")
        yield where, _interpret(where, item)


def parse(where: LineLocation, line: str) -> str | PromptCompletion | Chat:
    """Parse one line of JSON as a text, a prompt with its completion, or a chat."""
    return _interpret(where, _load(where, line))


def _interpret(where: LineLocation, value: Any) -> str | PromptCompletion | Chat:
    if not isinstance(value, dict):
        where.refuse(f"is {_show(value)}, and not an object. {_FORMS}")
    # A table that is saved as JSON Lines has nulls in the columns that a row does not use.
    record = {key: one for key, one in value.items() if one is not None} or value
    if "messages" in record:
        return _chat(where, _messages(where, record, "messages"), 0, record)
    if "prompt" in record or "completion" in record:
        if isinstance(record.get("prompt"), list):
            prompt = _messages(where, record, "prompt")
            answer = _messages(where, record, "completion")
            return _chat(where, prompt + answer, len(prompt), record)
        if "completion" in record or "text" not in record:
            return PromptCompletion(
                _text(where, record, "prompt"), _text(where, record, "completion")
            )
    if "text" not in record and "conversations" in record:
        return _chat(where, _messages(where, record, "conversations"), 0, record)
    if "text" not in record:
        where.refuse(f"has the keys {_show(list(record))}. {_FORMS}")
    return _text(where, record, "text")


def _load(where: LineLocation, line: str) -> Any:
    if len(line) >= LONGEST_LINE:
        where.refuse(f"has {LONGEST_LINE:,} characters or more. {_ONE_TO_A_LINE}")
    try:
        return json_value(line.rstrip("\n"))
    except ValueError as error:
        if not str(error).startswith("is not JSON"):
            where.refuse(f"{error}.")
        where.refuse(f"{error}: `{one_line(line[:200], 60)}`. {_ONE_TO_A_LINE}")


def _text(where: LineLocation, record: dict[str, Any], key: str) -> str:
    if key not in record:
        where.refuse(f"has no `{key}`. {_FORMS}")
    if not isinstance(text := record[key], str):
        where.refuse(f"`{key}` is {_show(text)}. It must be text, in quotes.")
    return text


def _messages(where: LineLocation, record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    messages = record.get(key)
    if not isinstance(messages, list):
        where.refuse(f"`{key}` is {_show(messages)}. It must be a list of messages. {_MESSAGE}")
    messages = [_from_sharegpt(message) for message in messages]
    for number, message in enumerate(messages, start=1):
        which = f"message {number} of `{key}`"
        if not isinstance(message, dict) or "role" not in message or len(message) < 2:
            where.refuse(f"{which} is {_show(message)}. {_MESSAGE}")
        if message["role"] not in _ROLES:
            role = _show(message["role"])
            where.refuse(f"{which} has the role {role}. It must be one of {', '.join(_ROLES)}.")
        if message.get("content") is None and message.get("tool_calls"):
            message["content"] = ""
        message["content"] = _joined(message.get("content"))
        if not isinstance(content := message.get("content"), str):
            where.refuse(f"{which} has the content {_show(content)}. It must be text. {_MESSAGE}")
    return messages


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, dict) or "role" in message or not {"from", "value"} <= set(message):
        return message
    speaker = message["from"]
    return {"role": _SHAREGPT_ROLES.get(str(speaker), speaker), "content": message["value"]}


def _joined(content: Any) -> Any:
    """Join content parts into one text, unless one is an image or the like, which would be lost."""
    parts = content if isinstance(content, list) else []
    texts = [p.get("text") if isinstance(p, dict) and p.get("type") == "text" else 0 for p in parts]
    return "".join(map(str, texts)) if texts and all(isinstance(t, str) for t in texts) else content


def _chat(
    where: LineLocation, messages: list[dict[str, Any]], first: int, record: dict[str, Any]
) -> Chat:
    targets = [
        at for at in range(max(first, 1), len(messages)) if messages[at]["role"] == "assistant"
    ]
    if not targets:
        where.refuse("has no answer to learn. Add a message with the role assistant.")
    return Chat(messages, targets, record.get("tools"))


def _show(value: object) -> str:
    return one_line(json.dumps(value, ensure_ascii=False), 60)
