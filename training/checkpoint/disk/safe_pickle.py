"""Reads the pickles in DCP's format without running code from them, as DCP's own reader would."""

import argparse
import datetime
import io
import pickle
import re
import types
from dataclasses import is_dataclass
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from regrow.core.common.errors import BadInput
from regrow.training import torch_compat

METADATA = ".metadata"


class UnsafePickle(BadInput):
    """Raised for a pickle that could run code. The message says what it holds."""


def _memory_format(kind: object, name: str) -> object:
    """Stands in for `getattr`, with which early releases of Python 3.11 pickle an enum."""
    if kind is not torch_compat.memory_format_enum():
        raise pickle.UnpicklingError("it names builtins.getattr, which is no part of the format")
    return torch_compat.memory_format_enum()[name]


_RECORDS: list[type] = [
    *(one for one in vars(md).values() if is_dataclass(one) and isinstance(one, type)),
    *(torch_compat.memory_format_enum(), torch_compat.storage_info_type(), torch.Size),
]
_IN_METADATA: dict[str, object] = {
    **{f"{one.__module__}.{one.__name__}": one for one in _RECORDS},
    **{f"torch.{name}": one for name, one in vars(torch).items() if isinstance(one, torch.dtype)},
    torch_compat.LAYOUT_LOOKUP: torch_compat.layout_lookup(),
    "pathlib.PosixPath": PurePosixPath,
    "pathlib._local.PosixPath": PurePosixPath,
    "builtins.getattr": _memory_format,
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (known := _IN_METADATA.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, which is no part of the format"
            )
        return known


def load_metadata(data: bytes | bytearray) -> md.Metadata:
    """Unpickles DCP's `.metadata`, and refuses anything that is no part of its format."""
    try:
        found = _MetadataUnpickler(io.BytesIO(data)).load()
        if not isinstance(found, md.Metadata):
            raise pickle.UnpicklingError(f"it holds a {type(found).__name__}")
        for stored in found.storage_data.values():
            if "/" in stored.relative_path:
                raise pickle.UnpicklingError(f"it leads out of its folder: {stored.relative_path}")
    except Exception as error:  # noqa: BLE001  bytes that are no pickle can raise anything
        raise UnsafePickle(f"{METADATA} is refused: {error!s:.200}") from None
    return found


def _empty_array(*_: object) -> np.ndarray[Any, Any]:
    return np.empty(0)


def _plain_dtype(*args: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(*args)
    if dtype.kind not in "biufcUS":
        raise pickle.UnpicklingError(f"GLOBAL numpy.dtype({dtype})")
    return dtype


# What scripts commonly save, beyond what `weights_only` allows. numpy's own constructors could lay
# an array of objects over bytes from the file, so these get stand-ins, and no pickle can spell a
# name with a line break: that entry only lets an array be filled.
_IN_VALUES: list[Any] = [
    *(argparse.Namespace, types.SimpleNamespace, PosixPath, PurePosixPath, bytes, frozenset),
    *(datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone),
    *(one for one in vars(np.dtypes).values() if isinstance(one, type)),
    *((_empty_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((np.int8().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    (_empty_array, "numpy.ndarray"),
    (_plain_dtype, "numpy.dtype"),
    (np.ndarray, "\n"),
]


def load_value(data: bytes | bytearray, path: str) -> object:
    """Unpickles an entry that is no tensor, from an unprotected script."""
    allowed = torch.serialization.get_safe_globals()  # leaving the context would take these away
    try:
        with torch.serialization.safe_globals([one for one in _IN_VALUES if one not in allowed]):
            return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UnsafePickle(
            f"`{path}` holds {named[1] if named else 'an object'}, which is not loaded from a "
            "checkpoint, as that could run code. Save it as plain lists and dicts, or allow a "
            "class that you trust with torch.serialization.add_safe_globals."
        ) from None


class SafePlanner:
    """Wraps DCP's load planner, which would unpickle whatever it is handed."""

    def __init__(self, planner: LoadPlanner) -> None:
        self._planner = planner

    def load_bytes(self, item: ReadItem, value: io.BytesIO) -> None:
        """Checks an entry before the planner gets it."""
        # Pickled anew, so that nothing hangs on two unpicklers reading the same bytes alike.
        torch.save(load_value(value.getvalue(), item.storage_index.fqn), again := io.BytesIO())
        again.seek(0)
        self._planner.load_bytes(item, again)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)


class SafeFolderReader(dcp.FileSystemReader):
    """DCP's folder reader, with the metadata and every entry unpickled safely."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> md.Metadata:
        return load_metadata(Path(self.path, METADATA).read_bytes())

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        safe: Any = SafePlanner(planner)
        return super().read_data(plan, safe)
