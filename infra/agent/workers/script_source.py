"""Reads a script and the local modules that it imports. They are parsed, never run."""

import ast
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from regrow.core.config.command import Command
from regrow.core.recovery import script_interface

_MAX_FILES = 200
# The preloaded libraries read these when they are used, and never as they are imported.
_READ_ON_USE = (
    *("MASTER_", "NCCL_", "TORCH_NCCL_", "GLOO_", "TOKENIZERS_PARALLELISM"),
    *("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_DISABLED", "WANDB_LOG_MODEL", "WANDB_WATCH"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "PYTHONHASHSEED"),
)


class ScriptSource(NamedTuple):
    """A script's syntax trees, and the dotted names in libraries that may be loaded before it runs.

    A library that is loaded after the script sets a variable may be meant to see it, and is left
    out.
    """

    trees: list[ast.Module]
    libraries: list[str]
    keeps_environment: bool  # so what it loads at any later time may be loaded now
    files: Sequence[Path] = ()  # of the trees, the script first


def running_script_manages_state() -> bool:
    """Whether the script that this interpreter runs tells Regrow about its state itself."""
    file = getattr(sys.modules["__main__"], "__file__", None) or ""
    return script_interface.manages_state(read(Command("script", file, []), Path.cwd()).trees)


def read(command: Command, root: Path) -> ScriptSource:
    """Parse the script and the local modules that it imports, and list their libraries."""
    if command.kind == "script":
        files = [(root / command.target).resolve()]
        root = files[0].parent
    else:
        files = (
            _files_of(command.target, [str(root), *sys.path]) if command.kind == "module" else []
        )
    parsed: dict[Path, ast.Module] = {}
    names, is_set = [], False
    for node in _run_order(files, root, parsed):
        is_set = is_set or _sets_environment(node)
        names += [] if is_set else _imported(node)
    trees = list(parsed.values())
    keeps = not any(_sets_environment(node) for tree in trees for node in ast.walk(tree))
    names += script_interface.library_names(trees) if keeps else []
    own = {top for top in {name.partition(".")[0] for name in names} if _files_of(top, [str(root)])}
    libraries = [name for name in dict.fromkeys(names) if name.partition(".")[0] not in own]
    return ScriptSource(trees, libraries, keeps, list(parsed))


def _run_order(files: list[Path], root: Path, parsed: dict[Path, ast.Module]) -> Iterator[ast.AST]:
    """Yield the nodes that run as these files are imported, with each local import's in place."""
    for file in files:
        if file in parsed or len(parsed) >= _MAX_FILES:
            continue
        try:
            tree = parsed[file] = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        for node in top_level(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                yield node
                continue
            for alias in node.names:
                one = _only(node, alias)
                yield one
                yield from _run_order(_local_files(one, file, root), root, parsed)


def _only(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> ast.Import | ast.ImportFrom:
    if isinstance(node, ast.Import):
        return ast.Import([alias])
    return ast.ImportFrom(node.module, [alias], node.level)


def _local_files(node: ast.Import | ast.ImportFrom, file: Path, root: Path) -> list[Path]:
    """The files beside the script that an import of one name runs, outermost package first."""
    parts = node.names[0].name.split(".")
    if isinstance(node, ast.ImportFrom):
        parts = [*filter(None, (node.module or "").split(".")), *parts]
        root = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
    modules = (".".join(parts[: end + 1]) for end in range(len(parts)))
    found = (one for module in modules for one in _files_of(module, [str(root)]))
    return [one for one in found if one.name != "__main__.py"]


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
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def _sets_environment(node: ast.AST) -> bool:
    """Whether the node sets a variable that a library may read as it is imported."""
    setters = ("environ.setdefault", "environ.update", "putenv", "load_dotenv")
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node.value).endswith("environ") and not _is_read_on_use(node.slice)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Name):
        last = node.func.attr if isinstance(node.func, ast.Attribute) else node.func.id
        if any(one.endswith(last) for one in setters) and ast.unparse(node.func).endswith(setters):
            return not (node.args and _is_read_on_use(node.args[0]))
    return False


def _is_read_on_use(name: ast.expr) -> bool:
    return isinstance(name, ast.Constant) and str(name.value).startswith(_READ_ON_USE)
