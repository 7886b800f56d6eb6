"""Parses a cluster file's text into a `ClusterSpec`, or lists everything that is wrong with it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from regrow.core.config import job_file
from regrow.core.config.parsing import yaml_document
from regrow.core.scheduler.cluster_spec import ClaimSpec, ClusterSpec, TeamSpec
from regrow.core.scheduler.feasibility import claim_rejections

# These mean what they do in a job file, whose checks explain them.
NODE_KEYS = ("provider", "setup", "python", "env", "checks")
_SECTIONS: dict[str, type[BaseModel]] = {"teams": TeamSpec, "claims": ClaimSpec}
_EXAMPLES = {
    "nodes": "`nodes: 4`, with the number of nodes",
    "quota": "`quota: 2`, with the nodes that the team owns",
    "name": "`name: inference`, or any other word",
}
# Names from HyperPod, Kueue and Slurm, which spelling alone would not find.
_SYNONYMS = {
    "strategy": "sharing",
    "lend": "sharing",
    "borrow": "sharing",
    "fairshareweight": "weight",
    "fairshare": "weight",
    "nominalquota": "quota",
    "nodes": "quota",
    "priorities": "priority_classes",
    "from": "start",
    "to": "end",
    "until": "end",
    "for": "duration",
    "tz": "timezone",
    "schedule": "cron",
    "health": "checks",
}


def parse_yaml(text: str, source: str) -> dict[str, Any]:
    """Return a cluster file's fields, without the keys that were left blank."""
    given = job_file.fields_of(yaml_document(text, source), source, "nodes: 4")
    fields = job_file.drop_blanks(given, ClusterSpec)
    for key in _SECTIONS.keys() & fields.keys():
        fields[key] = job_file.in_entries(fields[key], _SECTIONS[key])
    return fields


def check_cluster(fields: Mapping[str, Any]) -> tuple[ClusterSpec | None, list[str]]:
    """Return the cluster and its problems. The fields' `NODE_KEYS` must already be valid."""
    try:
        cluster = ClusterSpec.model_validate(fields)
    except ValidationError as error:
        return None, [_explain(detail) for detail in error.errors()[: job_file.MAX_PROBLEMS]]
    return cluster, [
        f"claims.{index}.{problem}"
        for index, claim in enumerate(cluster.claims)
        for problem in claim_rejections(cluster, claim)
    ]


def _explain(detail: ErrorDetails) -> str:
    where = [str(part) for part in detail["loc"]]
    path = ".".join(where)
    if detail["type"] == "missing":
        return f"{path}: is required. Add {_EXAMPLES[where[-1]]}."
    if detail["type"] == "extra_forbidden":
        return f"{path}: {_explain_unknown(where)}"
    if detail["type"] in ("model_type", "dict_type") and where[0] == "teams":
        example = "{quota: 2}" if len(where) > 1 else "{research: {quota: 2}}"
        return f"{path}: must be a mapping, such as {example}"
    return job_file.explain(detail)


def _explain_unknown(where: list[str]) -> str:
    key = where[-1].lower().replace("-", "_")
    if where == ["command"]:
        return "belongs in a job file. A cluster file only describes the nodes and the teams."
    keys = (_SECTIONS[where[0]] if len(where) > 1 else ClusterSpec).model_fields
    meant = _SYNONYMS.get(key.replace("_", ""), key)
    return job_file.suggest(meant if meant in keys else key, {name: name for name in keys})
