"""Turns a job file, HyperPod manifest or script into a spec whose paths are absolute and exist."""

import importlib.util
import os
import re
import shutil
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.common.text import one_line, reveals_secret
from regrow.core.config import job_file
from regrow.core.config.command import command_stem, parse_command
from regrow.core.config.env_secrets import secrets_among
from regrow.core.config.providers.registry import PROVIDERS, SECTIONS
from regrow.core.config.recipe_spec import RECIPE_LIBRARIES, must_be_a_path
from regrow.core.config.spec import JobSpec, name_from_stem
from regrow.core.manifest import documents
from regrow.infra.providers import lookup
from regrow.infra.state.default_store import with_default_store
from regrow.infra.system import files

# By section, the keys whose relative paths start at `workdir`.
PATH_KEYS = {
    "checkpoints": ["path"],
    "metrics": ["tensorboard"],
    "retrain": ["data", "registry"],
    "provider": [key for section in SECTIONS.values() for key in section.file_keys],
}
_LONGEST_REMARK = 600


class InvalidJob(BadInput):
    """A job file or command line has problems, all of which are listed."""

    def __init__(self, source: str, problems: list[str]) -> None:
        super().__init__("\n  ".join([f"{source} is not valid:", *problems]))
        self.problems = problems


class LoadedJob(NamedTuple):
    """A job's spec, with what loading it has found."""

    spec: JobSpec
    remarks: Sequence[str] = ()  # lines for the user
    obstacles: Sequence[str] = ()  # what must change before it can run
    secrets: Mapping[str, str] = {}  # values that were in the file, and are not in the spec


def from_file(path: Path, overrides: Mapping[str, Any] | None = None) -> JobSpec:
    """Return the spec of a job file or manifest."""
    return load(path, overrides).spec


def to_run(path: Path, overrides: Mapping[str, Any], say: Callable[[str], object]) -> JobSpec:
    """Load a job that is about to run, and export a manifest's secrets for its controller."""
    loaded = load(path, overrides)
    if loaded.obstacles:
        raise BadInput("\n  ".join([f"{path} cannot run yet:", *loaded.obstacles]))
    for line in loaded.remarks:
        say(line)
    os.environ.update(loaded.secrets)
    return loaded.spec


def load(path: Path, overrides: Mapping[str, Any] | None = None) -> LoadedJob:
    """Read and check a job file or manifest."""
    text = files.read_text(path, "the job file")
    if objects := documents.read(text, str(path)):
        return _from_manifest(objects, path, overrides or {})
    spec = _from_fields(job_file.parse_yaml(text, str(path)), path, overrides or {})
    if spec.env_secrets and spec.setup and spec.own_machines:
        names = ", ".join(spec.env_secrets)
        return LoadedJob(spec, [f"Warning: `setup` gets no secrets, so it runs without {names}."])
    return LoadedJob(spec)


def read_fields(path: Path) -> dict[str, Any]:
    """Return a job file's fields without checking them."""
    return job_file.parse_yaml(files.read_text(path, "the job file"), str(path))


def _from_fields(fields: Mapping[str, Any], path: Path, overrides: Mapping[str, Any]) -> JobSpec:
    whole = {"name": name_from_stem(path.stem), **fields, **overrides}
    return _resolve(whole, path.absolute().parent, str(path))


def _from_manifest(
    objects: list[dict[str, Any]], path: Path, overrides: Mapping[str, Any]
) -> LoadedJob:
    from regrow.core.manifest.translation import translate, with_manifest_names

    fields, findings, secrets = translate(objects, os.environ, overrides)

    def shown(lines: Iterable[str]) -> list[str]:
        return [one_line(secrets.redact(line), _LONGEST_REMARK) for line in dict.fromkeys(lines)]

    if findings.errors:
        raise InvalidJob(str(path), shown(findings.errors + findings.obstacles))
    try:
        spec = _from_fields(fields, path, overrides)
    except InvalidJob as error:
        raise InvalidJob(str(path), shown(map(with_manifest_names, error.problems))) from None
    remarks = [f"Warning: {note}" for note in shown(findings.notes)]
    if findings.unused:
        remarks += ["These have no effect:", *(f"  {one}" for one in shown(findings.unused))]
    values = {name: value for name, value in secrets.for_workers.items() if value}
    return LoadedJob(spec, remarks, shown(findings.obstacles), values)


