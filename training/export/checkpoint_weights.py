"""Writes a checkpoint's weights as safetensors, reading one file's worth at a time."""

import importlib.util
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file

from regrow.core.checkpoint import layout
from regrow.core.checkpoint.export import ARCHITECTURE, DTYPES, Architecture
from regrow.core.common.errors import BadInput
from regrow.core.common.model import read_versioned
from regrow.core.config.recipe_spec import RECIPE_LIBRARIES, requirements
from regrow.training.checkpoint.disk import safe_pickle
from regrow.training.state.encoding import Tensors, dtype_named
from regrow.training.state.snapshot import SnapshotMetadata

_MODEL = "model."
_CONVERTIBLE = {dtype_named(name) for name in DTYPES}

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class UnreadableCheckpoint(Exception):
    """Raised for a checkpoint that cannot be read. The message says why."""


class CheckpointWeights:
    """A checkpoint's model weights, converted to `dtype`, with any LoRA adapters merged in.

    Tied weights are stored under each of their keys, and come out as equal tensors.
    """

    def __init__(self, checkpoint: Path, dtype: str | None) -> None:
        metadata = _read_metadata(checkpoint)
        self._reader = _open(checkpoint)
        self._dtype = dtype_named(dtype) if dtype else None
        self._stored = {
            path.removeprefix(_MODEL): (dtype_named(kind), shape)
            for path, (kind, shape) in metadata.tensors.items()
            if path.startswith(_MODEL)
        }
        if not self._stored:
            parts = ", ".join(sorted({path.partition(".")[0] for path in metadata.tensors}))
            raise BadInput(
                f"The checkpoint of step {metadata.step} has no tensor under `model`. It has: "
                f'{parts or "none at all":.200}. Save the weights under the key "model".'
            )
        self._merged: Tensors = {}
        self.config: str | None = None  # a recipe's config.json
        if architecture := _architecture_in(metadata):
            self.config = architecture.config
            if architecture.lora:
                self._merge(architecture)

    def _merge(self, architecture: Architecture) -> None:
        if absent := [name for name in RECIPE_LIBRARIES if not importlib.util.find_spec(name)]:
            raise BadInput(
                f"The checkpoint has LoRA adapters, and merging them needs {', '.join(absent)}, "
                f"which this Python does not have. Run: pip install {requirements(absent)}"
            )
        from regrow.training.recipes.exporting import merge_saved

        saved = self._read(list(self._stored), convert=False)
        self._merged, self.config = merge_saved(architecture, saved)
        self._stored = {key: (one.dtype, list(one.shape)) for key, one in self._merged.items()}

    def sizes(self) -> dict[str, int]:
        """Returns each tensor's size in bytes, as it will be written."""
        return {
            key: math.prod(shape) * self._converted(dtype).itemsize
            for key, (dtype, shape) in self._stored.items()
        }

    def write(self, keys: Sequence[str], target: Path) -> None:
        """Writes these tensors to one safetensors file."""
        tensors = self._read(keys, convert=True)
        for key, tensor in tensors.items():
            self._refuse_overflow(key, tensor)
        try:
            save_file(tensors, target, metadata={"format": "pt"})
        except KeyError as error:
            raise BadInput(
                f"The model has a tensor of {error}, which safetensors cannot hold. Load the "
                "checkpoint with torch.distributed.checkpoint."
            ) from None
        except SafetensorError as error:
            raise OSError(str(error)) from error

    def _converted(self, dtype: torch.dtype) -> torch.dtype:
        """Counters, masks and quantised weights would lose their meaning."""
        return self._dtype if self._dtype and dtype in _CONVERTIBLE else dtype

    def _read(self, keys: Sequence[str], *, convert: bool) -> Tensors:
        """DCP converts each chunk as it copies it into place, so no second copy is needed."""
        tensors = {}
        for key in keys:
            dtype, shape = self._stored[key]
            tensors[key] = torch.empty(shape, dtype=self._converted(dtype) if convert else dtype)
        if self._merged:
            return {key: one.copy_(self._merged[key]) for key, one in tensors.items()}
        try:
            dcp.load({"model": tensors}, storage_reader=self._reader, no_dist=True)
        except dcp.CheckpointException as error:  # not an Exception, and it wraps Ctrl-C too
            [(cause, _)] = error.failures.values()
            raise UnreadableCheckpoint(cause) if isinstance(cause, Exception) else cause from None
        return tensors

    def _refuse_overflow(self, key: str, tensor: torch.Tensor) -> None:
        if tensor.dtype == self._stored[key][0] or not tensor.isinf().any():
            return
        stored = self._read([key], convert=False)[key]  # a mask may hold infinities of its own
        if (lost := stored[tensor.isinf() & stored.isfinite()]).numel():
            name = str(tensor.dtype).removeprefix("torch.")
            raise BadInput(
                f"--dtype {name}: `{key}` holds {lost[0].item():g}, which would become infinite. "
                "Choose a type with a wider range, or leave --dtype out."
            )


def _architecture_in(metadata: SnapshotMetadata) -> Architecture | None:
    if (text := metadata.values.now.get(ARCHITECTURE)) is None:
        return None
    try:
        return read_versioned(Architecture, str(text).encode(), layout.STATE_FILE, "architecture")
    except ValidationError:
        raise UnreadableCheckpoint(
            f"the architecture in {layout.STATE_FILE} cannot be read"
        ) from None


def _open(checkpoint: Path) -> dcp.StorageReader:
    """`dcp.load` would log a traceback for metadata that it cannot read."""
    reader = safe_pickle.SafeFolderReader(checkpoint)
    try:
        reader.read_metadata()
    except (OSError, safe_pickle.UnsafePickle) as error:
        raise UnreadableCheckpoint(error) from None
    return reader


def _read_metadata(checkpoint: Path) -> SnapshotMetadata:
    try:
        return SnapshotMetadata.model_validate_json((checkpoint / layout.STATE_FILE).read_bytes())
    except (OSError, ValidationError):
        raise UnreadableCheckpoint(f"{layout.STATE_FILE} cannot be read") from None
