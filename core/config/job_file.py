"""Parses a job file's text into a `JobSpec`, or lists everything that is wrong with it."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from regrow.core.common.errors import BadInput
from regrow.core.common.text import NO_BREAK_SPACE
from regrow.core.config.check_spec import CheckSpec, UserProbe
from regrow.core.config.elastic_spec import ElasticSpec, SizeOverrides
from regrow.core.config.health_spec import HealthSpec, LogRule, SignalSpec
from regrow.core.config.metrics_spec import MetricsSpec
from regrow.core.config.parsing import PlainScalar, yaml_document
from regrow.core.config.providers.kubernetes import as_kubectl_reads
from regrow.core.config.providers.registry import PROVIDERS
from regrow.core.config.recipe_spec import LoraSpec, RecipeSpec
from regrow.core.config.spec import CheckpointSpec, JobSpec, RecoverySpec, RetrainSpec

MAX_PROBLEMS = 100
_SECTIONS: dict[str, type[BaseModel]] = {
    "elastic": ElasticSpec,
    "checkpoints": CheckpointSpec,
    "recovery": RecoverySpec,
    "health": HealthSpec,
    "metrics": MetricsSpec,
    "retrain": RetrainSpec,
    "recipe": RecipeSpec,
}
_ENTRIES: dict[str, type[BaseModel]] = {
    "scale_config": SizeOverrides,
    "signals": SignalSpec,
    "log_rules": LogRule,
    "probes": UserProbe,
}
_SUBSECTIONS: dict[str, type[BaseModel]] = {"checks": CheckSpec, "lora": LoraSpec}
_EXAMPLES = {
    "command": "`command: [train.py]`, with your script",
    "recipe.data": "`data: train.jsonl`, with your text, JSON Lines or token files",
    "data": "`data: FOLDER` or `data: s3://bucket/prefix`, with what the script reads",
    "action": "`action: reboot`, or ignore, restart, replace or fail",
    "name": "`name: progress`, or any other word",
    "pattern": "`pattern: '.*loss.*'`, with a regular expression",
    "metric": "`metric: val_loss`, with a name that the script logs",
}
# Names from torchrun, transformers and similar tools, which spelling alone would not find.
_SYNONYMS = {
    "script": "command",
    "entrypoint": "command",
    "args": "command",
    "replicas": "nodes",
    "environment": "env",
    "cwd": "workdir",
    "dir": "path",
    "interval": "every",
    "retries": "max_restarts",
    "price": "node_hour_price",
    "image": "ami",
    "image_id": "ami",
    "ami_id": "ami",
    "user_data": "lifecycle_script",
    "capacity_block": "capacity_reservation",
    "min": "min_nodes",
    "max": "max_nodes",
    "minReplicas": "min_nodes",
    "maxReplicas": "max_nodes",
    "replicaIncrementStep": "step",
    "replicaDiscreteValues": "sizes",
    "gracefulShutdownTimeoutInSeconds": "grace",
    "scalingTimeoutInSeconds": "scale_up_after",
    "faultyScaleDownTimeoutInSeconds": "shrink_after",
    "logMonitoringConfiguration": "log_rules",
    "logPattern": "pattern",
    "expectedStartCutOffInSeconds": "start_within",
    "expectedRecurringFrequencyInSeconds": "repeat_within",
    "metricThreshold": "threshold",
    "metricEvaluationDataPoints": "data_points",
    "stopPattern": "stop_pattern",
    "faultOnMatch": "fault_on_match",
    "model_name_or_path": "model",
    "base_model": "model",
    "dataset": "data",
    "train_file": "data",
    "validation_file": "eval_data",
    "learning_rate": "lr",
    "lr_scheduler_type": "decay",
    "batch_size": "global_batch",
    "per_device_train_batch_size": "micro_batch",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "eval_steps": "eval_every",
    "max_length": "context",
    "max_seq_length": "context",
    "seq_len": "context",
    "block_size": "context",
    "max_grad_norm": "clip",
    "dtype": "precision",
    "bf16": "precision",
    "r": "rank",
    "target_modules": "targets",
}
_RULES = {
    "string_type": "must be one value, not a list or a mapping",
    "list_type": "must be a list, such as [a, b]",
    "dict_type": "must be a mapping, such as {KEY: value}",
    "model_type": "must be a mapping, such as {key: value}",
    "model_attributes_type": "must be a mapping, such as {key: value}",
    "bool_parsing": "must be true or false",
    "float_parsing": "must be a number",
    "too_short": "must not be empty",
}
# Hints, by a pattern that the refused value matches.
_HINTS = {
    r"(?i)\$?[-+]?\d+([,'\s]\d+)+(\.\d+)?\s*[a-z%/]*|\d+(\.\d{3})+(,\d+)?": (
        "Write a number with nothing between its thousands, and a point before its decimals."
    ),
    f"(?s).*{NO_BREAK_SPACE}.*": "It has a no-break space, as from a web page.",
    r"[^\D0-9][\d.]*": "Write it with the digits 0 to 9.",
}


def parse_yaml(text: str, source: str) -> dict[str, Any]:
    """Return a job file's fields, not yet validated."""
    return fields_of(yaml_document(text, source), source, "command: [train.py]")


def fields_of(document: Any, source: str, example: str) -> dict[str, Any]:
    """Return a parsed document's fields. `example` is shown if it is not a mapping.

    Scalars stay text, so `3e-4`, `010` and `no` reach the script as they were typed. Only a pod
    template keeps YAML's types, as Kubernetes tells `1` from `"1"`.
    """
    if not isinstance(document, dict):
        raise BadInput(f"{source} must hold keys and values, at least `{example}`.")
    fields = drop_blanks(_with_scalars(document, str), JobSpec)
    if isinstance(provider := fields.get("provider"), dict) and provider.get("template"):
        provider["template"] = _with_scalars(document["provider"]["template"], as_kubectl_reads)
    return fields


