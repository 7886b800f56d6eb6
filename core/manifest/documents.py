"""Parses a manifest's text into Kubernetes objects, with their placeholders still in them."""

import re
from collections.abc import Iterator
from typing import Any

from regrow.core.common.errors import BadInput
from regrow.core.config.parsing import PlainScalar, yaml_documents
from regrow.core.config.providers.kubernetes import as_kubectl_reads

KIND = "HyperPodPyTorchJob"
_SURELY_ONE = re.compile(rf"(?im)^apiVersion:|\bkind\W{{1,9}}{KIND}")
# Inside [ ] or { }, `${NAME}` is not YAML until it is filled, so its braces are hidden.
_BRACED = re.compile(r"\$\{(\w+(?::?-[^{}\s]*)?)\}")
_BRACES = str.maketrans("\ue000\ue001", "{}")


def is_job(document: dict[str, Any]) -> bool:
    """Return whether a Kubernetes object is a HyperPodPyTorchJob."""
    return str(document.get("kind")).lower() == KIND.lower()


def read(text: str, source: str) -> list[dict[str, Any]]:
    """Return the file's Kubernetes objects, or an empty list if it is not a manifest."""
    if "apiVersion" not in text and KIND.lower() not in text.lower():
        return []
    try:
        documents = yaml_documents(_BRACED.sub("$\ue000\\1\ue001", text), source)
    except BadInput:
        if _SURELY_ONE.search(text):
            raise
        return []
    objects = list(_objects(_restored(documents)))
    return objects if any("apiVersion" in one or is_job(one) for one in objects) else []


def _restored(value: Any) -> Any:
    """Restore hidden braces. A plain scalar stays untyped until its placeholders are filled."""
    if isinstance(value, list):
        return list(map(_restored, value))
    if isinstance(value, dict):
        return {key.translate(_BRACES): _restored(item) for key, item in value.items()}
    text = value.translate(_BRACES)
    if not isinstance(value, PlainScalar):
        return text
    return None if as_kubectl_reads(text) is None else PlainScalar(text)


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, dict):
            listed = str(document.get("kind")).endswith("List")
            items = document.get("items")
            yield from _objects(items) if listed and isinstance(items, list) else [document]
