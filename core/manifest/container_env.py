"""Reads the training container's `env`."""

import re
from typing import Any

from regrow.core.config.secret_detection import has_secret_name, is_vocabulary_token
from regrow.core.manifest import expansion, shell
from regrow.core.manifest.findings import FieldReader
from regrow.core.manifest.placeholders import (
    OPERATOR_VARIABLES,
    REFERENCE,
    WORKER_VARIABLE,
    PlaceholderFiller,
    is_for_run_time,
    name_in,
    names_in,
    not_set,
)

# Kubernetes's own way to name a variable of the container. `$$` stands for one `$`.
KUBERNETES_REFERENCE = re.compile(r"\$\$|\$\((?P<name>[A-Za-z_][\w.-]*)\)")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class ContainerEnv:
    """A container's variables, sorted into plain values, secrets and what only a pod knows."""

    def __init__(self, container: FieldReader, filler: PlaceholderFiller) -> None:
        self._filler, self._secrets, self._findings = filler, filler.secrets, filler.findings
        self.names: set[str] = set()
        self.plain: dict[str, str] = {}
        self.exports: list[str] = []  # those that build on the image's, such as PATH
        self.entries: list[dict[str, Any]] = []  # what stays in the pod's spec
        self._sourced: set[str] = set()
        for entry in container.parts("env"):
            self._add(entry)

    def known(self) -> dict[str, str]:
        """Return every variable whose value is known here, secrets included."""
        secrets = {name: value for name, value in self._secrets.for_workers.items() if value}
        return self.plain | secrets

    def expand(self, reference: re.Match[str]) -> str:
        """Return what Kubernetes would put for `$(NAME)`, deferred if only a pod knows it."""
        if not (name := reference["name"]):
            return "$"
        if name in self.plain:
            return self.plain[name]
        theirs = name in self.names or name in OPERATOR_VARIABLES or WORKER_VARIABLE.fullmatch(name)
        return expansion.defer(f"${name}") if theirs else reference[0]

    def _add(self, entry: FieldReader) -> None:
        name, value, source = entry.text("name"), entry.text("value"), entry.take("valueFrom")
        if not name:
            self._findings.errors.append(f"{entry.path}: needs a `name`.")
            return
        where = f"env.{name.partition('=')[0]}"
        if WORKER_VARIABLE.fullmatch(name):
            self._findings.no_effect(where, "Regrow sets it for each worker")
            return
        filled = self._filled(value or "")  # which may build on an earlier entry of its name
        self.plain.pop(name, None)
        self.entries = [one for one in self.entries if one["name"] != name]
        if source is not None:
            self.entries.append({"name": str(name), "valueFrom": source})
            self._sourced.add(name)
        else:
            self._add_value(str(name), *filled, where)
        self.names.add(name)

    def _add_value(
        self, name: str, value: str, missing: list[str], secret: bool, where: str
    ) -> None:
        to_fill_in = re.fullmatch(r"<.*>", value) and not is_vocabulary_token(name, value)
        unknown = bool(missing or expansion.deferred_in(value) or to_fill_in)
        if secret or (not unknown and self._secrets.is_secret(name, value)):
            self._add_secret(name, None if unknown else value, missing, where)
        elif has_secret_name(name) and unknown and not expansion.deferred_in(value):
            self._add_secret(name, None, missing, where)
        elif any(source[1:] not in self._sourced for source in expansion.deferred_in(value)):
            self.exports.append(f"export {name}={expansion.for_shell(value)}")
        else:
            self.entries.append({"name": name, "value": _for_kubernetes(value)})
            if missing:
                self._findings.notes.append(f"{where}: {not_set(missing)}, so it stays as written.")
            if _NAME.fullmatch(name) and not expansion.deferred_in(value):
                self.plain[name] = value

    def _add_secret(self, name: str, value: str | None, missing: list[str], where: str) -> None:
        if not _NAME.fullmatch(name):
            self._findings.errors.append(
                f"{where}: holds a secret, so its name may have only letters, digits and '_'."
            )
            return
        self._secrets.for_workers[name] = value
        if missing and missing != [name]:
            self._findings.notes.append(f"{where}: {not_set(missing)}, so {name} must be.")

    def _filled(self, written: str) -> tuple[str, list[str], bool]:
        known, missing, used = self.known(), [], []

        def filled(reference: re.Match[str]) -> str:
            name = reference["name"] or name_in(reference)
            if name in known:
                used.append(name in self._secrets.for_workers)
                return known[name]
            if reference["name"] or not name:
                return self.expand(reference)
            if name in self._sourced or (is_for_run_time(name) and name not in OPERATOR_VARIABLES):
                return expansion.defer(f"${name}")
            if (value := self._filler.value(reference)) is None:
                missing.append(name)
                return reference[0]
            used.append(self._secrets.is_secret(name, value))
            return value

        value = re.sub(f"{KUBERNETES_REFERENCE.pattern}|{REFERENCE.pattern}", filled, written)
        shell.check_length(len(value))
        awaited = [name for name in names_in(written) if name in missing and has_secret_name(name)]
        return value, missing, any(used) or bool(awaited)


def _for_kubernetes(value: str) -> str:
    return "".join(
        re.sub(r"\$(?=\$)|(?<=\$)\$", "$$", text)
        + "".join(f"$({source[1:]})" for source in expansion.deferred_in(after))
        for text, after in expansion.split_at_deferred(value)
    )
