"""From a job file's text to a `JobSpec`, or to a list of everything that is wrong with it."""

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from regrow.core.errors import BadInput
from regrow.core.spec import JobSpec

_NOT_AVAILABLE = {"recipe", "elastic", "retrain", "team", "priority"}
# Names from torchrun and its kin, which spelling alone would not find.
_MEANT = {
    "script": "command",
    "entrypoint": "command",
    "args": "command",
    "replicas": "nodes",
    "environment": "env",
    "cwd": "workdir",
    "dir": "path",
    "interval": "every",
    "retries": "max_restarts",
}
_RULES = {
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "string_type": "must be one value, not a list or a mapping",
    "list_type": "must be a list, such as [a, b]",
    "dict_type": "must be a mapping, such as {KEY: value}",
    "model_type": "must be a mapping, such as {key: value}",
    "too_short": "must not be empty",
}


def parse_yaml(text: bytes, source: str) -> dict[str, Any]:
    """Every scalar stays text, so `3e-4`, `010` and `no` reach the script as they were typed."""
    try:
        document = YAML(typ="base", pure=True).load(text)
    except DuplicateKeyError as error:
        line = error.problem_mark.line + 1
        key = str(error.problem).partition(" with value")[0]  # the value may be a credential
        raise BadInput(f"{source}, line {line}: {key}. Keep one.") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise BadInput(f"{source}, line {line}: not valid YAML: {error.problem}") from None
    except (YAMLError, RecursionError) as error:
        raise BadInput(f"{source} is not YAML text in UTF-8 or UTF-16: {error}") from None
    if not isinstance(document, dict):
        raise BadInput(f"{source} must hold keys and values, at least `command: [train.py]`.")
    return _drop_blanks(document, JobSpec)


def _drop_blanks(document: Mapping[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """A known key with nothing after it takes its default."""
    kept = {}
    for key, value in _merged(document).items():
        if key in section.model_fields and value in ("", "~", "null"):
            continue
        inner = _sections(section).get(key)
        if isinstance(value, dict):
            value = _drop_blanks(value, inner) if inner else _merged(value)
        kept[key] = value
    return kept


def _merged(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """The loader that keeps scalars as text leaves YAML's merge key to us."""
    merge = mapping.get("<<", [])
    bases = merge if isinstance(merge, list) else [merge]
    if not all(isinstance(base, dict) for base in bases):
        return dict(mapping)
    merged = {key: value for base in reversed(bases) for key, value in _merged(base).items()}
    return merged | {key: value for key, value in mapping.items() if key != "<<"}


def check_spec(fields: Mapping[str, Any]) -> tuple[JobSpec | None, list[str]]:
    try:
        return JobSpec.model_validate(fields), []
    except ValidationError as error:
        return None, [_explain(detail) for detail in error.errors()]


def _explain(detail: ErrorDetails) -> str:
    where = [str(part) for part in detail["loc"] if part != "[key]"]
    if detail["type"] == "extra_forbidden":
        return f"{'.'.join(where)}: {_explain_unknown(where)}"
    if detail["type"] == "missing":
        return f"{'.'.join(where)}: is required. Add `command: [train.py]`, with your script."
    rule = _RULES.get(detail["type"], detail["msg"])
    rule = rule.removeprefix("Value error, ").replace("Input should", "must")
    if where[0] in ("env", "secrets"):  # what was typed here may be a credential
        return f"{'.'.join(part.partition('=')[0] for part in where)}: {rule}"
    return f"{'.'.join(where)}: {_show(detail['input'])} {rule}"


def _show(value: object) -> str:
    if isinstance(value, list | dict) and value:
        return "this list" if isinstance(value, list) else "this mapping"
    return f"{value!r:.80}"


def _explain_unknown(where: list[str]) -> str:
    key = where[-1]
    if len(where) == 1 and key in _NOT_AVAILABLE:
        return "is not available in this release. Remove it."
    section = _sections(JobSpec)[where[0]] if len(where) > 1 else JobSpec
    paths = {name: name for name in JobSpec.model_fields}
    for outer, inner in _sections(JobSpec).items():
        paths |= {name: f"{outer}.{name}" for name in inner.model_fields}
    spelled = _MEANT.get(key, key.lower().replace("-", "_"))
    for name in difflib.get_close_matches(spelled, paths, n=1):
        return f"unknown key. Did you mean `{paths[name]}`?"
    return f"unknown key. The keys here are: {', '.join(section.model_fields)}."


def _sections(section: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: type(field.default)
        for name, field in section.model_fields.items()
        if isinstance(field.default, BaseModel)
    }
