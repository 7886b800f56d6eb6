"""Fills the placeholders of a container's command, and moves its secrets into variables."""

import re
from collections.abc import Callable
from itertools import count

import regex

from regrow.core.common.errors import BadInput
from regrow.core.config.secret_detection import HIDDEN, has_secret_name, variable_for
from regrow.core.manifest import expansion, shell
from regrow.core.manifest.container_env import KUBERNETES_REFERENCE, ContainerEnv
from regrow.core.manifest.placeholders import (
    REFERENCE,
    PlaceholderFiller,
    is_for_run_time,
    name_in,
    names_in,
)
from regrow.core.manifest.script_secrets import find_script_secret

_ANY_REFERENCE = re.compile(f"{KUBERNETES_REFERENCE.pattern}|{REFERENCE.pattern}", re.ASCII)
_MAX_SECRETS = 100
_SAFE_IN_A_SHELL = re.compile(r"[\w@%+=:,./-]*")
_KEYED = re.compile(r"(?s)([-+]*[A-Za-z_][\w.-]*)=(.*)")
_DEFAULTED = re.compile(
    r"""(?P<key>(?<![\w.-])(?:[\w.-]+=|--[\w.-]+ +)["']?)?"""
    r"""\$\{(?P<name>\w+):?[-=](?P<quote>["']?)(?P<default>[^{}$`"']+)(?P=quote)\}"""
)
_SUBSTITUTION = regex.compile(shell.NESTING + r"\$(?!\(\()(?&paren)|`[^`]*`", regex.X | regex.S)


