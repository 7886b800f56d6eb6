"""The base class of everything that is stored or sent, and the reading of versioned files."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from regrow.core.common.errors import BadInput


class Model(BaseModel):
    """An immutable pydantic model."""

    # A loss can be NaN, and has to survive the trip. Schemas are built on first use, which keeps
    # `regrow status` quick.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)


class _Versioned(Model):
    format: int


M = TypeVar("M", bound=BaseModel)


def read_versioned(kind: type[M], text: bytes, source: str, noun: str) -> M:
    """Parse a file with a `format` field.

    One from a later release is refused, so that it is not skipped as damaged.
    """
    version, known = (
        _Versioned.model_validate_json(text).format,
        kind.model_fields["format"].default,
    )
    if version > known:
        raise BadInput(
            f"{source} has {noun} format {version}, and this release reads up to {known}. "
            "Upgrade Regrow."
        )
    return kind.model_validate_json(text)
