"""The package's source files, for tests that read them."""

import os
from functools import cache
from pathlib import Path

import regrow


@cache
def modules() -> dict[str, Path]:
    """Every module and package by its dotted name. Nothing is imported."""
    root, found = Path(regrow.__file__).parent, {}
    for folder, _, names in os.walk(root, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            parts = path.relative_to(root.parent).with_suffix("").parts
            found[".".join(parts).removesuffix(".__init__")] = path
    return found
