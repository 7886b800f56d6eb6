"""From a job file or a script to a spec whose paths are absolute and exist."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regrow.core import jobfile
from regrow.core.command import command_stem, parse_command
from regrow.core.errors import BadInput
from regrow.core.spec import JobSpec, name_from_stem
from regrow.infra.home import JobFolder


class InvalidJob(BadInput):
    def __init__(self, source: str, problems: list[str]) -> None:
        super().__init__("\n  ".join([f"{source} is not valid:", *problems]))
        self.problems = problems


def from_file(path: Path, overrides: Mapping[str, Any] | None = None) -> JobSpec:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read the job file {path}: {error.strerror}.") from None
    fields = {"name": name_from_stem(path.stem), **jobfile.parse_yaml(text, str(path))}
    return _resolve(fields | dict(overrides or {}), path.absolute().parent, str(path))


def from_command(words: Sequence[str], overrides: Mapping[str, Any]) -> JobSpec:
    fields = {"name": name_from_stem(command_stem(words)), "command": list(words), **overrides}
    return _resolve(fields, Path.cwd(), "The command line")


def _resolve(fields: Mapping[str, Any], base: Path, source: str) -> JobSpec:
    spec, problems = jobfile.check_spec(fields)
    if spec is None:
        # A wrong path is worth hearing of together with the rest.
        paths = {key: fields[key] for key in ("command", "workdir", "env") if key in fields}
        part, _ = jobfile.check_spec({"name": "part", **paths})
        raise InvalidJob(source, problems + (_missing_files(part, base) if part else []))
    if problems := _missing_files(spec, base):
        raise InvalidJob(source, problems)
    workdir = _absolute(base, spec.workdir)
    path = spec.checkpoints.path
    folder = _absolute(workdir, path) if path else JobFolder(spec.name).checkpoints
    checkpoints = spec.checkpoints.model_copy(update={"path": str(folder)})
    return spec.model_copy(update={"workdir": str(workdir), "checkpoints": checkpoints})


def _absolute(base: Path, path: str) -> Path:
    return (base / os.path.expanduser(path)).resolve()  # noqa: PTH111 - Path's raises on `~nobody`


def missing_secrets(spec: JobSpec) -> list[str]:
    return [
        f"secrets: {name} is not set here. Export it, or take it off the list."
        for name in spec.secrets
        if not os.environ.get(name)
    ]


def _missing_files(spec: JobSpec, base: Path) -> list[str]:
    command, workdir = parse_command(spec.command), _absolute(base, spec.workdir)
    if not os.path.isdir(workdir):  # noqa: PTH112 - Path's raises on a name that is too long
        return [f"workdir: {str(workdir)!r} is not a folder. Name one that exists."]
    if command.kind == "script" and not os.path.isfile(workdir / command.target):  # noqa: PTH113
        return [f"command: there is no {command.target!r} in {workdir}. Check its path."]
    if command.kind == "program" and command.target not in ("python", "python3"):
        where = str(workdir / command.target) if "/" in command.target else command.target
        if not shutil.which(where, path=spec.env.get("PATH")):
            return [f"command: {command.target!r} is neither a .py file nor a program on PATH."]
    return []
