"""Turns the prelude, a container script's lines before its launcher, into a job's `setup`."""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import PurePosixPath

from regrow.core.manifest import expansion, shell
from regrow.core.manifest.command_block import CommandBlock
from regrow.core.manifest.placeholders import (
    OPERATOR_VARIABLES,
    WORKER_VARIABLE,
    PlaceholderFiller,
    names_in,
)

_RUNS_OR_VARIES = re.compile(r"\$\((?!\()|`|\bS?RANDOM\b|\bEPOCH|^\$\$$")
_NO_UNSET = re.compile(r"\bset\b[^\n;&|]*(\s-[a-zA-Z]*u|\bnounset\b)")


def words_in(text: str) -> list[str]:
    """Return every word of a text. Any may be a variable, as in `$((RANK + 1))`."""
    return list(dict.fromkeys(re.findall(r"\w+", text)))


def _only_for_workers(name: str, filler: PlaceholderFiller) -> bool:
    secret = name in filler.secrets.for_workers
    return secret or name in OPERATOR_VARIABLES or bool(WORKER_VARIABLE.fullmatch(name))


def run_once(
    script: list[str], fixed: Container[str], filler: PlaceholderFiller
) -> tuple[list[str], list[str]]:
    """Move substitutions such as `$(date)` to `setup`, so that a restart keeps their values.

    Return the changed script, and the lines for `setup`.
    """
    lines: list[str] = []

    def moved(source: str) -> str:
        if source.startswith(("<", ">")) or not _RUNS_OR_VARIES.search(source):
            return source
        if any(_only_for_workers(one, filler) and one not in fixed for one in words_in(source)):
            filler.findings.notes.append(
                f"command: {source:.80} reads what only workers have, so each one runs it, at "
                "every restart."
            )
            return source
        lines.append(f'export {(name := f"MANIFEST_WORD_{len(lines) + 1}")}="{source}"')
        filler.findings.notes.append(
            f"command: {source:.80} is worked out once in each new pod, as ${name}, so pods may "
            "differ. If they must agree, as on a folder for checkpoints, give a fixed value."
        )
        return f"${name}"

    return [expansion.with_sources(word, moved) for word in script], lines


def setup(found: CommandBlock, flags: Mapping[str, str], first: list[str], moved: list[str]) -> str:
    """Build the `setup` script from `first`, the prelude, `moved` and the launcher's own set-up."""
    last = list(moved)
    for assignment in found.start.assignments:
        name, _, value = assignment.partition("=")
        last.append(f"export {name}={expansion.for_shell(value)}")
    if found.start.manager:
        last.append(_activation(found.start.manager))
    if script := flags.get("pre_train_script"):
        runner = {".py": "python3 ", ".sh": "bash "}.get(PurePosixPath(script).suffix, "")
        arguments = flags.get("pre_train_args", "")
        last.append(f"{runner}{expansion.for_shell(script)} {arguments}".strip())
    ending = " && ".join(last)
    if not ending and found.prelude.endswith("&&"):
        text = found.prelude.removesuffix("&&").rstrip()
    else:  # the outcome of the line before the launcher did not matter
        text = f"{found.prelude}\n{ending or 'true'}" if found.prelude else ending
    strict = re.match(r"\s*set +-[a-z]*e", text)
    lenient = ["set +e"] if found.tolerant and not strict else []
    return "\n".join([*first, *lenient, text]).strip()


def _activation(manager: Sequence[str]) -> str:
    """Return lines that take a manager's variables. Around a worker, `conda run` buffers output."""
    line, file = " ".join(map(expansion.for_shell, manager)), '"$MANIFEST_FILE"'
    saved = f"""{line} bash -c 'export -p > "$0"' {file}"""
    return f"MANIFEST_FILE=$(mktemp) && {saved} && . {file} && rm {file}"


def with_blanks(text: str, present: Container[str], filler: PlaceholderFiller) -> str:
    """Define worker-only variables as empty, as reading them would end a script under `set -u`."""
    absent = [one for one in words_in(text) if one not in present]
    absent = [name for name in absent if _only_for_workers(name, filler)]
    if needed := [name for name in absent if re.search(rf"\$\{{{name}:?\?", text)]:
        filler.findings.obstacles.append(
            f"command: the lines before the launcher fail without {', '.join(needed)}, which "
            "only workers have. Remove that check."
        )
    if not absent or not _NO_UNSET.search(text):
        return text
    blanks = " ".join(f'{name}="${{{name}-}}"' for name in absent)
    return f"{blanks}; export -n {' '.join(absent)}\n{text}"


def warn(text: str, present: Container[str], filler: PlaceholderFiller) -> None:
    """Add a note for each part of `setup` that behaves differently outside the worker's shell."""
    notes, read = filler.findings.notes, [name for name in names_in(text) if name not in present]
    if early := [
        name for name in read if WORKER_VARIABLE.fullmatch(name) or name in OPERATOR_VARIABLES
    ]:
        notes.append(
            f"command: the lines before the launcher read {', '.join(early)}, which only workers "
            "have. Those lines run once in each new pod, before it has a rank."
        )
    needed = names_in(re.sub(r'\b(\w+)="\$\{\1-\}"', "", text))  # not just passed on
    if hidden := [name for name in needed if name in filler.secrets.for_workers]:
        notes.append(
            f"command: the lines before the launcher read the secret {', '.join(hidden)}, which "
            "only workers get. To give it to those lines, use `valueFrom: {secretKeyRef: ...}`."
        )
    for statement in shell.statements(text):
        words = [word.text for word in statement.words]
        if words[0] == "trap" and {"EXIT", "0"} & {word.upper() for word in words[2:]}:
            notes.append(
                "command: its `trap` on EXIT fires when the lines before the launcher end, which "
                "is before the training starts. Remove it if it cleans up what the training needs."
            )
