"""Splits a `bash -c` script at the command that starts the training."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from regrow.core.manifest import expansion, shell

_LAUNCHERS = ("hyperpodrun", "torchrun")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_WRAPPERS = ("exec", "time", "nohup", "env", "command", "stdbuf", "tini", "dumb-init")
_LIMITERS = ("timeout", "nice")
# `conda run` and its like, which choose a Python for the rest of the line.
_MANAGERS = ("conda", "mamba", "micromamba", "uv", "poetry", "pipenv", "pixi", "pdm", "hatch")
_NAMES_A_PYTHON = ("-p", "--python", "--prefix", "-n", "--name", "--with")
_MAX_WRAPPERS, _MAX_WORDS = 4, 64  # between them and the launcher
_INSPECTING_COMMANDS = (
    "echo",
    "printf",
    "which",
    "type",
    "command",
    "ls",
    "pip",
    "pgrep",
    "pkill",
    "[",
)
_TRAILING_COMMANDS = ("echo", "printf", "exit", "sleep", "wait", "date", "true")
_PYTHON = re.compile(r"python[0-9.]*")
_ACTIVATE = re.compile(r"(^|/)activate['\"]?$")
_ANY_LAUNCHER = re.compile(r"\b(hyperpodrun|torchrun|torch\.distributed\.(run|launch))\b")


class StartCommand(NamedTuple):
    """The command that starts the training, with its words expanded."""

    assignments: list[str]
    program: str
    words: list[str]
    launcher: bool  # or else it is Python itself
    manager: Sequence[str] = ()  # such as `conda run -n NAME`
    dropped: Sequence[str] = ()  # words that were only for the launcher's own process


class CommandBlock(NamedTuple):
    """A container's script: its start command, the lines before it, and what follows it."""

    start: StartCommand
    prelude: str = ""  # ends in `&&` if the training depends on its outcome
    tolerant: bool = False  # a line of the prelude may fail without ending the script
    activates: bool = False  # the prelude activates another Python environment
    redirected: bool = False
    has_later_lines: bool = False


class NoSingleStart(ValueError):
    """The script has no one command that starts the training. The message says what to change."""


def start_in(words: list[str]) -> StartCommand | None:
    """Return the start command in these words, behind wrappers such as `exec` or `conda run`."""
    rest, assignments = list(words), []
    if rest[:1] == ["eval"]:
        first = shell.statements(expansion.readable(" ".join(rest[1:])))[:1]
        written = [word.text for statement in first for word in statement.words]
        rest = [field for word in written for field in expansion.fields_of(word, {})]
    while rest and (_name(rest) in _WRAPPERS or re.match(r"-|[A-Za-z_]\w*=", rest[0])):
        if re.match(r"[A-Za-z_]\w*=", word := rest.pop(0)):
            assignments.append(word)
    start = _unwrapped(rest) if _name(rest) in (*_LIMITERS, *_MANAGERS) else _bare(rest)
    return start and start._replace(assignments=assignments + start.assignments)


def only_wraps(words: list[str]) -> bool:
    """Return whether these words are all wrappers that just run the next program."""
    return all(word == "--" or _name([word]) in _WRAPPERS for word in words)


def _name(words: list[str]) -> str:
    return words[0].rstrip("/").rpartition("/")[2] if words else ""


def _unwrapped(words: list[str]) -> StartCommand | None:
    if sum(_name([word]) in (*_LIMITERS, *_MANAGERS) for word in words) > _MAX_WRAPPERS:
        raise shell.ShellSyntaxError("has too many programs that each start the next. Remove some")
    managed = _name(words) in _MANAGERS
    if managed and "run" not in words:
        return None
    for at in range(words.index("run") + 1 if managed else 1, min(len(words), _MAX_WORDS)):
        if words[at].startswith("-") or (managed and words[at - 1] in _NAMES_A_PYTHON):
            continue
        if start := start_in(words[at:]):
            if managed:
                return start._replace(manager=[*words[:at], *start.manager])
            return start._replace(dropped=[*words[:at], *start.dropped])
        a_value = words[at - 1].startswith("-") or expansion.deferred_in(words[at])
        if not a_value and not re.fullmatch(r"[0-9.]+[smhd]?", words[at]):
            break  # it is another program
    return None


def _bare(words: list[str]) -> StartCommand | None:
    if _name(words) in _LAUNCHERS:
        return StartCommand([], words[0], words[1:], launcher=True)
    if _name(words).endswith(".py"):
        return StartCommand([], "python3", words, launcher=False)
    if not _PYTHON.fullmatch(_name(words)):
        return None
    options: list[str] = []
    after = words[1:]
    while after and re.fullmatch(r"-([XW].*|[bBdEIOPqsSuv]+)", after[0]):
        size = 2 if after[0] in ("-X", "-W") else 1
        options, after = options + [one for one in after[:size] if one != "-u"], after[size:]
    if after[:1] == ["-m"] and after[1:2] and after[1] in _LAUNCHER_MODULES:
        flags = [word for word in after[2:] if word not in ("--use_env", "--use-env")]
        return StartCommand([], words[0], flags, launcher=True, dropped=options)
    if _name(after) in _LAUNCHERS:
        return StartCommand([], words[0], after[1:], launcher=True, dropped=options)
    if after[:1] == ["-m"] or _name(after).endswith(".py"):
        return StartCommand([], words[0], options + after, launcher=False)
    return None


