"""Parses YAML and JSON into plain values, within size limits and with no duplicate keys."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from regrow.core.common.errors import BadInput
from regrow.core.common.text import NO_BREAK_SPACE

MAX_DEPTH = 64
# Of a YAML file, with each alias counted as what it stands for.
MAX_VALUES = 20_000
MAX_CHARACTERS = 2**20

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it"
_HALF_A_CHARACTER = "has half of a surrogate pair, which is no character. Remove it"
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_ODD_GAP = re.compile(f"^{NO_BREAK_SPACE}|{NO_BREAK_SPACE}$|:{NO_BREAK_SPACE}")
_PLAIN_SPACE = "A no-break space is near, as from a web page: put a plain space for it"
# Hints, by a pattern in the lines just before a syntax error.
_HINTS = {
    NO_BREAK_SPACE: _PLAIN_SPACE,
    r"\{\{-? *[.$\w]|\{%": "If it is a Helm or Jinja template, render it first",
    r"^ *\t": "Indent with spaces, and not with tabs",
    r"^ *```": "Remove the lines of ``` that came with it from Markdown",
    r"^ *//": "A comment starts with #, and not with //",
    r"^ *\.{3,} *$": "A line of dots stands for something left out: complete or remove it",
    r"^ *\$\S+ *$": "A placeholder may stand for a value, but not for lines: run envsubst first",
    "[\u201c\u201d\u2018\u2019]": "Curly quotes are near, and only straight ones count",
}


class PlainScalar(str):
    """An unquoted YAML scalar, which kubectl may therefore read as a number."""

    __slots__ = ()


def yaml_documents(text: str, source: str) -> list[Any]:
    """Parse every document of a YAML or JSON text. All scalars stay strings."""
    try:
        return _Builder(YAML(typ="base", pure=True).parse(text)).documents()
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        # The parser quotes tags, and a password may begin with !.
        problem = f"not valid YAML: {re.sub(r'handle .*', 'handle', str(error.problem))}"
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"has the character U+{error.character:04X}, which YAML forbids. Remove it"
    except _Refused as error:
        line, problem = error.args
        raise BadInput(f"{source}, line {line}: {problem}.") from None
    except (ValueError, OverflowError, AssertionError):  # from the parser, with no line
        raise BadInput(
            f"{source} is not valid YAML: a \\U escape or its %YAML line is out of range."
        ) from None
    near = "\n".join(text.split("\n")[max(line - 3, 0) : line])
    hints = [hint for sign, hint in _HINTS.items() if re.search(sign, near, re.MULTILINE)]
    raise BadInput(f"{source}, line {line}: {'. '.join([problem, *hints[:1]])}.")


def yaml_document(text: str, source: str) -> Any:
    """Parse a text that has at most one YAML document."""
    documents = [one for one in yaml_documents(text, source) if one != ""]
    if documents[1:]:
        raise BadInput(f"{source} holds {len(documents)} documents, with `---` between. Keep one.")
    return documents[0] if documents else None


class _Refused(Exception):
    """Holds the number of a line, and what is wrong there."""


class _Builder:
    """Builds values from the parser's events, so that a limit stops the parsing early."""

    def __init__(self, stream: Iterator[Any]) -> None:
        self._stream = stream
        self._anchors: dict[str, Any] = {}
        self._mark: Any = None
        self._values = self._characters = 0

    def documents(self) -> list[Any]:
        starts = (event for event in self._stream if isinstance(event, events.NodeEvent))
        return [self._value(event, 0) for event in starts]

    def _refuse(self, problem: str) -> NoReturn:
        raise _Refused(self._mark.line + 1, problem)

    def _malformed(self, problem: str) -> NoReturn:
        raise MarkedYAMLError(problem=problem, problem_mark=self._mark)

    def _count(self, level: int, text: str = "") -> None:
        self._values, self._characters = self._values + 1, self._characters + len(text)
        if level > MAX_DEPTH:
            self._refuse(_TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            self._refuse(
                f"goes past {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters, with each "
                "alias counted as what it stands for. Shorten it"
            )

    def _value(self, event: Any, level: int) -> Any:
        self._mark = event.start_mark
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(
                    "has an alias with no whole anchor before it. Put quotes round text that "
                    "starts with *"
                )
            return self._copy(self._anchors[event.anchor], level)
        if event.tag and not str(event.tag).startswith("tag:yaml.org,2002:"):
            self._refuse("has an unknown tag. Put quotes round text that starts with !")
        value: Any
        if isinstance(event, events.ScalarEvent):
            self._count(level, value := self._scalar(event))
        else:
            self._count(level + 1)
            listed = isinstance(event, events.SequenceStartEvent)
            value = list(self._items(level + 1)) if listed else self._mapping(level + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _copy(self, value: Any, level: int) -> Any:
        if isinstance(value, str):
            self._count(level, value)
            return value
        self._count(level := level + 1)
        if isinstance(value, list):
            return [self._copy(item, level) for item in value]
        return {self._copy(key, level): self._copy(item, level) for key, item in value.items()}

    def _scalar(self, event: Any) -> str:
        try:  # JSON writes an emoji as two escapes
            text: str = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            self._refuse(_HALF_A_CHARACTER)
        return text if event.style or str(event.tag).endswith(":str") else PlainScalar(text)

    def _items(self, level: int) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield self._value(event, level)

    def _mapping(self, level: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        seen = set()
        for key in (items := self._items(level)):
            if not isinstance(key, str):
                self._malformed("a key must be one value, not a list or a mapping")
            if isinstance(key, PlainScalar) and _ODD_GAP.search(key):
                self._refuse(f"has a key that is not what it seems. {_PLAIN_SPACE}")
            if (shown := unicodedata.normalize("NFC", key)) in seen:
                self._refuse(f'found duplicate key "{key:.80}". Keep one')
            seen.add(shown)
            if key == "<<" and isinstance(key, PlainScalar):
                merged = self._merged(next(items))
            else:
                own[str(key)] = next(items)
        return merged | own

    def _merged(self, value: Any) -> dict[str, Any]:
        bases = value if isinstance(value, list) else [value]
        if not all(isinstance(base, dict) for base in bases):
            self._malformed("`<<` takes a mapping or a list of them, as in `<<: *defaults`")
        return {key: item for base in reversed(bases) for key, item in base.items()}


def json_value(text: str) -> Any:
    """Parse JSON data, which keeps its types and may be large.

    The message of its `ValueError` reads as a sentence once the file's name is put before it.
    """
    try:
        value = _JSON.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise ValueError(f"is not JSON ({error.msg.removesuffix(' at')} at {place})") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise ValueError(_HALF_A_CHARACTER)
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f'has the duplicate key "{key:.80}". Keep one')
        mapping[key] = value
    return mapping


def _integer(digits: str) -> int | float:
    """Parse an integer. Python's own error for thousands of digits would confuse a user."""
    return int(digits) if len(digits) < 400 else float(digits)


_JSON = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_int=_integer)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (one.values() if isinstance(one, dict) else one for one in _collections(level))
        level = [item for items in inner for item in items]
    return bool(_collections(level))


def _collections(values: list[Any]) -> list[Any]:
    return [one for one in values if isinstance(one, dict | list)]