def parse_typed(text: str, source: str) -> Any:
    """Parse YAML with the scalar types that kubectl would give it."""
    return _with_scalars(yaml_document(text, source), as_kubectl_reads)


def _with_scalars(value: Any, read: Callable[[str], object]) -> Any:
    if isinstance(value, dict):
        return {key: _with_scalars(inner, read) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_scalars(inner, read) for inner in value]
    return read(str(value)) if isinstance(value, PlainScalar) else value


def drop_blanks(document: Mapping[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """Remove the known keys that have no value, so that they take their defaults."""
    kept = {}
    for key, value in document.items():
        if key in section.model_fields and value in ("", "~", "null"):
            continue
        if isinstance(value, dict):
            kind = str(value.get("kind"))
            known = _SECTIONS | _SUBSECTIONS
            inner = PROVIDERS.get(kind) if key == "provider" else known.get(key)
            value = drop_blanks(value, inner) if inner else value
        kept[key] = in_entries(value, _ENTRIES[key]) if key in _ENTRIES else value
    return kept


def in_entries(entries: object, section: type[BaseModel]) -> object:
    """Apply `drop_blanks` to each entry of a list or mapping."""

    def dropped(entry: object) -> object:
        return drop_blanks(entry, section) if isinstance(entry, dict) else entry

    if isinstance(entries, dict):
        return {key: dropped(entry) for key, entry in entries.items()}
    return list(map(dropped, entries)) if isinstance(entries, list) else entries


def check_spec(fields: Mapping[str, Any]) -> tuple[JobSpec | None, list[str]]:
    """Validate a job's fields. Return the spec, or None and a message for each problem."""
    try:
        return JobSpec.model_validate(fields), []
    except ValidationError as error:
        return None, [explain(detail) for detail in error.errors()[:MAX_PROBLEMS]]


def explain(detail: ErrorDetails) -> str:
    """Turn one pydantic error into a message with the key, its value, the rule and the fix."""
    where = [str(part) for part in detail["loc"] if part != "[key]"]
    kind = where.pop(1) if len(where) > 1 and where[0] == "provider" else None
    if detail["type"] == "extra_forbidden":
        return f"{'.'.join(where)}: {_explain_unknown(where, kind)}"
    if detail["type"] == "missing":
        example = _EXAMPLES.get(".".join(where)) or _EXAMPLES[where[-1]]
        other = ", or a `recipe`" if where == ["command"] else ""
        return f"{'.'.join(where)}: is required. Add {example}{other}."
    if detail["type"].startswith("union_tag"):
        given = detail.get("ctx", {}).get("tag")
        subject = "is required, and" if given is None else _show(given)
        return f"provider.kind: {subject} must be one of: {', '.join(PROVIDERS)}."
    rule = _RULES.get(detail["type"], detail["msg"])
    rule = rule.removeprefix("Value error, ").replace("Input should", "must")
    if not where or (kind and len(where) == 1):  # about several keys at once
        return f"provider: {kind} {rule}." if kind else f"{rule}."
    if isinstance(detail["input"], dict) and rule.startswith(("has ", "could ")):
        return f"{'.'.join(where)}: {rule}."
    if (
        where[0] in ("env", "secrets") or where[-1] == "mlflow"
    ):  # what was typed here may be a credential
        return f"{'.'.join(part.partition('=')[0] for part in where)}: {rule}"
    typed = detail["input"] if isinstance(detail["input"], str) else ""
    hints = [hint for sign, hint in _HINTS.items() if re.fullmatch(sign, typed[:80])]
    return f"{'.'.join(where)}: {_show(detail['input'])} {'. '.join([rule, *hints[:1]])}"


def _show(value: object) -> str:
    if isinstance(value, list | dict) and value:
        return "this list" if isinstance(value, list) else "this mapping"
    return f"{value!r:.80}"


def _explain_unknown(where: Sequence[str], kind: str | None) -> str:
    key = where[-1]
    if kind == "kubernetes" and key in ("image", "resources", "volumes"):
        return "unknown key. It belongs in the pod that `provider.template` describes."
    spelled = _SYNONYMS.get(key, key.lower().replace("-", "_"))
    if len(where) > 2:
        holder = _SUBSECTIONS[where[1]] if len(where) == 3 else _ENTRIES[where[-3]]
        return suggest(spelled, {name: name for name in holder.model_fields})
    sections = _SECTIONS | {"provider": PROVIDERS[kind or "ec2"]}
    section = sections[where[0]] if len(where) > 1 else JobSpec
    paths = {name: name for name in JobSpec.model_fields if name != "pooled"}
    for outer, inner in sections.items():
        paths |= {name: f"{outer}.{name}" for name in inner.model_fields}
    if len(where) > 1:  # two sections may have a key of one name
        paths |= {name: f"{where[0]}.{name}" for name in section.model_fields}
    return suggest(spelled, paths, [name for name in section.model_fields if name != "pooled"])


def suggest(key: str, paths: Mapping[str, str], here: Iterable[str] = ()) -> str:
    """Return the message for an unknown key, with the closest known key or a list of them."""
    if re.match(r"\d", key):
        return "unknown key. Inside { }, a comma ends a value: write 1000 or 0.5, with none."
    for name in difflib.get_close_matches(key[:80], paths, n=1):
        return f"unknown key. Did you mean `{paths[name]}`?"
    return f"unknown key. The keys here are: {', '.join(here or paths)}."
