"""Finds the files that a script's source says it writes, which are thus not inputs of the run."""

import re

_NAME = r"""["']?([\w./-]+)["']?"""
_END = r"(?=[ \t]*(?:$|[;&|#]))"
_COMMAND = r"(?:^|[;&|]|\bthen|\bdo)[ \t]*"
_REDIRECT = rf">[ \t]*{_NAME}(?![^\s;&|<)])"
# Only a whole argument counts: `out / "train.py"` is a copy of the script, in another folder.
_BY_PYTHON = (
    r"""\bopen\(\s*["']([\w./-]+)["']\s*,\s*(?:mode=)?["']w""",
    r"""\bPath\(["']([\w./-]+)["']\)\.(?:write_|open\(["']w)""",
)
_BY_SHELL = (_REDIRECT, rf"{_COMMAND}(?:cp|mv|tee)\b[^;&|#\n]*[ \t]{_NAME}{_END}")
_PATCHED = rf"{_COMMAND}sed[ \t]+-\w*i.*[ \t]{_NAME}{_END}"
_PRINTED = rf"{_COMMAND}(?:echo|printf|date|hostname|cat(?=[ \t]*(?:<<|>)))\b[^;&|\n]*?{_REDIRECT}"


def written(text: str, *, shell: bool) -> list[str]:
    """Return the files that a Python or shell script generates.

    Of data files, only printed ones count: a file made from another changes when that one does.
    """
    modules = [one for one in _found(text, *(_BY_SHELL if shell else _BY_PYTHON)) if _is_code(one)]
    return modules + (_found(text, _PRINTED) if shell else [])


def patched(text: str) -> list[str]:
    """Return the source files that a shell script edits in place."""
    return list(filter(_is_code, _found(text, _PATCHED)))


def _is_code(name: str) -> bool:
    return name.endswith((".py", ".sh"))


def _found(text: str, *patterns: str) -> list[str]:
    code = re.sub(r"(?m)^[ \t]*#.*", "", text)
    return [name for pattern in patterns for name in re.findall(pattern, code, re.MULTILINE)]
