"""Translates `elasticPolicy` and `runPolicy` into a job's `elastic`, `recovery` and log rules."""

from collections.abc import Sequence
from typing import Any

from regrow.core.config.providers.kubernetes import as_kubectl_reads
from regrow.core.manifest.findings import FieldReader
from regrow.core.manifest.placeholders import PlaceholderFiller

_WAITS = {
    "scalingTimeoutInSeconds": "scale_up_after",
    "faultyScaleDownTimeoutInSeconds": "shrink_after",
}
_PODS_ARE_DELETED = "a job's pods are deleted when it ends, and `regrow logs` keeps their output"
_NO_FULL_RESTART = "Regrow restarts workers or replaces a node, and never the whole job"
_IGNORED = {
    "cleanPodPolicy": _PODS_ARE_DELETED,
    "ttlSecondsAfterFinished": _PODS_ARE_DELETED,
    "activeDeadlineSeconds": "the job has no time limit. `regrow stop` saves and ends it",
    "faultDeadlineSeconds": "the job waits for as long as a recovery takes",
}
_IGNORED_FOR_RESTARTS = {
    "numRestartBeforeFullJobRestart": _NO_FULL_RESTART,
    "maxFullJobRestarts": _NO_FULL_RESTART,
    "evalPeriodSeconds": "crashes are counted from the last new step",
    "maxNumRepeatOffendersToAvoid": "Regrow decides by itself which nodes to avoid",
}


def given(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are not empty."""
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}


def elastic(
    policy: FieldReader, restarts: FieldReader, max_replicas: int | None, filler: PlaceholderFiller
) -> dict[str, Any]:
    """Return the job's `elastic` fields. `max_replicas` comes from the replica specs."""
    findings = filler.findings
    if not policy.given:
        restarts.ignore("scaleUpSnoozeTimeInSeconds", "the job has no elasticPolicy")
        if max_replicas:
            findings.no_effect("spec.replicaSpecs[].maxReplicas", "the job has no elasticPolicy")
        return {}
    low, high = filler.number(policy, "minReplicas", 1), filler.number(policy, "maxReplicas", 1)
    if high and max_replicas and max_replicas != high:
        findings.no_effect("spec.replicaSpecs[].maxReplicas", f"elasticPolicy's {high} holds")
    high = high or max_replicas
    step, sizes = filler.number(policy, "replicaIncrementStep"), _sizes(policy, low, high, filler)
    if step and sizes:
        findings.no_effect(policy.where("replicaIncrementStep"), "replicaDiscreteValues holds")
    grace = filler.number(policy, "gracefulShutdownTimeoutInSeconds")
    return {
        "min_nodes": low,
        "max_nodes": high,
        "step": None if sizes else step or None,
        "sizes": sizes,
        "grace": None if grace is None else max(grace, 1),
        "stable_for": filler.number(restarts, "scaleUpSnoozeTimeInSeconds"),
    } | {ours: filler.number(policy, theirs) for theirs, ours in _WAITS.items()}


def _sizes(
    policy: FieldReader, low: int | None, high: int | None, filler: PlaceholderFiller
) -> list[int]:
    where, listed = policy.where("replicaDiscreteValues"), policy.take("replicaDiscreteValues")
    if isinstance(listed, str):  # a placeholder for the whole list
        listed = (filler.needed(listed, where) or "").strip("[]").replace(",", " ").split()
    sizes = sorted({size for one in listed or () if (size := filler.whole(str(one), where, 1))})
    within = [size for size in sizes if (low or size) <= size <= (high or size)]
    if within and (outside := [str(size) for size in sizes if size not in within]):
        filler.findings.no_effect(
            where, f"{', '.join(outside)} is outside minReplicas to maxReplicas"
        )
    return within or sizes


def first_size(replicas: int, policy: dict[str, Any], filler: PlaceholderFiller) -> int:
    """Return the allowed size at which a job with this many replicas starts."""
    low = policy["min_nodes"] or 1
    allowed: Sequence[int] = policy["sizes"] or range(
        low, min(policy["max_nodes"] or replicas, max(replicas, low)) + 1, policy["step"] or 1
    )
    if not allowed or replicas in allowed:
        return replicas
    size = next((size for size in reversed(allowed) if size < replicas), allowed[0])
    filler.findings.notes.append(
        f"replicas: elasticPolicy does not allow {replicas}, so the job starts at {size}."
    )
    return size


def recovery(
    policy: FieldReader, restarts: FieldReader, filler: PlaceholderFiller
) -> dict[str, Any]:
    """Return the job's `recovery` fields."""
    for key, why in _IGNORED.items():
        policy.ignore(key, why)
    for key, why in _IGNORED_FOR_RESTARTS.items():
        restarts.ignore(key, why)
    if _is_on(policy, "suspend", filler):
        filler.findings.obstacles.append(
            f"{policy.where('suspend')}: is true, and Regrow would start at once. Remove it."
        )
    return {
        "max_restarts": filler.number(policy, "jobMaxRetryCount"),
        "join_timeout": filler.number(policy, "startupDeadlineSeconds") or None,
    }


def _is_on(part: FieldReader, key: str, filler: PlaceholderFiller) -> bool:
    value = as_kubectl_reads(filler.text(part.text(key) or "false", part.where(key)))
    if not isinstance(value, bool):
        filler.findings.errors.append(f"{part.where(key)}: {value!r:.60} must be true or false.")
    return value is True


def log_rules(policy: FieldReader, filler: PlaceholderFiller) -> list[dict[str, Any]]:
    """Return the job's log rules, from `logMonitoringConfiguration`."""
    rules: list[dict[str, Any]] = []
    for number, part in enumerate(policy.parts("logMonitoringConfiguration"), 1):
        rule = given(_rule(part, filler))
        if "name" not in rule or any(other["name"] == rule["name"] for other in rules):
            rule["name"] = f"{rule.get('name', 'rule')}-{number}"
        if "pattern" not in rule:
            filler.findings.errors.append(f"{part.path}: needs a `logPattern`.")
        elif rule.keys() & {"start_within", "repeat_within", "operator", "fault_on_match"}:
            rules.append(rule)
        else:
            filler.findings.no_effect(part.path, "it has no time limit, threshold or faultOnMatch")
    return rules


def _rule(part: FieldReader, filler: PlaceholderFiller) -> dict[str, Any]:
    def text(key: str) -> str | None:
        filled, _ = filler.fill(written := part.text(key) or "")  # a pattern may have its own `$`
        hidden = filler.holds_a_secret(written, filled)
        return written if hidden else filled or None

    operator = text("operator")
    threshold = filler.needed(part.text("metricThreshold"), part.where("metricThreshold"))
    if operator and threshold is None:
        filler.findings.no_effect(part.where("operator"), "the rule has no metricThreshold")
    elif threshold is not None and not operator:
        filler.findings.no_effect(part.where("metricThreshold"), "the rule has no operator")
    measured = operator and threshold is not None
    return {
        "name": text("name"),
        "pattern": text("logPattern"),
        "start_within": filler.number(part, "expectedStartCutOffInSeconds") or None,
        "repeat_within": filler.number(part, "expectedRecurringFrequencyInSeconds") or None,
        "data_points": filler.number(part, "metricEvaluationDataPoints") or None,
        "stop_pattern": text("stopPattern"),
        "fault_on_match": _is_on(part, "faultOnMatch", filler) or None,
    } | ({"operator": operator, "threshold": threshold} if measured else {})