class CommandFiller:
    """Fills one container's command, and notes which variables are not set."""

    def __init__(self, filler: PlaceholderFiller, variables: ContainerEnv) -> None:
        self._filler, self._secrets, self._variables = filler, filler.secrets, variables
        self.missing: list[str] = []
        # Values that a shell would take for code. They travel as variables instead.
        self.carried: dict[str, str] = {}

    def word(self, written: str) -> str:
        """Fill a word of a command that no shell runs."""

        def filled(reference: re.Match[str]) -> str:
            if not (name := name_in(reference)):
                return self._variables.expand(reference)
            if name in self._variables.plain:
                return self._variables.plain[name]
            if name in self._variables.names or is_for_run_time(name):
                return expansion.defer(reference[0])
            value = self._from_outside(reference, self._filler.value(reference))
            if name in self._secrets.for_workers:
                return expansion.defer(f"${name}")
            return reference[0] if value is None else value

        return _ANY_REFERENCE.sub(filled, written)

    def script(self, written: str) -> str:
        """Fill a shell script, and remove its comments and secrets."""
        # A comment may hold a secret in any words at all.
        written = self._without_secret_defaults(shell.without_comments(written))
        assigned = _first_assigned(written)
        by_name: set[str] = set()

        def filled(reference: re.Match[str]) -> str:
            value: str | None
            if not (name := name_in(reference)):
                name, value = reference["name"], self._variables.expand(reference)
                if name not in self._variables.plain and not expansion.deferred_in(value):
                    return value
            elif (
                # In `MODEL=$MODEL`, the name is not yet the script's own.
                assigned.get(name, len(written)) <= reference.start()
                or written.endswith("\\", 0, reference.start())
                or name in self._variables.names
                or is_for_run_time(name)
            ):
                return reference[0]
            else:
                value = self._from_outside(reference, self._filler.environment.get(name))
                if value is None or (not value and reference["default"] is not None):
                    return reference[0]
            if name not in self._secrets.for_workers and not expansion.deferred_in(value):
                if _SAFE_IN_A_SHELL.fullmatch(value):
                    return value
                self.carried[name] = value
            by_name.add(name)
            return f"${{{name}}}"

        shell.check_length(len(script := _ANY_REFERENCE.sub(filled, written)))
        script = _rewritten(script, lambda word, *_: _out_of_single_quotes(word, by_name))
        read = names_in(re.sub(r"'[^'\n]*'", "", script))
        self.missing = [name for name in self.missing if name in read]
        return self._without_secrets(script)

    def _without_secret_defaults(self, script: str) -> str:
        assigned = _first_assigned(script)

        def dropped(found: re.Match[str]) -> str:
            name, key, default = found["name"], found["key"] or "", found["default"]
            if not any(self._secrets.is_secret(one, default) for one in (name, key)):
                return found[0]
            if (
                name not in self._variables.names
                and assigned.get(name, len(script)) > found.start()
            ):
                self._secrets.for_workers[name] = self._filler.environment.get(name) or default
            return f"{key}${{{name}-}}"

        return _DEFAULTED.sub(dropped, script)

    def _from_outside(self, reference: re.Match[str], value: str | None) -> str | None:
        name = name_in(reference)
        if value is None and reference["default"] is None and name not in self.missing:
            self.missing.append(name)
        if value is not None and self._secrets.is_secret(name, value):
            self._secrets.for_workers[name] = value
        return value

    def conceal(self, word: str, previous: str) -> str:
        """Replace each secret in an expanded word with a deferred variable."""
        keyed = _KEYED.fullmatch(word)
        flagged = re.fullmatch(r"--[\w.-]+", previous) and not word.startswith("-")
        key, value = (previous, word) if flagged else keyed.groups() if keyed else ("", word)
        settled = not (expansion.deferred_in(value) or REFERENCE.fullmatch(value))
        if settled and has_secret_name(key) and self._secrets.is_secret(key, value):
            name = self._secrets.name_of(value, f"MANIFEST_{variable_for(key)}")
            return word.removesuffix(value) + expansion.defer(f"${name}")
        parts = []
        for text, after in expansion.split_at_deferred(word):
            if found := self._secrets.found_in(text):
                left, _, right = text.partition(found[0])
                middle = expansion.defer(f"${self._secrets.name_of(found[0])}")
                text = self.conceal(left, "") + middle + self.conceal(right, "")
            parts += [text, after]
        return "".join(parts)

    def shown(self, word: str, previous: str) -> str:
        """Hide the secrets in a word that is printed and never run. It may be a whole script."""
        text = expansion.readable(self.conceal(word, previous))
        try:
            script = self._without_secret_defaults(shell.without_comments(text))
            return self._without_secrets(script) if " " in text else text
        except shell.ShellSyntaxError:
            return HIDDEN

    def _without_secrets(self, script: str) -> str:
        known, length = self._variables.known() | self.carried, 0

        def nested(text: str) -> str:
            """It is read again at each level that it is nested in."""
            nonlocal length
            if (length := length + len(text)) > 2 * shell.MAX_LENGTH:
                raise RecursionError
            return _rewritten(shell.without_comments(text), concealed)

        def inside(substitution: regex.Match[str]) -> str:
            text = substitution[0]
            at = 2 if text.startswith("$") else 1
            try:
                inner = nested(text[at:-1])
            except shell.ShellSyntaxError:  # it was in single quotes, and so no code
                return text
            return f"{text[:at]}{inner}{text[-1]}"

        def concealed(word: shell.Word, previous: str, assigns: bool) -> str:
            if (array := shell.ASSIGNMENT.fullmatch(word.text)) and array["value"].startswith("("):
                inner = nested(array["value"][1:-1])
                return f"{word.text.partition('(')[0]}({inner})"
            text = _SUBSTITUTION.sub(inside, word.text, timeout=shell.TIMEOUT_SECONDS)
            if (assignment := shell.ASSIGNMENT.fullmatch(text)) and assigns:
                name, value = assignment["name"], expansion.value_of(assignment["value"], known)
                alone = has_secret_name(name) or not re.search(r"\s|^-", value)
                if (
                    alone
                    and not expansion.deferred_in(value)
                    and self._secrets.is_secret(name, value)
                ):
                    self._secrets.for_workers[name] = known[name] = value
                    return f'{name}="${{{name}-}}"'
                return f"{word.text.partition('=')[0]}={self._in_word(assignment['value'], '')}"
            return self._in_word(text, previous)

        find_script_secret(script, self._secrets)
        return self._without_script_secrets(_rewritten(script, concealed))

    def _without_script_secrets(self, script: str) -> str:
        turns = count(1)
        while span := find_script_secret(script, self._secrets):  # too short to find by value
            if next(turns) > _MAX_SECRETS:
                raise BadInput(f"has over {_MAX_SECRETS} secrets. Put them in a Kubernetes Secret")
            start, end = span
            name = self._secrets.name_of(script[start:end])
            script = f"{script[:start]}${{{name}}}{script[end:]}"
        for value in self._secrets.found_in(script):  # in a here-document
            script = script.replace(value, f"${{{self._secrets.name_of(value)}}}")
        return script

    def _in_word(self, written: str, previous: str) -> str:
        plain = expansion.value_of(written, {})
        hidden = self.conceal(plain, expansion.value_of(previous, {}))
        if hidden == plain:  # it may be several flags in one string
            parts = re.split(r"(\s+)", plain)
            hidden = "".join(map(self.conceal, parts, ["", "", *parts]))
        return written if hidden == plain else expansion.for_shell(hidden)


def _first_assigned(script: str) -> dict[str, int]:
    assigned: dict[str, int] = {}
    for statement in shell.statements(script):
        for name, end in dict(statement.assigned()).items():
            assigned.setdefault(name, end)
    return assigned


def _rewritten(script: str, change: Callable[[shell.Word, str, bool], str]) -> str:
    """Rewrite each word with `change(word, previous word, whether it is an assignment)`."""
    parts, at = [], 0
    for statement in shell.statements(script):
        previous, assignments = "", set(statement.assignments())
        for word in statement.words:
            parts += [script[at : word.start], change(word, previous, word in assignments)]
            previous, at = word.text, word.end
    return "".join([*parts, script[at:]])


def _out_of_single_quotes(word: shell.Word, names: set[str]) -> str:
    """Unquote placeholders, as envsubst and Kubernetes fill them in single quotes too."""

    def reopened(reference: re.Match[str]) -> str:
        return f"'\"{reference[0]}\"'" if name_in(reference) in names else reference[0]

    return "".join(
        REFERENCE.sub(reopened, piece) if piece.startswith("'") else piece
        for piece in expansion.pieces(word.text)
    )
