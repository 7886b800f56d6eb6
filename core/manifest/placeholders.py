"""Fills `$NAME` and `${NAME}` placeholders from the environment, as envsubst would."""

import re
from collections.abc import Callable, Mapping

from regrow.core.common.units import whole_number
from regrow.core.config.providers.kubernetes import as_kubectl_reads
from regrow.core.config.secret_detection import HIDDEN, SecretRegistry
from regrow.core.manifest.findings import FieldReader, TranslationFindings

REFERENCE = re.compile(
    r"\$\$|\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)(?::?-(?P<default>[^{}$`'\"]*))?\}",
    re.ASCII,
)
# HyperPod's operator sets these in each pod. Beside each is its name in Regrow's workers.
OPERATOR_VARIABLES = {
    "NNODES": "GROUP_WORLD_SIZE",
    "NPROC_PER_NODE": "LOCAL_WORLD_SIZE",
    "NODE_RANK": "GROUP_RANK",
    "PET_NNODES": "GROUP_WORLD_SIZE",
    "PET_NPROC_PER_NODE": "LOCAL_WORLD_SIZE",
    "PET_NODE_RANK": "GROUP_RANK",
    "PET_MASTER_ADDR": "MASTER_ADDR",
    "PET_MASTER_PORT": "MASTER_PORT",
}
WORKER_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)
_POD_VARIABLE = re.compile(
    r"HOME|HOSTNAME|PATH|PYTHONPATH|(LD_)?LIBRARY_PATH|LD_PRELOAD|CPATH|PWD|OLDPWD|TMPDIR|SHELL|_"
    r"|VIRTUAL_ENV|CONDA_PREFIX|CUDA_HOME|(CUDA|NVIDIA)_VISIBLE_DEVICES|KUBERNETES_(SERVICE|PORT).*"
    r"|RANDOM|SECONDS|LINENO|IFS|E?UID|PPID|BASH\w*|PIPESTATUS|OPTARG|OPTIND|REPLY|SHLVL"
)


def name_in(reference: re.Match[str]) -> str:
    """Return the variable that a match of `REFERENCE` names, or "" for `$$`."""
    return reference["bare"] or reference["braced"] or ""


def names_in(text: str) -> list[str]:
    """Return the variables that a text's placeholders name."""
    return list(dict.fromkeys(filter(None, map(name_in, REFERENCE.finditer(text)))))


def is_for_run_time(name: str) -> bool:
    """Return whether only a pod can know a variable, whatever this machine has under its name."""
    return bool(
        name in OPERATOR_VARIABLES
        or WORKER_VARIABLE.fullmatch(name)
        or _POD_VARIABLE.fullmatch(name)
    )


def not_set(names: list[str]) -> str:
    """Return a phrase such as "A and B are not set"."""
    *first, last = names
    return f"{', '.join(first)} and {last} are not set" if first else f"{last} is not set"


class PlaceholderFiller:
    """Fills a manifest's values from the environment, and reports unset variables and secrets."""

    def __init__(self, environment: Mapping[str, str], findings: TranslationFindings) -> None:
        self.environment, self.findings, self.secrets = environment, findings, SecretRegistry()

    def value(self, reference: re.Match[str]) -> str | None:
        """Return a placeholder's value or default, or None."""
        value, default = self.environment.get(name_in(reference)), reference["default"]
        return value if value or default is None else default

    def fill(
        self, text: str, keep: Callable[[str], bool] = lambda _: False
    ) -> tuple[str, list[str]]:
        """Return the filled text and the unset names, whose placeholders stay as they are."""
        missing = []

        def filled(reference: re.Match[str]) -> str:
            if not (name := name_in(reference)) or keep(name):
                return reference[0]
            if (value := self.value(reference)) is None:
                missing.append(name)
                return reference[0]
            return value

        return REFERENCE.sub(filled, text), list(dict.fromkeys(missing))

    def text(self, text: str, where: str, *, public: bool = False) -> str:
        """Fill a value. With a placeholder left in it, the job can be shown but not run."""
        filled, missing = self.fill(text)
        if missing:
            self.findings.obstacles.append(f"{where}: {not_set(missing)}. Export a value.")
        return filled if public or not self.holds_a_secret(text, filled) else self.withhold(where)

    def withhold(self, where: str) -> str:
        """Report a secret that would go into a pod's spec, and return its mask."""
        self.findings.obstacles.append(
            f"{where}: holds a secret, which must not go into a pod's spec. Put it in a "
            "Kubernetes Secret, and name that with `secretKeyRef`."
        )
        return HIDDEN

    def needed(self, text: str | None, where: str) -> str | None:
        """Fill a value that the job cannot do without. An unset variable is an error."""
        if text is None:
            return None
        filled, missing = self.fill(text)
        missing += [name for name in names_in(text) if not filled.strip()]
        if missing:
            example = " ".join(f"{name}=2" for name in missing)
            self.findings.errors.append(
                f"{where}: {not_set(missing)}, and this number depends on it. "
                f"Export a value, as in `export {example}`."
            )
            return None
        return HIDDEN if self.holds_a_secret(text, filled) else filled.strip()

    def number(self, part: FieldReader, key: str, least: int = 0) -> int | None:
        """Take a field, and fill it as a whole number."""
        return self.whole(part.text(key), part.where(key), least)

    def whole(self, text: str | None, where: str, least: int = 0) -> int | None:
        """Fill a text as a whole number, or record an error and return None."""
        if (filled := self.needed(text, where)) is None:
            return None
        number, octal = whole_number(filled), as_kubectl_reads(filled)
        if number is None or not least <= number < 2**31:
            rule = f"must be a whole number, at least {least}, in plain digits"
        elif isinstance(octal, int) and octal != number:
            rule = f"is octal to kubectl, which reads it as {octal}. Remove the first 0"
        else:
            return number
        source = "" if filled == text else f", from {text:.60},"
        self.findings.errors.append(f"{where}: {filled!r:.60}{source} {rule}.")
        return None

    def holds_a_secret(self, text: str, filled: str) -> bool:
        """Return whether `text`, once filled, has a secret in it."""
        used = [(name_in(one), self.value(one) or "") for one in REFERENCE.finditer(text)]
        found = [self.secrets.is_secret(name, value) for name, value in used if value in filled]
        return any(found) or bool(self.secrets.found_in(filled))
