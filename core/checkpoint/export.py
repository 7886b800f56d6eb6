"""How a model's weights are divided among safetensors files, as Hugging Face's loaders expect."""

import json
import re
from collections.abc import Mapping

from regrow.core.checkpoint.registry import WEIGHTS
from regrow.core.common.model import Model
from regrow.core.config.recipe_spec import LoraSpec

SUFFIX = ".safetensors"
INDEX = f"{WEIGHTS}.index.json"
CONFIG = "config.json"
ARCHITECTURE = "regrow.architecture"  # the key of `run.state` under which a recipe keeps it
DTYPES = ("float16", "bfloat16", "float32", "float64")

FileLayout = dict[str, list[str]]  # the keys in each file


class Architecture(Model):
    """What a recipe's checkpoint needs beside its tensors to become a model on any machine."""

    format: int = 1
    config: str  # the text of config.json
    lora: LoraSpec | None = None


def assign_files(sizes: Mapping[str, int], max_bytes: int) -> FileLayout:
    """Assigns tensors to files, in the model's own order.

    A tensor is never split, so one above the limit has a file to itself.
    """
    groups: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if not groups or size > room:
            groups.append([])
            room = max_bytes
        groups[-1].append(key)
        room -= size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {
        f"model-{number:05d}-of-{len(groups):05d}{SUFFIX}": keys
        for number, keys in enumerate(groups, 1)
    }


def index_of(files: FileLayout, total_bytes: int) -> str:
    """Returns the text of the index that says which file holds each tensor."""
    weight_map = {key: name for name, keys in files.items() for key in keys}
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)


def is_exported(name: str) -> bool:
    """Whether a loader could take a file of this name for part of the model."""
    return name == INDEX or bool(re.fullmatch(r"model(-\d{5,}-of-\d{5,})?\.safetensors", name))
