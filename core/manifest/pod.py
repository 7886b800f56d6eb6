"""Reads a manifest's pod template, fills its placeholders and types its values."""

import re
from typing import Any, NamedTuple

from regrow.core.config.parsing import PlainScalar
from regrow.core.config.providers.kubernetes import as_kubectl_reads
from regrow.core.config.secret_detection import has_secret_name
from regrow.core.manifest.container_env import ContainerEnv
from regrow.core.manifest.findings import FieldReader
from regrow.core.manifest.placeholders import PlaceholderFiller, is_for_run_time
from regrow.core.manifest.script_secrets import find_script_secret

_ALWAYS_TEXT = (
    *("name", "key", "value", "values", "image", "path", "subPath", "claimName", "secretName"),
    *("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "namespace"),
)
_HYPERPOD_AGENT_KEYS = ("ports", "livenessProbe", "readinessProbe", "startupProbe")
_NAMES_A_SECRET = re.compile(r"secret(Key)?Ref\.|secretName$|imagePullSecrets|\.secret\.")
_COMMANDS = ("command", "args")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class Pod(NamedTuple):
    """A pod template, with its training container's command and variables taken out."""

    template: dict[str, Any]
    container: str | None
    command: list[str]
    variables: ContainerEnv


def read(template: FieldReader, filler: PlaceholderFiller) -> Pod | None:
    """Read a pod template. Return None after recording an error."""
    spec = template.part("spec")
    containers = spec.items("containers")
    if not containers or not all(isinstance(one, dict) for one in containers):
        filler.findings.errors.append(
            f"{spec.where('containers')}: needs a container, with an `image` and a `command`."
        )
        return None
    index = _training_container(containers)
    container = FieldReader(containers[index], f"containers[{index}]", filler.findings)
    variables = ContainerEnv(container, filler)
    command = [*container.items("command"), *container.items("args")]
    if not all(isinstance(word, str) for word in command):
        filler.findings.errors.append(
            f"{container.path}: each word of `command` and `args` must be text. Put quotes round "
            "one that is empty, or has ': ' or brackets in it."
        )
        return None
    filler.findings.unused += container.unread_inside()
    for key in _HYPERPOD_AGENT_KEYS:
        container.ignore(key, "it is for HyperPod's agent, which does not run")
    spec.ignore("restartPolicy", "Regrow replaces a pod that ends")
    own = container.rest()
    if not re.fullmatch(r"[^\s<>]+", str(own.get("image") or "")):
        filler.findings.obstacles.append(f"{container.where('image')}: names no image. Name one.")
    entries = [one | _source(one, filler) for one in variables.entries]
    others = [
        filled(one, f"containers[{at}]", filler) for at, one in enumerate(containers) if at != index
    ]
    own = filled(own, container.path, filler) | ({"env": entries} if entries else {})
    others.insert(index, own)
    metadata = template.part("metadata")
    for key in ("name", "namespace", "creationTimestamp"):
        metadata.ignore(key, "pods take theirs from the job")
    label_fields = {
        key: one for key in ("labels", "annotations") if (one := labels(metadata, key, filler))
    }
    result = {"metadata": label_fields} if label_fields else {}
    result["spec"] = filled(spec.rest(), spec.path, filler) | {"containers": others}
    filler.findings.unused += template.unread()
    return Pod(result, own.get("name"), list(map(str, command)), variables)


def _source(entry: dict[str, Any], filler: PlaceholderFiller) -> dict[str, Any]:
    if "valueFrom" not in entry:
        return {}
    return {"valueFrom": filled(entry["valueFrom"], f"env.{entry['name']}.valueFrom", filler)}


def _training_container(containers: list[dict[str, Any]]) -> int:
    lines = [f"{one.get('command')} {one.get('args')}" for one in containers]
    for pattern in (r"hyperpodrun|torchrun|torch\.distributed", r"\.py\b"):
        for index, line in enumerate(lines):
            if re.search(pattern, line):
                return index
    return 0


def labels(metadata: FieldReader, key: str, filler: PlaceholderFiller) -> dict[str, Any]:
    """Return the filled labels or annotations of a `metadata` section."""
    part = metadata.part(key)
    part.ignore(_LAST_APPLIED, "it is kubectl's own record")
    pairs = {name: value or "" for name, value in part.rest().items()}
    return dict(filled(pairs, part.path, filler, as_text=True))


def filled(value: Any, where: str, filler: PlaceholderFiller, *, as_text: bool = False) -> Any:
    """Fill every placeholder in a nested value, and type its scalars as kubectl would."""
    if isinstance(value, list):
        return [
            filled(item, f"{where}[{index}]", filler, as_text=as_text)
            for index, item in enumerate(value)
        ]
    if isinstance(value, dict):
        return _filled_mapping(value, where, filler, as_text=as_text)
    if value is None:
        return "" if as_text else None
    text = filler.text(value, where, public=bool(_NAMES_A_SECRET.search(where)))
    return as_kubectl_reads(text) if isinstance(value, PlainScalar) and not as_text else str(text)


def _filled_mapping(
    mapping: dict[str, Any], where: str, filler: PlaceholderFiller, *, as_text: bool
) -> dict[str, Any]:
    result = {}
    for key, value in mapping.items():
        inner = f"{where}.{key}"
        name = str(mapping.get("name")) if key == "value" else key if as_text else ""
        if (
            name
            and isinstance(value, str)
            and filler.secrets.is_secret(name, filler.fill(value)[0])
        ):
            value = filler.withhold(inner)
        if key in _COMMANDS and isinstance(value, list):
            result[key] = _other_command(value, mapping.get("env"), inner, filler)
        elif value is not None or as_text:
            text = as_text or key in _ALWAYS_TEXT
            result[filler.text(key, where)] = filled(value, inner, filler, as_text=text)
    return result


def _other_command(
    words: list[Any], env: object, where: str, filler: PlaceholderFiller
) -> list[str]:
    """Fill the command of a sidecar, init container or probe, which Kubernetes runs as is."""
    line = " ".join(map(str, words))
    own = (
        {str(one.get("name")) for one in env if isinstance(one, dict)}
        if isinstance(env, list)
        else set()
    )
    own |= set(re.findall(r"(?<![\w-])(\w+)=(?!\"?\$\{?\1\b)", line))
    own |= set(re.findall(r"\b(?:for|read(?: -r)?) (\w+)", line))
    texts = [
        filler.fill(str(word or ""), keep=lambda name: name in own or is_for_run_time(name))[0]
        for word in words
    ]
    pairs = re.findall(r"(?=(--[\w-]+ |\b\w+=)['\"]?([^\s'\"$-][^\s'\"]*))", " ".join(texts))
    found = [filler.secrets.is_secret(key, value) for key, value in pairs if has_secret_name(key)]
    span = find_script_secret(" ".join(texts), filler.secrets)
    if any(found) or span or filler.holds_a_secret(line, " ".join(texts)):
        return [filler.withhold(where)]
    return texts
