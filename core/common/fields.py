"""Field types and validators that several sections of a job file share."""

import re
import shlex
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict

from regrow.core.common.model import Model
from regrow.core.common.text import NO_BREAK_SPACE

_SHELL_OPERATORS = {">", ">>", "<", "2>", "2>&1", "|", "||", "&", "&&", ";"}
_S3 = "s3://"
_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")


class Section(Model):
    """The base of every section of a job or cluster file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid")


def is_s3(location: str | None) -> bool:
    """Return whether a location is an S3 URL."""
    return location is not None and location.startswith(_S3)


def split_s3(url: str) -> tuple[str, str]:
    """Split an S3 URL into its bucket and its key, with no slash at either end."""
    bucket, _, key = url.removeprefix(_S3).partition("/")
    return bucket, key.strip("/")


def _check_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    return text


def _check_path(path: str) -> str:
    if "://" in path:
        raise ValueError("must be a path on a disk or shared filesystem, not a URL")
    return path


def _check_bucket(text: str) -> str:
    bucket, key = split_s3(text)
    if key or not _BUCKET.fullmatch(bucket):
        raise ValueError("must be a bucket's name: 3 to 63 lower-case letters, digits, '.' or '-'")
    return bucket


def check_location(location: str) -> str:
    """Validate a folder or an S3 URL, and normalise the URL."""
    if not re.match(r"(?i)s3:|[a-z][a-z0-9+]*://", location):
        return location
    bucket, key = split_s3(location)
    if not is_s3(location) or not _BUCKET.fullmatch(bucket):
        raise ValueError("must be a folder, or s3://bucket/prefix with the bucket in lower case")
    return f"{_S3}{bucket}/{key}".rstrip("/")


def split_command(value: object) -> object:
    """Split a command that is given as one string, and refuse shell operators in it."""
    if not isinstance(value, str):
        return value
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "_", value)
    if operators := _SHELL_OPERATORS.intersection(unquoted.split()):
        raise ValueError(f"has {min(operators)!r}, but no shell runs it. Use [sh, -c, '...']")
    if re.search(NO_BREAK_SPACE, unquoted):
        raise ValueError("has a no-break space, as from a web page. Put a plain space for it")
    return shlex.split(value)


def _as_list(value: object) -> object:
    return re.split(r"[,\s]+", value.strip(", ")) if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_check_text)]
LocalPath = Annotated[Text, AfterValidator(_check_path)]
Location = Annotated[Text, AfterValidator(check_location)]
Bucket = Annotated[str, AfterValidator(_check_bucket)]
ONE_OR_MORE = BeforeValidator(_as_list)