def from_command(words: Sequence[str], overrides: Mapping[str, Any]) -> JobSpec:
    """Return the spec of a job that is given as a command, with no job file."""
    fields = {"name": name_from_stem(command_stem(words)), "command": list(words), **overrides}
    return _resolve(fields, Path.cwd(), "The command line")


def _resolve(fields: Mapping[str, Any], base: Path, source: str) -> JobSpec:
    spec, problems = _checked(fields)
    if spec is None:
        # A wrong path is reported together with the other problems.
        paths = {key: fields[key] for key in ("command", "workdir", "env") if key in fields}
        part, _ = job_file.check_spec({"name": "part", **paths})
        raise InvalidJob(source, problems + (_missing_code(part, base) if part else []))
    spec = _separate_secrets(spec)
    if problems := _misplaced_secrets(spec) or _missing_code(spec, base) + _missing_inputs(
        spec, base
    ) + _missing_for_recipe(spec, base) + _missing_for_metrics(spec):
        raise InvalidJob(source, problems)
    workdir = _absolute(base, spec.workdir)
    changes: dict[str, object] = {"workdir": str(workdir)}
    for key, names in PATH_KEYS.items():
        if section := getattr(spec, key):
            given = {name: path for name in names if (path := getattr(section, name, None))}
            paths = {name: str(_absolute(workdir, p)) for name, p in given.items() if not is_s3(p)}
            changes[key] = section.model_copy(update=paths)
    return with_default_store(spec.model_copy(update=changes))


def _separate_secrets(spec: JobSpec) -> JobSpec:
    """Separate the secrets in `env`. A name that is in `secrets` too gets its exported value."""
    found = secrets_among(spec.env | secret_values(spec), spec.secrets)
    return spec.with_env_secrets({name: found[name] for name in spec.env if name in found})


def _misplaced_secrets(spec: JobSpec) -> list[str]:
    problems, setup = [], spec.setup or ""
    for name, value in spec.env_secrets.items():
        for key, words in (("command", spec.command), ("setup", setup.split())):
            if any(reveals_secret(word, value) for word in words):
                problems.append(
                    f"{key}: it holds the value of the secret env.{name}, which would be stored "
                    "with the job. Have the script read the variable instead."
                )
        if spec.own_machines and re.search(rf"\$\{{?{name}\b", setup):
            problems.append(
                f"setup: it reads env.{name}, which is a secret, and only the workers get those. "
                "Do that part in the script, or have `setup` fetch the secret on the node."
            )
    return problems


def _checked(fields: Mapping[str, Any]) -> tuple[JobSpec | None, list[str]]:
    provider = fields.get("provider")
    if "pooled" in fields:
        _, problems = _checked({key: one for key, one in fields.items() if key != "pooled"})
        return None, [*problems, "pooled: unknown key. For a shared cluster, use `regrow submit`."]
    kind = provider.get("kind") if isinstance(provider, dict) else provider
    if kind not in [*(SECTIONS.keys() - PROVIDERS.keys())]:
        return job_file.check_spec(fields)
    # A spec may have this kind, which `regrow launch` sets. A file may not.
    _, problems = job_file.check_spec({**fields, "provider": "local"})
    return None, [*problems, f"provider.kind: {kind!r} must be one of: {', '.join(PROVIDERS)}."]


def data_path(spec: JobSpec) -> str | None:
    """Return `retrain.data` as the nodes see it, whose working folder may be somewhere else."""
    data = spec.retrain.data if spec.retrain else None
    if data and spec.provider.traits.code == "uploaded" and Path(data).is_relative_to(spec.workdir):
        return os.path.relpath(data, spec.workdir)
    return data


def _absolute(base: Path, path: str) -> Path:
    # Path's own methods raise on `~nobody`, and on a loop of links.
    return Path(os.path.realpath(base / os.path.expanduser(path)))  # noqa: PTH111


def secret_values(spec: JobSpec) -> dict[str, str]:
    """Return the values of those of the job's secrets that are set."""
    exported = {name: os.environ[name] for name in spec.secrets if os.environ.get(name)}
    return exported | spec.env_secrets