def refuse_wrapper(words: list[str]) -> None:
    """Raise `NoSingleStart` if the words run a launcher through an unknown program."""
    words = [one for one in words if one not in _WRAPPERS and not shell.ASSIGNMENT.fullmatch(one)]
    inner = any(_name([one]) in _LAUNCHERS + _LAUNCHER_MODULES for one in words[1:])
    if inner and _name(words) not in _INSPECTING_COMMANDS:
        raise NoSingleStart(
            f"starts the launcher through `{words[0]}`, which Regrow does not know. Remove that, "
            "or put it before each worker: `hyperpodrun --no-python WRAPPER python3 SCRIPT`"
        )


def split(script: str, known: expansion.KnownVariables) -> CommandBlock | None:
    """Split a script at its launcher, or else at its final Python script.

    None if it has neither.
    """
    statements = shell.statements(script)
    starts = _starts(statements, dict(known))
    chosen = [index for index, start in starts.items() if start.launcher]
    if len(chosen) > 1:
        raise NoSingleStart(
            f"starts a launcher {len(chosen)} times, and a job has one command. Keep one"
        )
    if not chosen and _ANY_LAUNCHER.search(script):
        for statement in statements:
            refuse_wrapper([word.text for word in statement.words])
        return None
    lines = [
        index
        for index, one in enumerate(statements)
        if one.before not in ("|", "|&") and one.words[0].text not in _TRAILING_COMMANDS
    ]
    if (index := (chosen or lines or [-1])[-1]) not in starts:
        return None
    own, earlier, later = statements[index], statements[:index], statements[index + 1 :]
    if own.nested or own.before in ("||", "|", "|&"):
        raise NoSingleStart(
            "starts the training inside a branch, loop, function or pipe, so Regrow cannot tell "
            "what comes before it. Give it a line of its own at the top level"
        )
    prelude = script[: own.start].strip() if earlier else ""
    if chained := bool(earlier) and own.before == "&&":
        prelude = (
            f"{script[: earlier[-1].end].strip()} &&" if earlier[-1].after == "&&" else prelude
        )
    texts = [word.text for one in earlier for word in one.words]
    return CommandBlock(
        starts[index],
        prelude,
        tolerant=any(one.after != "&&" for one in earlier) or bool(earlier and not chained),
        activates=any(_ACTIVATE.search(text) for text in texts),
        redirected=own.redirected or own.after in ("|", "|&"),
        has_later_lines=any(one.before not in ("|", "|&") for one in later),
    )


def _starts(
    statements: list[shell.Statement], known: dict[str, str | list[str]]
) -> dict[int, StartCommand]:
    """Find the start commands by statement, each expanded with the variables certain by then."""
    starts, length = {}, 0
    conditional: list[str] = []  # after `&&`, and so sure only within that list
    for index, statement in enumerate(statements):
        if statement.before != "&&":
            for name in conditional:
                known.pop(name, None)
            conditional = []
        leading = [] if statement.words[0].text in shell.DECLARING else [*statement.assignments()]
        words = [expansion.value_of(word.text, known) for word in leading]
        length += sum(map(len, words))
        for word in statement.words[len(leading) :]:
            words += (fields := expansion.fields_of(word.text, known))
            shell.check_length(length := length + sum(map(len, fields)), 8 * shell.MAX_LENGTH)
        if words[:2] != ["command", "-v"] and (start := start_in(words)):
            starts[index] = start
        if not leading or len(leading) == len(statement.words):
            _assign(statement, known)
        if words[:1] in (["source"], ["."]) and not _ACTIVATE.search(" ".join(words[1:2])):
            _forget_single_words(known)
        if statement.before == "&&":
            conditional += [name for name, _ in statement.assigned()]
    return starts


def _forget_single_words(known: dict[str, str | list[str]]) -> None:
    """Forget one-word variables, which a sourced file may set. Longer ones may hold flags."""
    for name, value in list(known.items()):
        if isinstance(value, str) and name.isidentifier() and not re.search(r"\s", value):
            del known[name]


def _assign(statement: shell.Statement, known: dict[str, str | list[str]]) -> None:
    values: dict[str, str | list[str]] = {}
    sure = not statement.nested and statement.before != "||" and statement.after not in ("|", "&")
    for word in statement.assignments() if sure else ():
        found = shell.ASSIGNMENT.fullmatch(word.text)
        assert found
        name, written = found["name"], found["value"]
        if written.startswith("("):
            inner = [word for one in shell.statements(written[1:-1]) for word in one.words]
            items = [item for word in inner for item in expansion.fields_of(word.text, known)]
            if isinstance(base := known.get(name) if found["adds"] else [], list):
                values[name] = base + items
                shell.check_length(sum(map(len, values[name])) + len(values[name]))
        elif isinstance(base := known.get(name) if found["adds"] else "", str):
            value = base + expansion.value_of(written, known | values)
            shell.check_length(len(value))
            # `$(date)` must be run once, in `setup`, and `A=$A:x` must not be applied twice.
            if not any(
                re.search(rf"\$\(|`|RANDOM|\b{name}\b", one) for one in expansion.deferred_in(value)
            ):
                values[name] = value
    for name, _ in statement.assigned():
        known.pop(name, None)
    known.update(values)
