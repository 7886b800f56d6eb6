"""Imports what workers need before any is forked. The user's own code is parsed, never run."""

import ast
import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from regrow.core.config.command import parse_command
from regrow.core.config.spec import JobSpec
from regrow.core.protocol import messages
from regrow.core.recovery import batch_size
from regrow.infra.agent.common import lazy_modules
from regrow.infra.state import sources
from regrow.infra.system import imports

_ALWAYS = (
    "encodings.cp437",  # opening the run's code archive imports it
    "encodings.idna",  # the first connection imports it
    "numpy.random",
    "torch.distributed",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor.debug",  # a survivor clears its caches
    "torch._dynamo",  # the first optimizer imports it
    "torch.utils.serialization",
    "torch.profiler._cupti_monitor",
    *lazy_modules.PRELOADED,
)
# Slow to import, and known to start no computation and no CUDA context as they load.
_HEAVY = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "timm", "einops", "safetensors"),
    *("transformers", "accelerate", "peft", "lightning", "pytorch_lightning"),
    *("numpy", "scipy", "sklearn", "pandas", "PIL"),
}
_MAX_FILES = 200


@dataclass(frozen=True)
class ScriptTraits:
    """What the script's source suggests about it. A wrong guess costs only time."""

    looks_resilient: bool = False
    reads_rank_on_import: bool = False
    listens: bool = False  # to `elastic_event_detected`
    batch: batch_size.Sizing = "unknown"
    is_program: bool = False  # so there is no source, and its signals go unseen
    code: str | None = None  # packed, for a run whose controller cannot do that


def preload(spec: JobSpec) -> ScriptTraits:
    """Import torch and the heavy libraries that the script uses, and return the script's traits."""
    code = sources.Sources(spec).pack() if sources.is_packed_on_node(spec) else None
    trees, libraries = ([], [lazy_modules.RECIPE_LOOP]) if spec.recipe else _read_sources(spec)
    with imports.gc_frozen():
        for name in (*_ALWAYS, *libraries):
            # The worker imports it again, and shows the error if the script does need it.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        messages.build_schemas()
    names = {_name_in(node) for tree in trees for node in ast.walk(tree)}
    return ScriptTraits(
        code=code,
        looks_resilient="resilient" in names or spec.recipe is not None,
        is_program=parse_command(spec.command).kind == "program",
        batch=batch_size.sizing(trees),
        listens="elastic_event_detected" in names,
        reads_rank_on_import=any(_reads_rank(node) for tree in trees for node in _top_level(tree)),
    )


def uses_the_api(spec: JobSpec) -> bool:
    """Guess from its source whether the job uses `@regrow.resilient`. Nothing is imported."""
    nodes = (node for tree in _read_sources(spec)[0] for node in ast.walk(tree))
    return spec.recipe is not None or "resilient" in map(_name_in, nodes)


def _read_sources(spec: JobSpec) -> tuple[list[ast.Module], list[str]]:
    """Parse the script and the local modules that it imports, and list their heavy libraries."""
    command, root = parse_command(spec.command), Path(spec.workdir)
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
        for node in _top_level(trees[-1]):
            # A library imported after the script sets a variable may be meant to see it.
            sets_environment = sets_environment or _sets_environment(node)
            for name in _imported(node):
                if own := _files_of(name, [str(root)]):
                    files += [one for one in own if one not in files and len(files) < _MAX_FILES]
                elif name.partition(".")[0] in _HEAVY and not sets_environment:
                    libraries.append(name)
    return trees, libraries


def _files_of(module: str, folders: list[str]) -> list[Path]:
    stems = [Path(folder, *module.split(".")) for folder in folders]
    endings = (".py", "/__init__.py", "/__main__.py")
    files = [Path(f"{stem}{ending}") for stem in stems for ending in endings]
    return [file for file in files if file.is_file()]


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the syntax nodes that run on import, in order."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield child
            yield from _top_level(child)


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


def _name_in(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _reads_rank(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value in ("RANK", "GROUP_RANK")
