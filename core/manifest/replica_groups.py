"""Merges the entries of `replicaSpecs` into one job, whose pods differ only in priority."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from regrow.core.manifest import pod
from regrow.core.manifest.findings import FieldReader
from regrow.core.manifest.placeholders import PlaceholderFiller

_PRIORITY = ("priorityClassName", "priority", "preemptionPolicy")


class ReplicaGroup(NamedTuple):
    """One entry of `replicaSpecs`."""

    where: str
    replicas: int | None
    spares: int | None
    max_replicas: int | None
    template: Any

    @property
    def grows(self) -> bool:
        return self.replicas == 0 or (self.max_replicas or 0) > (self.replicas or 0)


def read(
    parts: list[FieldReader], overrides: Mapping[str, Any], filler: PlaceholderFiller
) -> list[ReplicaGroup]:
    """Read the replica groups, with those of a fixed size first."""

    def number(part: FieldReader, key: str, ours: str) -> int | None:
        text = part.text(key)
        return None if ours in overrides else filler.whole(text, part.where(key))

    groups = []
    for part in parts:
        part.ignore("name", "pods are named after the job")
        counts = number(part, "replicas", "nodes"), number(part, "spares", "spares")
        max_replicas = filler.number(part, "maxReplicas")
        groups.append(
            ReplicaGroup(part.where("template"), *counts, max_replicas, part.take("template"))
        )
    if total([one.replicas for one in groups]) == 0:
        filler.findings.errors.append(f"{parts[0].where('replicas')}: 0 must be at least 1.")
    return sorted(groups, key=lambda one: one.grows)


def total(numbers: list[int | None]) -> int | None:
    """Return the sum of the numbers that are given, or None if none is."""
    known = [number for number in numbers if number is not None]
    return sum(known) if known else None


def largest(groups: list[ReplicaGroup]) -> int | None:
    """Return the job's largest size, if any group has `maxReplicas`."""
    if all(one.max_replicas is None for one in groups):
        return None
    return total([one.max_replicas or one.replicas for one in groups])


def common_pod(groups: list[ReplicaGroup], filler: PlaceholderFiller) -> pod.Pod | None:
    """Read the first group's pod template, and report any other that differs from it."""
    first = groups[0]
    for other in groups[1:]:
        if path := _difference(_comparable(first.template), _comparable(other.template)):
            filler.findings.obstacles.append(
                f"{other.where}{path:.100}: differs from {first.where}, and a job's pods differ "
                "only in priority and labels. Make the templates alike."
            )
    return pod.read(FieldReader(first.template, first.where, filler.findings), filler)


def low_priority(
    groups: list[ReplicaGroup], elastic: dict[str, Any], filler: PlaceholderFiller
) -> dict[str, Any]:
    """Return the provider's fields for the pods beyond the job's minimum size."""
    first, last = groups[0], groups[-1]
    low = last if elastic and _priority_and_labels(last) != _priority_and_labels(first) else first
    for other in groups:
        if _priority_and_labels(other) not in (
            _priority_and_labels(first),
            _priority_and_labels(low),
        ):
            why = f"its pods get those of {first.where}"
            filler.findings.no_effect(f"{other.where}, its priority and labels", why)
    if low is first:
        return {}
    if first.replicas and elastic["min_nodes"] not in (None, first.replicas):
        filler.findings.notes.append(
            f"{first.where}: its priority is for the job's minimum of {elastic['min_nodes']} "
            f"pods, and not for {first.replicas}."
        )
    (high_class, high_labels), (name, labels) = (
        _priority_and_labels(first),
        _priority_and_labels(low),
    )
    name = "" if name == high_class else filler.text(name, f"{low.where}.spec.priorityClassName")
    changed = {key: value for key, value in labels.items() if high_labels.get(key) != value}
    metadata = FieldReader({"labels": changed}, f"{low.where}.metadata", filler.findings)
    return {
        "low_priority_class": None if re.search(r"[$<*]", name) else name or None,
        "low_priority_labels": pod.labels(metadata, "labels", filler),
    }


def _section(value: Any, key: str) -> dict[str, Any]:
    inner = value.get(key) if isinstance(value, dict) else None
    return inner if isinstance(inner, dict) else {}


def _priority_and_labels(group: ReplicaGroup) -> tuple[str, dict[str, Any]]:
    name = _section(group.template, "spec").get("priorityClassName")
    return str(name or ""), _section(_section(group.template, "metadata"), "labels")


def _comparable(template: Any) -> dict[str, Any]:
    spec = {key: one for key, one in _section(template, "spec").items() if key not in _PRIORITY}
    if isinstance(containers := spec.get("containers"), list):
        spec["containers"] = [
            one | {"name": ""} if isinstance(one, dict) else one for one in containers
        ]
    annotations = _section(_section(template, "metadata"), "annotations")
    return {"metadata": {"annotations": annotations}, "spec": spec}


def _difference(one: Any, other: Any) -> str | None:
    """Return the path to the first difference between two values, if there is one."""
    if one == other:
        return None
    pairs = []
    if isinstance(one, dict) and isinstance(other, dict):
        pairs = [(f".{key}", one.get(key), other.get(key)) for key in one | other]
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        pairs = [(f"[{at}]", item, other[at]) for at, item in enumerate(one)]
    return next((step + (_difference(a, b) or "") for step, a, b in pairs if a != b), "")
