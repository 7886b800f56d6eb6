"""Translates a container's command into a job's `command`, `setup`, `python` and `env`."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.compat import torchrun
from regrow.core.manifest import command_block, expansion, setup_script, shell
from regrow.core.manifest.command_block import CommandBlock
from regrow.core.manifest.command_substitution import CommandFiller
from regrow.core.manifest.container_env import ContainerEnv
from regrow.core.manifest.findings import TranslationFindings
from regrow.core.manifest.placeholders import (
    OPERATOR_VARIABLES,
    PlaceholderFiller,
    names_in,
    not_set,
)

_ARRAYS = "MANIFEST_ARRAYS"
_ENTRYPOINT = "<the image's entrypoint>"
_SHELLS = ("bash", "sh", "dash", "zsh", "ash")
_SYSTEM_FOLDERS = re.compile(r"(/usr(/local)?)?/bin|.*/\.local/bin|[^/].*")
_READ_ELSEWHERE = (
    *("nnodes", "nproc_per_node", "max_restarts"),
    *("module", "no_python", "pre_train_script", "pre_train_args"),
)
_WHY_NOT = {
    "rdzv_|master_|node_rank|local_addr|standalone": "Regrow gives out the ranks itself",
    "tee|redirects|log|local_ranks|duplicate_": "every rank's output goes to `regrow logs`",
    "server_": "no HyperPod agent runs",
    "inprocess_": "a script recovers in its process if it uses @regrow.resilient",
    "post_train_": "nothing is run after the training",
    "shutdown_": "workers get SIGTERM, and SIGKILL after recovery.stop_timeout",
    "": "Regrow starts and watches the workers itself",
}


class ContainerLaunch(NamedTuple):
    """A container's command, split into the launcher's flags and the training script."""

    block: (
        CommandBlock | None
    )  # None if `script` is the whole command, which cannot run as a worker
    flags: dict[str, str]
    script: list[str]
    carried: dict[str, str]


def read(
    written: list[str], filler: PlaceholderFiller, variables: ContainerEnv
) -> ContainerLaunch | None:
    """Parse a container's command and args. Return None after recording an error."""
    filling, findings = CommandFiller(filler, variables), filler.findings
    at = _script_index(written)
    try:
        shell.check_length(sum(map(len, written)))
        words = [
            filling.script(word) if index == at else filling.word(word)
            for index, word in enumerate(written)
        ]
        shell.check_length(sum(map(len, words)))
        found = _find(words, at, filling, variables)
        flags, script = torchrun.CommandLine({}, found.start.words)
        if found.start.launcher:
            flags, script = _parsed(found, variables, findings)
    except command_block.NoSingleStart as error:
        findings.obstacles.append(f"command: {expansion.readable(str(error))}.")
        return ContainerLaunch(None, {}, _as_written(words, at, filling), filling.carried)
    except (shell.ShellSyntaxError, BadInput) as error:
        findings.errors.append(f"command: {expansion.readable(str(error)).rstrip('.')}.")
        return None
    if not script:
        findings.errors.append("command: names no script after the launcher's flags. Add one.")
        return None
    script = list(map(filling.conceal, script, ["", *script]))
    if "pre_train_args" in flags:
        words = _split(flags["pre_train_args"])
        hidden = map(filling.conceal, words, ["", *words])
        flags["pre_train_args"] = " ".join(map(expansion.for_shell, hidden))
    _list_unused(found, flags, findings)
    used = names_in(expansion.readable(" ".join([found.prelude, *script])))
    if missing := [name for name in filling.missing if name in used]:
        findings.notes.append(f"command: {not_set(missing)} here, and left as written.")
    return ContainerLaunch(found, flags, script, filling.carried)


