"""Decides which of the variables under a job's `env` are secrets."""

import re
from collections.abc import Container, Mapping

from regrow.core.config.secret_detection import SecretRegistry, is_vocabulary_token, variable_for

# Under a name such as FIRST_PASS or GOOGLE_APPLICATION_CREDENTIALS: a count, or the key's file.
_SETTING = re.compile(r"\s*|-?\d{1,3}|(?i:on|off|auto)|[~\w./-]+\.(json|ya?ml|toml|txt|pem|key)")
_RANDOM_KEY = re.compile(r"(?=.*\d)[A-Za-z0-9+]{32}[A-Za-z0-9+/]*=*|[A-Za-z0-9+/]{32,}=+")
_LOGIN = re.compile(r"(PASSWORD|PASSWD|SECRET|API_?KEY|(HF|HUB|API|AUTH|ACCESS)_?TOKEN)_(\w+)$")
_ABOUT_A_SECRET = re.compile(
    r"FILE|PATH|DIR|NAME|ID|ARN|UR[IL]|ENV|VAR|TYPE|MODE|HEADER|LEN|REGION|TTL|TIME|EXPIR|PROVIDER"
)
_CREDENTIAL = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s/]{8,}")


def secrets_among(env: Mapping[str, str], listed: Container[str] = ()) -> dict[str, str]:
    """Return the variables that are secrets by name or shape, or that hold another's secret."""
    known = SecretRegistry()

    def is_secret(name: str, value: str) -> bool:
        if name in listed or _is_key(name, value):
            known.name_of(value)
            return bool(value.strip())
        return not _is_setting(name, value) and known.is_secret(name, value)

    found = {name for name, value in env.items() if is_secret(name, value)}
    return {name: value for name, value in env.items() if name in found or known.found_in(value)}


def _is_setting(name: str, value: str) -> bool:
    token_id = value.isdigit() and is_vocabulary_token(name.lower(), value)
    return token_id or bool(_SETTING.fullmatch(value))


def _is_key(name: str, value: str) -> bool:
    """Judge by the value too where the name leaves doubt, as with AZURE_STORAGE_KEY."""
    name = variable_for(name)
    if login := _LOGIN.search(name):
        return not _ABOUT_A_SECRET.search(login[3]) and bool(_CREDENTIAL.fullmatch(value))
    return name.endswith("_KEY") and bool(_RANDOM_KEY.fullmatch(value))
