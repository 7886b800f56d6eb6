"""The `provider` section of a job whose nodes are pods."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from regrow.core.common.fields import LocalPath, Text
from regrow.core.common.units import Seconds
from regrow.core.config.providers.base import ProviderTraits, RemoteSpec, like

Json = dict[str, Any]
OWN_PREFIX = "regrow/"


def _check_key(key: str) -> str:
    if key.startswith(OWN_PREFIX):
        raise ValueError(f"is reserved, as is every key that starts with `{OWN_PREFIX}`")
    return key


_Labels = dict[Annotated[Text, AfterValidator(_check_key)], Text]
_ClassName = Annotated[str, like(r"[a-z0-9][a-z0-9.-]*", "high-priority")]


class KubernetesSpec(RemoteSpec):
    """Each node is a pod, made from the user's template."""

    traits = ProviderTraits(code="in_image", private_mounts=True, joins_before_launch=True)
    plugin_module = "regrow.infra.providers.kubernetes.plugin"
    pool_node_module = "regrow.infra.providers.kubernetes.node"
    file_keys = ("template_file",)

    kind: Literal["kubernetes"] = "kubernetes"
    status_interval: Seconds = 1.0  # it reads the informers' caches, and calls nothing
    context: Text | None = None
    namespace: Annotated[str, like(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", "my-team")] | None = None
    template: Json | None = None
    template_file: LocalPath | None = None
    container: Text | None = None
    labels: _Labels = {}
    annotations: _Labels = {}
    priority_class: _ClassName | None = None
    low_priority_class: _ClassName | None = None
    low_priority_labels: _Labels = {}
    repair: Literal["auto", "exclude"] = "auto"

    @property
    def scope(self) -> tuple[object, ...]:
        return self.kind, self.context, self.namespace

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.template is None and not self.template_file:
            raise ValueError(
                "needs a pod `template`, such as {spec: {containers: [{name: main, image: "
                "IMAGE}]}}, or a `template_file` that holds one"
            )
        if self.template is not None:
            if self.template_file:
                raise ValueError("has both `template` and `template_file`. Keep one")
            agent_container(self.template, self.container)
        return self


def agent_container(template: Json, name: str | None) -> Json:
    """Return the container that runs the agent. The API server validates the rest of a template."""
    spec = template.get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    if not (isinstance(containers, list) and containers) or not all(
        isinstance(one, dict) for one in containers
    ):
        raise ValueError("needs a list of containers at `spec.containers` in its pod template")
    for container in containers:
        if name in (None, container.get("name")):
            return container  # type: ignore[no-any-return]
    names = ", ".join(str(one.get("name")) for one in containers)
    raise ValueError(f"has no container {name!r} in its pod template. Name one of: {names}")


_YAML_KEYWORDS: dict[str, bool | None] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"], True),
    **dict.fromkeys(["false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"], False),
}


def as_kubectl_reads(plain: str) -> object:
    """Parse an unquoted scalar as kubectl does: as YAML 1.1, in which 0644 is octal."""
    if plain in _YAML_KEYWORDS:
        return _YAML_KEYWORDS[plain]
    if re.fullmatch(r"0o?[0-7]{1,20}", plain):
        return int(plain, 8)
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]{0,18})", plain):
        return int(plain)
    if re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?", plain):
        return float(plain)
    return plain
