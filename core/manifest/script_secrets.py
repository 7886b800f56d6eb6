"""Finds secrets by their position in a shell script, as after `wandb login` or `curl -u`."""

import re

from regrow.core.config.secret_detection import SecretRegistry, has_secret_name
from regrow.core.manifest import shell

_VALUE = r"""\\?['"]?(?P<value>[^\s'"$`\\;&|<>(){},-][^\s'"$`\\;&|<>(){},]*)(?![^\s'"\\;&|>)},])"""
_GAP = r"(?:[ \t]|\\\n)+"
_SAME_COMMAND = r"(?:\\\n|[^\n;&|]){0,300}?"
# In a pattern with no `key` group, the value is certainly a secret.
_SECRET_POSITIONS = [
    re.compile(before + _VALUE)
    for before in (
        rf"\b(?:configure|config)(?:{_GAP}(?:set|--[\w-]+))*{_GAP}(?P<key>[\w./:-]+){_GAP}",
        rf"\bwandb{_GAP}login(?:{_GAP}(?:--host{_GAP}\S+|--(?!host\s)\S+))*{_GAP}",
        r"\bwandb\.login\((?:key *= *)?(?=\\?['\"])",
        rf"\b(?:(?:docker|podman|oras|az|registry) +login\b{_SAME_COMMAND}|sshpass)\s-p{_GAP}",
        rf"\bcurl\b{_SAME_COMMAND}\s(?:-u|--user){_GAP}['\"]?(?:\$\{{\w+\}}|[^\s:{{]*):",
        r"(?i:\bAuthorization: *(?:Basic|Token) +)",
        rf"\b(?:echo|printf){_GAP}(?=\S+ *\|{_SAME_COMMAND}--(?:password-stdin|with-token))",
        # In a file that the script writes. With no digit, it may be a message.
        r"(?<![\w{.:/-])(?P<key>[\w.-]+)\\?['\"]? *[=:] *(?=[^\s\d]{0,200}+\d)(?=\S{8})",
        r"(?m:^[ \t]*(?:export +)?(?P<key>\w+) *= *)(?=\S{8})",
    )
]


def find_script_secret(script: str, secrets: SecretRegistry) -> tuple[int, int] | None:
    """Return the span of the first such secret in a script, and register all of them."""
    shell.check_length(len(script), 2 * shell.MAX_LENGTH)
    spans = [
        found.span("value")
        for pattern in _SECRET_POSITIONS
        for found in pattern.finditer(script)
        if has_secret_name(key := found.groupdict().get("key", "PASSWORD"))
        and secrets.is_secret(key, found["value"])
    ]
    return min(spans, default=None)