def missing_secrets(spec: JobSpec, given: Container[str] = ()) -> list[str]:
    """Return a problem for each of the job's secrets that is neither set nor `given`."""
    values = secret_values(spec)
    return [
        f"secrets: {name} is not set here. Export it, or take it off the list."
        for name in spec.secrets
        if name not in values and name not in given
    ]


def check_secrets(spec: JobSpec) -> None:
    """Refuse a job whose secret is not set, or appears in its command."""
    if problems := missing_secrets(spec):
        raise InvalidJob(f"The job {spec.name}", problems)
    for name, value in secret_values(spec).items():
        if any(reveals_secret(word, value) for word in spec.command):
            raise BadInput(
                f"command: it holds the value of the secret {name}, which the journal would "
                "record. Have the script read the variable instead."
            )


def _missing_inputs(spec: JobSpec, base: Path) -> list[str]:
    workdir, problems = _absolute(base, spec.workdir), []
    for key in spec.provider.file_keys:
        given = getattr(spec.provider, key)
        if given and not os.path.isfile(path := _absolute(workdir, given)):  # noqa: PTH113
            problems.append(f"provider.{key}: there is no file {path}. {_advice(path)}")
        elif given:
            try:
                lookup.plugin(spec.provider).check_file(key, path)
            except BadInput as error:
                problems.append(f"provider.{key}: {error}")
    return problems


def _advice(path: Path) -> str:
    """Return advice for a missing path. macOS writes an accent as a separate character."""
    for form in ("NFC", "NFD"):
        other = unicodedata.normalize(form, str(path))
        if other != str(path) and os.path.exists(other):  # noqa: PTH110
            return f"One that looks the same has its accents in Unicode's {form}. Copy its name."
    return "Check its path."


def _missing_for_recipe(spec: JobSpec, base: Path) -> list[str]:
    """A remote node has its own libraries, and its own files outside the working folder."""
    if not spec.recipe:
        return []
    workdir, problems = _absolute(base, spec.workdir), []
    code = spec.provider.traits.code
    absent = [name for name in RECIPE_LIBRARIES if not importlib.util.find_spec(name)]
    if absent and code == "shared":
        problems.append(
            f"recipe: needs {', '.join(absent)}, which this Python does not have. Install Regrow "
            "with its extra: pip install 'regrow[recipes]'"
        )
    for key, given in spec.recipe.paths():
        on_the_node = code == "in_image" or (code == "uploaded" and given.startswith(("/", "~")))
        if must_be_a_path(key, given) and not on_the_node and not files.matches(workdir, given):
            path = _absolute(workdir, given)
            problems.append(f"recipe.{key}: there is nothing at {path}. {_advice(path)}")
    return problems


def _missing_for_metrics(spec: JobSpec) -> list[str]:
    return [
        f"metrics.{name}: needs a library that this Python does not have. Install Regrow with "
        f"its extra: pip install 'regrow[{name}]'"
        for name in spec.metrics.trackers
        if not importlib.util.find_spec(name)
    ]


def _missing_code(spec: JobSpec, base: Path) -> list[str]:
    command, workdir = parse_command(spec.command), _absolute(base, spec.workdir)
    if not os.path.isdir(workdir):  # noqa: PTH112 - Path's raises on a name that is too long
        return [f"workdir: {str(workdir)!r} is not a folder. {_advice(workdir)}"]
    if spec.provider.traits.code == "in_image":
        return []
    if command.kind == "script" and not os.path.isfile(workdir / command.target):  # noqa: PTH113
        advice = _advice(workdir / command.target)
        return [f"command: there is no {command.target!r} in {workdir}. {advice}"]
    on_the_node = spec.remote and not command.target.startswith(".")  # its image or `setup` has it
    if (
        command.kind == "program"
        and command.target not in ("python", "python3")
        and not on_the_node
    ):
        where = str(workdir / command.target) if "/" in command.target else command.target
        if not shutil.which(where, path=spec.env.get("PATH")):
            return [f"command: {command.target!r} is neither a .py file nor a program on PATH."]
    return []