def _list_unused(found: CommandBlock, flags: dict[str, str], findings: TranslationFindings) -> None:
    for flag in flags:
        if flag not in _READ_ELSEWHERE:
            why = next(why for start, why in _WHY_NOT.items() if re.match(start, flag))
            findings.no_effect(f"command, {torchrun.spelled(flag)}", why)
    if dropped := expansion.readable(" ".join(found.start.dropped)):
        findings.no_effect(f"command, `{dropped:.60}`", "it is for a process that is not started")
    if found.redirected:
        findings.no_effect("command, its pipe or redirection", "output goes to `regrow logs`")
    if found.has_later_lines:
        findings.no_effect("command, the lines after the launcher", "they are not run")
    if not found.start.launcher:
        findings.notes.append("command: has no launcher, so each worker runs its Python script.")


def _script_index(written: list[str]) -> int | None:
    shells = [at for at, word in enumerate(written) if PurePosixPath(word).name in _SHELLS]
    if not shells or (shells[0] and not command_block.only_wraps(written[: shells[0]])):
        return None
    indexes = range(shells[0] + 2, len(written))
    return next((at for at in indexes if re.fullmatch(r"-[a-z]*c[a-z]*", written[at - 1])), None)


def _find(
    words: list[str], at: int | None, filling: CommandFiller, variables: ContainerEnv
) -> CommandBlock:
    if not words:
        raise command_block.NoSingleStart(
            "is missing, and Regrow cannot see the image's entrypoint. Add it, as in "
            "`command: [hyperpodrun, train.py]`"
        )
    if at:
        given = words[at + 1 :]
        numbered = {str(number): word for number, word in enumerate(given)}
        known = variables.plain | filling.carried | numbered
        if found := command_block.split(words[at], {**known, "@": given[1:]}):
            strict = any(re.fullmatch(r"-[a-z]*e[a-z]*", word) for word in words[1:at])
            return found._replace(tolerant=found.tolerant and not strict)
    elif start := command_block.start_in(words):
        return CommandBlock(
            start._replace(assignments=[filling.conceal(w, "") for w in start.assignments])
        )
    else:
        command_block.refuse_wrapper(words)
    unset = f" ({not_set(filling.missing)})" if filling.missing else ""
    raise command_block.NoSingleStart(
        f"does not itself start hyperpodrun, torchrun or a Python script{unset}, and Regrow cannot "
        "look into the image. If a script there calls hyperpodrun, put its lines in a `bash -c` "
        "block. If the program is one worker, put `hyperpodrun --no-python` before it"
    )


def _as_written(words: list[str], at: int | None, filling: CommandFiller) -> list[str]:
    shown = [
        word if index == at else filling.shown(word, previous)
        for index, (word, previous) in enumerate(zip(words, ["", *words], strict=False))
    ]
    return shown or [_ENTRYPOINT]


def _parsed(
    found: CommandBlock, variables: ContainerEnv, findings: TranslationFindings
) -> torchrun.CommandLine:
    """Parse the launcher's flags. A wholly deferred word may be the script, or more flags."""
    flags, script = torchrun.parse(found.start.words, variables.plain)
    while script and _is_unknown(script[0]):
        source, rest = expansion.readable(script[0]), script[1:]
        try:
            more, after = torchrun.parse(rest, {})
        except BadInput:  # they are the script's own flags
            break
        values = " ".join(_values_of(source, found.prelude))
        if re.match(r"[\s'\"(]*[^-\s'\"(]\S*\.py\b", values):
            break
        names_script = re.search(r"\.py\b|(^|[\s'\"(])(-m|--module|--no.python)\b", values)
        flagged = re.search(r"(^|[\s'\"(])-", values)
        first = next((word for word in after if not _is_unknown(word)), "")
        if after and not names_script and (flagged or (more and after[0].endswith(".py"))):
            findings.no_effect(f"command, {source:.60}", "it is taken for flags of the launcher")
            flags, script = flags | more, after
            continue
        if flagged or (not names_script and (first.endswith(".py") or (more and after))):
            findings.obstacles.append(
                f"command: Regrow cannot tell whether {source:.60} holds the script or the "
                "launcher's flags. Export it, or write the words out."
            )
        break
    return torchrun.CommandLine(flags, script)


def _is_unknown(word: str) -> bool:
    return "".join(expansion.deferred_in(word)) == expansion.readable(word) != ""


