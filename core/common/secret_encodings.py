"""The ways in which a program may encode a secret: escaped, percent-encoded or in base64."""

import base64
import html
import json
import re
from collections.abc import Iterator
from urllib.parse import quote

# Each level of quoting doubles the backslashes. This allows three, as in JSON in a repr in JSON.
_MAX_BACKSLASHES = 8
_BACKSLASH = r"(?:\\|%(?:25)?5[Cc])"
_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_PARTS = re.compile(r"(?s)([A-Za-z0-9]+)|(\\+)([^A-Za-z0-9]?)|(.)")
_BASE64_LINE = 76
_SHORTEST_PART = 6


def pattern_for(text: str) -> str:
    """Return a regex for a text in which each character may or may not be escaped."""
    parts = []
    for word, backslashes, escaped, other in _PARTS.findall(text):
        if count := len(backslashes):
            # Atomic, as either of the two could take a backslash, and each way would be tried.
            run = f"{_BACKSLASH}{{{count},{count * _MAX_BACKSLASHES}}}"
            parts.append(f"(?>{run}{escaped and _any_spelling(escaped)})")
        else:
            parts.append(word or _any_spelling(other))
    return "".join(parts)


def _any_spelling(character: str) -> str:
    code, data = ord(character), _bytes_of(character)
    slash = f"{_BACKSLASH}{{1,{_MAX_BACKSLASHES}}}"
    maybe = f"{_BACKSLASH}{{0,{_MAX_BACKSLASHES}}}"
    numbered = [
        maybe + "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(f"{slash}x{byte:02x}" for byte in data),
        "".join(f"{slash}{byte:03o}" for byte in data),
        "".join(f"{slash}u{unit}" for unit in _utf16_units(character)),
        f"&#(?:{code}|x{code:x});",
    ]
    if not character.isascii():
        numbered.append(f"{slash}(?:x{code:02x}|U{code:08x})")
    spellings = [f"(?i:{'|'.join(numbered)})"]
    if character in _LETTERS:
        spellings.append(slash + _LETTERS[character])
    elif character == "'":  # a shell ends the quotation for it, and YAML doubles it
        spellings += [f"{maybe}'{maybe}\"{maybe}'{maybe}\"{maybe}'", f"{maybe}'{maybe}'{maybe}'"]
        spellings.append("''")
    elif character == " ":
        spellings.append(r"\+")
    elif character in '"&<>':
        spellings.append(html.escape(character))
    return f"(?:{'|'.join([*spellings, maybe + re.escape(character)])})"


def _utf16_units(character: str) -> list[str]:
    return character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()


def usual_spellings(text: str) -> set[str]:
    """Return the common escaped forms of a text, which are also sought in truncated output."""
    return {text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(_bytes_of(text), safe="")}


def in_base64(text: str) -> set[str]:
    """Return the base64 strings that a text can produce, alone or inside other text."""
    forms = set(_base64_forms(_bytes_of(text)))
    return forms | {form.replace("+", "-").replace("/", "_") for form in forms}


def _base64_forms(data: bytes) -> Iterator[str]:
    whole = base64.b64encode(data).decode()
    yield whole
    parts = [whole.rstrip("=")]
    parts += [whole[at : at + _BASE64_LINE] for at in range(0, len(whole), _BASE64_LINE)]
    # Inside other text, as in `user:password`, it starts at any of a group's three bytes. The
    # digits at its ends then depend on its neighbours too.
    for before in range(3):
        digits = base64.b64encode(bytes(before) + data).decode()
        parts.append(digits[(8 * before + 5) // 6 : 8 * (before + len(data)) // 6])
    yield from (part for part in parts if len(part) >= _SHORTEST_PART)


def _bytes_of(text: str) -> bytes:
    """Encode a text, which has surrogates if it is from a variable that is not UTF-8."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeError:
        return text.encode(errors="replace")
