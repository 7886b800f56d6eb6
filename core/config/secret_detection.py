"""Recognises secrets by their names and shapes, in a job's `env` and in manifests."""

import re

from regrow.core.common.text import Redactor

HIDDEN = "***"
_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(^|_)(PASS|PAT|AUTH|DSN|WEBHOOK(_URL)?)"
    r"|(API|APP|ACCESS|ACCOUNT|SECRET|PRIVATE|LICENSE|AUTH|ENCRYPTION|SIGNING|SSH|WANDB|OPENAI|HF)"
    r"_?KEY(_ID)?|_PWD)(_?\d+|_VALUE|_B64|_BASE64|_READ|_WRITE)?$"
)
# A language model's tokens are no secrets, and nor is the name of a Secret.
_HARMLESS_NAME = re.compile(
    r"(^|_)(BOS|EOS|EOD|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|PER|MAX|MIN|NUM|NEXT"
    r"|PLACEHOLDER|INITIALIZER|MLM|RESPONSE|INSTRUCTION)_?TOKEN|PULL_SECRET$"
    r"|(FORWARD|BACKWARD|SINGLE|NUM)_PASS$"
)
_TOKEN_OF_A_SERVICE = re.compile(
    r"^TOKEN|(HF|HUB|FACE|API|AUTH|ACCESS|BEARER|SESSION|REFRESH|SECRET|SECURITY|GIT|GITLAB|GH"
    r"|WANDB|MLFLOW|TRACKING|SLACK|VAULT)_?TOKEN"
)
_IN_BRACKETS = re.compile(r"(?s)\s*[<\[].*[>\]]\D*")
_A_WORD = re.compile(r"(?is)(?!.*(secret|pass|token|key))(\D{1,15}|\d{1,6})")
_HARMLESS_VALUE = re.compile(
    r"(?i:|true|false|yes|no|none|null)|0|1|\*+|(/[\w.-]+)*/[\w-]*\.\w+|(/[a-z0-9_.-]+){2,}"
)
_SECRET_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_[A-Za-z0-9]{20,}"
    r"|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abp]-[\w-]{20,}|sk-(?:\w+-)*\w{32,}[\w-]*)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|wandb_v1_\w{20,}"
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----)"
)
_IN_A_URL = re.compile(r"://[^\s/:@]*:([^\s/@$]+)@")
# Shorter text may turn up anywhere by chance.
_MIN_SECRET_LENGTH = 8


def variable_for(key: str) -> str:
    """Turn a key such as `--hf-token` or `+wandb.apiKey` into a variable's name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)
    return re.sub(r"[^A-Za-z0-9]+", "_", spaced).strip("_").upper()


def has_secret_name(key: str) -> bool:
    """Return whether a variable, flag or key is named like a secret."""
    name = variable_for(key)
    return bool(_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def is_vocabulary_token(key: str, value: str) -> bool:
    """Return whether a value is a tokenizer's token, as in `--fill_token '[FILL]'`.

    In a variable, a plain word is more likely a weak secret.
    """
    name = variable_for(key)
    if not name.endswith("TOKEN") or _TOKEN_OF_A_SERVICE.search(name):
        return False
    return bool(_IN_BRACKETS.fullmatch(value) or (not key.isupper() and _A_WORD.fullmatch(value)))


class SecretRegistry:
    """The secrets found so far, and the variables through which workers get them."""

    def __init__(self) -> None:
        self.for_workers: dict[str, str | None] = {}  # None if the environment must have it
        self._seen: set[str] = set()

    def is_secret(self, key: str, value: str) -> bool:
        """Return whether a value is or holds a secret. If so, it is never shown again."""
        harmless = _HARMLESS_VALUE.fullmatch(value) or is_vocabulary_token(key, value)
        if has_secret_name(key) and not harmless:
            self._seen.add(value)
            return True
        return bool(self.found_in(value))

    def found_in(self, text: str) -> list[str]:
        """Return the secrets in a text, longest first."""
        self._seen.update(_SECRET_SHAPE.findall(text), found := _IN_A_URL.findall(text))
        found += [one for one in self._seen if len(one) >= _MIN_SECRET_LENGTH and one in text]
        return sorted(set(found), key=lambda one: (-len(one), one))

    def name_of(self, value: str, wanted: str = "MANIFEST_SECRET") -> str:
        """Return the variable through which workers get a secret, adding one if need be."""
        self._seen.add(value)
        for name, known in self.for_workers.items():
            if known == value:
                return name
        name, number = wanted, 1
        while name in self.for_workers:
            name = f"{wanted}_{(number := number + 1)}"
        self.for_workers[name] = value
        return name

    def redact(self, text: str) -> str:
        """Mask the secrets in a text."""
        return Redactor(self.found_in(text))(text)
