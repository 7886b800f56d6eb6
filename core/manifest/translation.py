"""Translates a manifest's Kubernetes objects into the fields of one job."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from regrow.core.common.errors import BadInput
from regrow.core.config.secret_detection import SecretRegistry, has_secret_name
from regrow.core.config.spec import name_from_stem
from regrow.core.manifest import container_command, expansion, pod, policies, replica_groups, shell
from regrow.core.manifest.documents import KIND, is_job
from regrow.core.manifest.findings import FieldReader, TranslationFindings
from regrow.core.manifest.placeholders import PlaceholderFiller, is_for_run_time, names_in, not_set
from regrow.core.manifest.policies import given

_SERVER_SET_KEYS = (
    *("uid", "resourceVersion", "generation", "creationTimestamp"),
    *("managedFields", "finalizers", "ownerReferences"),
)
# For errors that are found in the translated job.
_MANIFEST_NAMES = {
    r"^health\.log_rules\.(\d+)": r"spec.runPolicy.logMonitoringConfiguration[\1]",
    r"\]\.pattern\b": "].logPattern",
    r"\.stop_pattern\b": ".stopPattern",
    r"\]\.threshold\b": "].metricThreshold",
    r"`threshold`": "`metricThreshold`",
    r"`pattern`": "`logPattern`",
    r"^elastic\b": "spec.elasticPolicy",
    r"`elastic`": "elasticPolicy",
    r"\bmin_nodes\b": "minReplicas",
    r"\bmax_nodes\b": "maxReplicas",
    r"\.step\b": ".replicaIncrementStep",
    r"`sizes`": "replicaDiscreteValues",
    r"^provider\.(?=namespace|labels|annotations)": "metadata.",
}


class Translation(NamedTuple):
    """A manifest's job fields, with the findings and secrets met on the way."""

    fields: dict[str, Any]
    findings: TranslationFindings
    secrets: SecretRegistry


def with_manifest_names(problem: str) -> str:
    """Rewrite a job file's error message with the manifest's field names."""
    for ours, theirs in _MANIFEST_NAMES.items():
        problem = re.sub(ours, theirs, problem)
    return problem


def translate(
    objects: list[dict[str, Any]], environment: Mapping[str, str], overrides: Mapping[str, Any]
) -> Translation:
    """Translate the manifest's job. `overrides` come from the command line; `name` picks a job."""
    filler = PlaceholderFiller(environment, findings := TranslationFindings())
    fields: dict[str, Any] = {}
    if job := _choose(objects, overrides.get("name"), filler):
        root = FieldReader(job, "", findings)
        try:
            fields = _fields(root, overrides, filler)
        except (BadInput, shell.ShellSyntaxError) as error:
            findings.errors.append(f"A container's command or variable: {error}.")
            return Translation({}, findings, filler.secrets)
        except (TimeoutError, RecursionError):
            findings.errors.append("command: nests quotes or brackets too deeply. Simplify it.")
            return Translation({}, findings, filler.secrets)
        findings.unused += root.unread()
        # A value may have been read before it was known to be a secret.
        fields = {key: _without_secrets(value, key, filler) for key, value in fields.items()}
        fields["secrets"] = list(filler.secrets.for_workers)
    return Translation(given(fields), findings, filler.secrets)


def _name(one: dict[str, Any], filler: PlaceholderFiller) -> str:
    metadata = one.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not isinstance(name, str):
        return "with no name"
    filled, _ = filler.fill(name, keep=has_secret_name)
    return filled


def _choose(
    objects: list[dict[str, Any]], wanted: object, filler: PlaceholderFiller
) -> dict[str, Any] | None:
    jobs, findings = list(filter(is_job, objects)), filler.findings
    if not jobs:
        kinds = ", ".join(dict.fromkeys(f"{one.get('kind')!s:.60}" for one in objects))
        findings.errors.append(f"kind: the file holds {kinds}, and Regrow reads only a {KIND}.")
        return None
    names = [_name(job, filler) for job in jobs]
    chosen = jobs[names.index(wanted)] if wanted in names else jobs[0]
    if len(jobs) > 1 and wanted not in names:
        problem = f"The file has {len(jobs)} jobs: {', '.join(names)}. Choose one with --name."
        (findings.errors if wanted else findings.obstacles).append(problem)
    for one in objects:
        if one is not chosen:
            why = "it is another job" if is_job(one) else "it is not applied. Use `kubectl apply`"
            findings.no_effect(f"{one.get('kind')!s:.60} {_name(one, filler):.80}", why)
    return chosen


