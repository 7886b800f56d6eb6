"""Where Regrow's own source files are, for code that must tell them from the user's."""

from pathlib import PurePath

import regrow

# Not resolved: in a checkout the subpackages are symlinks, and stack frames name the links.
PACKAGE_ROOT = PurePath(regrow.__file__).parent


def path_suffix(module: str) -> str:
    """Return how the path of a module's file ends, without importing the module."""
    return f"/{module.replace('.', '/')}.py"