def _values_of(source: str, lines: str) -> list[str]:
    """Return every value that `lines` may assign to the variables in `source`."""
    names = setup_script.words_in(source)
    pairs = [
        word.text.partition("=") for one in shell.statements(lines) for word in one.assignments()
    ]
    return [
        value
        for name, _, value in pairs
        if name.rstrip("+") in names and not re.search(r"\$\(|`", value)
    ]


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def fields(
    launch: ContainerLaunch,
    variables: ContainerEnv,
    filler: PlaceholderFiller,
    sizes: dict[str, int],
    *,
    elastic: bool,
) -> dict[str, Any]:
    """Return the job fields for a command. `sizes` has NNODES and NPROC_PER_NODE, where known."""
    env = variables.plain | launch.carried
    if not (found := launch.block):
        return {"command": launch.script, "env": env}
    given = {name: str(size) for name, size in sizes.items()}
    given |= {f"PET_{name}": size for name, size in given.items()}
    given = {name: size for name, size in given.items() if name not in variables.names}
    fixed = {k: v for k, v in given.items() if not (elastic and k.endswith("NNODES"))}
    script, moved = setup_script.run_once(launch.script, fixed, filler)
    setup = setup_script.setup(found, launch.flags, variables.exports, moved)
    own = variables.names | {n for one in shell.statements(setup) for n, _ in one.assigned()}
    script = [_with(word, {k: v for k, v in fixed.items() if k not in own}) for word in script]
    python = _python(found.start.program)
    command = _command(found, launch.flags, script, own, filler)
    if command[0] == "bash" and (arrays := dict.fromkeys(re.findall(r"\$\{(\w+)\[", command[-1]))):
        # No environment can hold an array, so it goes to the workers as its declaration.
        declared = f"$(declare -p {' '.join(arrays)} 2>/dev/null || true)"
        setup += f'{" &&" if setup else ""}\n{_ARRAYS}="{declared}"'
        command[-1] = f'eval "${_ARRAYS}"; {command[-1]}'
    setup_script.warn(setup, own | given.keys(), filler)
    env |= {name: size for name, size in given.items() if name in setup_script.words_in(setup)}
    setup = setup_script.with_blanks(
        setup, {*env, *(one["name"] for one in variables.entries)}, filler
    )
    return {"command": command, "setup": setup or None, "python": python, "env": env}


def _with(word: str, values: dict[str, str]) -> str:
    parts = []
    for text, after in expansion.split_at_deferred(word):
        value = expansion.value_of(expansion.readable(after), values)
        parts += [text, value if value in values.values() else after]
    return "".join(parts)


def _python(program: str) -> str:
    """Return the Python that a launcher runs: that of its virtual environment, if it has one."""
    path = PurePosixPath(program)
    if expansion.deferred_in(program):
        return "python3"
    if path.name.startswith("python"):
        return program if program != "python" else "python3"
    return "python3" if _SYSTEM_FOLDERS.fullmatch(str(path.parent)) else str(path.parent / "python")


def _command(
    found: CommandBlock,
    flags: dict[str, str],
    script: list[str],
    own: set[str],
    filler: PlaceholderFiller,
) -> list[str]:
    words = ["-m", *script] if "module" in flags else script
    program, python = "no_python" in flags, _python(found.start.program)
    deferred = list(
        dict.fromkeys(source for word in words for source in expansion.deferred_in(word))
    )
    if not deferred and not found.activates and not found.start.manager:
        warm = program or words[0] == "-m" or words[0].endswith(".py")
        return words if warm else ["python3", *words]
    reason = (
        f"only a pod knows {', '.join(deferred):.200}"
        if deferred
        else "it activates another Python"
    )
    filler.findings.notes.append(
        f"command: {reason}, so a shell starts each worker, which is slower than a warm fork."
    )
    line = " ".join(map(expansion.for_shell, words if program else [python, "-u", *words]))
    aliases = [
        name
        for name in OPERATOR_VARIABLES
        if name not in own and re.search(rf"\b{name}\b", " ".join(deferred))
    ]
    return [
        "bash",
        "-c",
        "".join(f"{one}=${OPERATOR_VARIABLES[one]}; " for one in aliases) + f"exec {line}",
    ]