def _fields(
    root: FieldReader, overrides: Mapping[str, Any], filler: PlaceholderFiller
) -> dict[str, Any]:
    for key in ("apiVersion", "kind"):
        root.take(key)
    root.ignore("status", "it is the operator's record")
    metadata, spec = root.part("metadata"), root.part("spec")
    if not (parts := spec.parts("replicaSpecs")):
        filler.findings.errors.append("spec.replicaSpecs: needs an entry, with a pod `template`.")
        return {}
    entries = replica_groups.read(parts, overrides, filler)
    found = replica_groups.common_pod(entries, filler)
    launch = container_command.read(found.command, filler, found.variables) if found else None
    flags = launch.flags if launch else {}
    run_policy = spec.part("runPolicy")
    restarts = run_policy.part("restartPolicy")
    elastic = policies.elastic(
        spec.part("elasticPolicy"), restarts, replica_groups.largest(entries), filler
    )
    replicas = replica_groups.total([one.replicas for one in entries])
    nodes = overrides.get("nodes") or _nodes(replicas, flags, elastic, filler)
    procs = _procs(spec, flags, overrides.get("procs_per_node"), filler)
    recovery = policies.recovery(run_policy, restarts, filler)
    recovery["max_restarts"] = _manifest_or_flag(
        recovery["max_restarts"], "max_restarts", flags, filler
    )
    fields = {
        "name": _job_name(metadata, overrides, filler),
        "nodes": nodes,
        "procs_per_node": procs,
        "spares": replica_groups.total([one.spares for one in entries]),
        "elastic": given(elastic),
        "recovery": given(recovery),
        "health": given({"log_rules": policies.log_rules(run_policy, filler)}),
        "provider": _provider(metadata, found, filler)
        | given(replica_groups.low_priority(entries, elastic, filler)),
    }
    if found and launch:
        sizes = {"NNODES": nodes} | ({"NPROC_PER_NODE": procs} if str(procs).isdecimal() else {})
        fields |= container_command.fields(
            launch, found.variables, filler, sizes, elastic=bool(elastic)
        )
    return fields


def _job_name(
    metadata: FieldReader, overrides: Mapping[str, Any], filler: PlaceholderFiller
) -> str | None:
    name, stem = metadata.text("name"), metadata.text("generateName")
    if "name" in overrides or not (written := name or stem):
        return None
    filled = filler.text(written, metadata.where("name"))
    if (fit := name_from_stem(filled)) != filled and name and not names_in(filled):
        filler.findings.notes.append(f"metadata.name: the job is named {fit}.")
    return fit


def _provider(
    metadata: FieldReader, found: pod.Pod | None, filler: PlaceholderFiller
) -> dict[str, Any]:
    for key in _SERVER_SET_KEYS:
        metadata.ignore(key, "it belongs to the object in the cluster")
    namespace = filler.text(metadata.text("namespace") or "", metadata.where("namespace"))
    if re.search(r"<.*>|`.*`|XXX", namespace):  # as guides mark what the reader must choose
        filler.findings.obstacles.append(f"metadata.namespace: fill in {namespace:.60}.")
        namespace = ""
    return given(
        {
            "kind": "kubernetes",
            "namespace": None if names_in(namespace) else str(namespace) or None,
            "template": found and found.template,
            "container": found and found.container,
            "labels": pod.labels(metadata, "labels", filler),
            "annotations": pod.labels(metadata, "annotations", filler),
        }
    )


def _manifest_or_flag(
    number: int | None, flag: str, flags: Mapping[str, str], filler: PlaceholderFiller
) -> int | None:
    """Return the manifest's number, or else that of the launcher's flag."""
    if (value := flags.get(flag)) is None:
        return number
    where, text = f"command, --{flag.replace('_', '-')}", expansion.readable(value)
    if number is not None:
        if not names_in(text) and text != str(number):
            filler.findings.no_effect(where, f"the job has {number}, and not {text:.40}")
        return number
    if re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9})?", text):
        return int(text.partition(":")[0])
    missing = [name for name in names_in(text) if not is_for_run_time(name)]
    if default := re.fullmatch(r"\$\{\w+:?-([0-9]{1,9})\}", text):
        return int(default[1])
    if missing and not any(missing[0] in error for error in filler.findings.errors):
        filler.findings.errors.append(
            f"{where}: {not_set(missing)} here, and this number depends on it. Export a value, "
            "or give the number in the manifest's `spec`."
        )
    elif not names_in(text) and text not in ("auto", "gpu"):
        filler.findings.no_effect(where, f"{text:.40} is no number, so the default holds")
    return None


def _nodes(
    replicas: int | None,
    flags: Mapping[str, str],
    elastic: dict[str, Any],
    filler: PlaceholderFiller,
) -> int:
    nodes = _manifest_or_flag(replicas, "nnodes", flags, filler)
    if not elastic:
        return nodes or 1
    smallest = elastic["sizes"][0] if elastic["sizes"] else elastic["min_nodes"] or 1
    return policies.first_size(nodes or smallest, elastic, filler)


def _procs(
    spec: FieldReader, flags: Mapping[str, str], override: Any, filler: PlaceholderFiller
) -> Any:
    where, written = spec.where("nprocPerNode"), spec.text("nprocPerNode")
    if override is not None:
        return override
    text = filler.fill(written or "auto")[0].strip().lower()
    number = None if text in ("auto", "gpu", "cpu") else filler.whole(written, where, 1)
    number = _manifest_or_flag(number, "nproc_per_node", flags, filler)
    if text == "cpu" and number is None:
        filler.findings.no_effect(where, "a node gets one worker per GPU, or 1. Give a number")
    return "auto" if number is None else number


def _without_secrets(value: Any, where: str, filler: PlaceholderFiller) -> Any:
    if isinstance(value, dict):
        return {
            _without_secrets(key, where, filler): _without_secrets(item, f"{where}.{key}", filler)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, where, filler) for item in value]
    if not isinstance(value, str):
        return value
    if re.search("[\ud800-\udfff]", value):
        filler.findings.errors.append(
            f"{where}: is filled with bytes that are not UTF-8. Fix them."
        )
    return filler.withhold(where) if filler.secrets.found_in(value) else str(value)
