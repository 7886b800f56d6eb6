"""Splits a shell script into its simple commands. Nothing is run or expanded here."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import regex

from regrow.core.common.errors import BadInput

MAX_LENGTH = 2**15
# Brackets that are never closed can make a match take exponential time.
TIMEOUT_SECONDS = 1.0
# The quotes and brackets of the shell, which nest.
NESTING = r"""(?(DEFINE)
    (?P<single>'[^']*')
    (?P<paren>\((?:\\.|(?<=\s)\#[^\n]*|(?&single)|(?&double)|(?&paren)|[^()'"\\])*+\))
    (?P<brace>\{(?:\\.|(?&double)|(?&brace)|[^{}"\\])*+\})
    (?P<dollar>\$(?:(?&paren)|(?&brace)|[A-Za-z_][A-Za-z0-9_]*|[0-9@*\#?!$-])|`(?:\\.|[^`\\])*+`)
    (?P<double>"(?:\\.|(?&dollar)|[^"\\])*+")
    (?P<ansi>\$'(?:\\.|[^'\\])*+')
    (?P<any>(?:\\.?|(?&ansi)|(?&single)|(?&double)|(?&dollar)|(?<==)(?&paren)|[<>](?&paren)
        |[^ \t\n;&|<>()'"`\\])++)
)"""
_TOKEN = regex.compile(
    NESTING
    + r"""(?P<blank>[ \t]+|\\\n|\#[^\n]*)
    |<<-?[ \t]*(?P<heredoc>(?&any))
    |(?P<redirect>(?:[0-9]*(?:>>|<<<|[<>]&|>\||[<>](?!\())|&>>?)(?:[ \t]|\\\n)*(?&any))
    |(?P<operator>&&|\|\||;;|\|&|[;&|\n()])
    |(?P<word>(?&any))""",
    regex.VERBOSE | regex.DOTALL,
)
ASSIGNMENT = regex.compile(r"(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?P<adds>\+?)=(?P<value>.*)", regex.S)
DECLARING = ("export", "declare", "typeset", "local", "readonly")
_OPENING = ("if", "while", "until", "for", "select", "case", "{")
_CLOSING = ("fi", "done", "esac", "}")
_LEADING = ("if", "while", "until", "{", "then", "elif", "else", "do", "!")


class ShellSyntaxError(ValueError):
    """A script cannot be parsed. The message says where or why."""


class Word(NamedTuple):
    """A word of a script, with its offset."""

    text: str  # as written, with its quotes
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Statement(NamedTuple):
    """One simple command, with the operators around it."""

    words: list[Word]
    start: int
    end: int
    before: str  # the operator that leads to it
    after: str
    nested: bool  # in a branch, a loop, a function or a subshell
    redirected: bool

    def assignments(self) -> Iterator[Word]:
        """Yield the words that assign a variable."""
        declaring = self.words[0].text in DECLARING
        for word in self.words[declaring:]:
            if ASSIGNMENT.fullmatch(word.text):
                yield word
            elif not declaring:
                return

    def assigned(self) -> Iterator[tuple[str, int]]:
        """Yield each variable that the command sets, with the offset from which it is set."""
        for word in self.assignments():
            yield word.text.partition("=")[0].rstrip("+"), word.end
        texts = [word.text for word in self.words if not ASSIGNMENT.fullmatch(word.text)]
        if texts[:1] in (["for"], ["select"]):
            yield from ((name, self.end) for name in texts[1:2])
        elif texts[:1] in (["read"], ["mapfile"], ["readarray"], ["unset"], ["getopts"]):
            yield from ((name, self.end) for name in texts[1:])


def check_length(length: int, limit: int = MAX_LENGTH) -> None:
    """Refuse an expansion that is too long. `A=$A$A`, repeated, would fill any memory."""
    if length > limit:
        raise BadInput(
            f"is longer than {limit:,} characters once its variables are filled in. Put the long "
            "part in a file of the image"
        )


def statements(script: str) -> list[Statement]:
    """Parse a script into its simple commands."""
    found: list[Statement] = []
    words: list[Word] = []
    opened: list[str] = []
    before, redirected, end = "\n", False, 0
    for kind, token in [*_tokens(script), ("operator", Word("\n", len(script)))]:
        if kind == "word":
            if not words or (words[0].text == "function" and token.text == "{"):
                _nest(opened, token.text)
                words = []
            if words or token.text not in _LEADING:
                words.append(token)
            end = token.end
        elif kind == "redirect":
            redirected, end = True, token.end
        elif kind == "operator":
            if words:
                start, nested = words[0].start, bool(opened)
                found.append(Statement(words, start, end, before, token.text, nested, redirected))
            if words or token.text != "\n":  # a line may break after `&&`
                before = token.text
            words, redirected = [], False
            _nest(opened, token.text)
    return found


def without_comments(script: str) -> str:
    """Return a script with its comments removed."""
    parts, at = [], 0
    for kind, token in _tokens(script):
        if kind == "blank" and token.text.startswith("#"):
            parts.append(script[at : token.start])
            at = token.end
    return "".join([*parts, script[at:]])


def _nest(opened: list[str], token: str) -> None:
    if token in (*_OPENING, "("):
        opened.append(token)
    elif opened and (token in _CLOSING or (token == ")" and opened[-1] == "(")):
        opened.pop()


def _tokens(script: str) -> Iterator[tuple[str, Word]]:
    at, scans = 0, 1
    heredoc_ends: deque[str] = deque()
    # A scanner's timeout is for all of its tokens, each of which could be just quick enough.
    scanner = _TOKEN.scanner(script, timeout=TIMEOUT_SECONDS)
    while at < len(script):
        if not (token := scanner.match()):
            line = script.count("\n", 0, at) + 1
            raise ShellSyntaxError(
                f"line {line} of its script opens a quote or bracket and never ends it"
            )
        at = token.end()
        if token["heredoc"]:
            heredoc_ends.append(regex.sub(r"['\"\\]", "", token["heredoc"]))
        kinds = (kind for kind in ("word", "operator", "blank") if token[kind])
        yield next(kinds, "redirect"), Word(token[0], token.start())
        while token[0] == "\n" and heredoc_ends:
            last = regex.compile(rf"(?m)^\t*{regex.escape(heredoc_ends.popleft())}$").search(
                script, at
            )
            at, scans = last.end() if last else len(script), scans + 1
            scanner = _TOKEN.scanner(script, at, timeout=TIMEOUT_SECONDS / scans)
