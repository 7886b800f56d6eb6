"""Reads a script and the local modules that it imports. They are parsed, never run."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from regrow.core.config.command import Command
from regrow.core.recovery import script_interface

_MAX_FILES = 200


def running_script_manages_state() -> bool:
    """Whether the script that this interpreter runs tells Regrow about its state itself."""
    file = getattr(sys.modules["__main__"], "__file__", None) or ""
    return script_interface.manages_state(read(Command("script", file, []), Path.cwd())[0])


def read(command: Command, root: Path) -> tuple[list[ast.Module], list[str]]:
    """Parse the script and the local modules that it imports, and list their libraries."""
    if command.kind == "script":
        files = [(root / command.target).resolve()]
        root = files[0].parent
    else:
        files = (
            _files_of(command.target, [str(root), *sys.path]) if command.kind == "module" else []
        )
    trees, libraries, sets_environment = [], [], False
    for file in files:  # grows as imports are found
        try:
            trees.append(ast.parse(file.read_bytes()))
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        for node in top_level(trees[-1]):
            # A library imported after the script sets a variable may be meant to see it.
            sets_environment = sets_environment or _sets_environment(node)
            for name in _imported(node):
                if own := _files_of(name, [str(root)]):
                    files += [one for one in own if one not in files and len(files) < _MAX_FILES]
                elif not sets_environment:
                    libraries.append(name)
    return trees, libraries


def _files_of(module: str, folders: list[str]) -> list[Path]:
    stems = [Path(folder, *module.split(".")) for folder in folders]
    endings = (".py", "/__init__.py", "/__main__.py")
    files = [Path(f"{stem}{ending}") for stem in stems for ending in endings]
    return [file for file in files if file.is_file()]


def top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the syntax nodes that run on import, in order."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield child
            yield from top_level(child)


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return []


def _sets_environment(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node.value).endswith("environ")
    setters = ("environ.setdefault", "environ.update", "putenv", "load_dotenv")
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(setters)
