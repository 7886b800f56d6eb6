"""Imports what workers need before any is forked. The user's own code is parsed, never run."""

import ast
import importlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from regrow.core.config.command import parse_command
from regrow.core.config.spec import JobSpec
from regrow.core.protocol import messages
from regrow.core.recovery import batch_size, script_interface
from regrow.infra.agent.common import lazy_modules
from regrow.infra.agent.workers import libraries, script_source
from regrow.infra.state import sources
from regrow.infra.system import imports

_FILES_ANALYSED = 8
_ALWAYS = (
    "encodings.cp437",  # opening the run's code archive imports it
    "encodings.idna",  # the first connection imports it
    "numpy.random",
    "torch.distributed",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor.debug",  # a survivor clears its caches
    "torch._dynamo",  # the first optimizer imports it
    "torch.utils.serialization",
    "torch.profiler._cupti_monitor",
    *lazy_modules.PRELOADED,
)


@dataclass(frozen=True)
class ScriptTraits:
    """What the script's source suggests about it. A wrong guess costs only time."""

    looks_resilient: bool = False
    looks_protected: bool = False  # by `regrow.protect`, or by an adapter for its framework
    hooks_frameworks: bool = False
    reads_rank_on_import: bool = False
    listens: bool = False  # to `elastic_event_detected`
    batch: batch_size.Sizing = "unknown"
    is_program: bool = False  # so there is no source, and its signals go unseen
    code: str | None = None  # packed, for a run whose controller cannot do that


def preload(spec: JobSpec) -> ScriptTraits:
    """Import torch and the heavy libraries that the script uses, and return the script's traits."""
    code = sources.Sources(spec).pack() if sources.is_packed_on_node(spec) else None
    trees, used, keeps_environment, files = _read_sources(spec)
    with imports.gc_frozen():
        libraries.load([*_ALWAYS, *used])
        libraries.load(libraries.imported_later() if keeps_environment else [])
        libraries.load(adapters := _adapters(spec, trees))
        for file in files[:_FILES_ANALYSED] if adapters else ():
            importlib.import_module(lazy_modules.FRAMES).read_file_ahead(str(file))
        messages.build_schemas()
    return replace(_traits(spec, trees), code=code)


def read_traits(spec: JobSpec) -> ScriptTraits:
    """Return the script's traits. Nothing is imported."""
    return _traits(spec, _read_sources(spec).trees)


def _traits(spec: JobSpec, trees: list[ast.Module]) -> ScriptTraits:
    names = {_name_in(node) for tree in trees for node in ast.walk(tree)}
    return ScriptTraits(
        looks_resilient="resilient" in names or spec.recipe is not None,
        looks_protected=script_interface.looks_protected(trees, frameworks=spec.protect_frameworks),
        hooks_frameworks=_hooks_frameworks(spec, trees),
        is_program=parse_command(spec.command).kind == "program",
        batch=batch_size.sizing(trees),
        listens="elastic_event_detected" in names,
        reads_rank_on_import=any(
            _reads_rank(node) for tree in trees for node in script_source.top_level(tree)
        ),
    )


def _hooks_frameworks(spec: JobSpec, trees: list[ast.Module]) -> bool:
    return spec.protect_frameworks and not (spec.recipe or script_interface.manages_state(trees))


def _read_sources(spec: JobSpec) -> script_source.ScriptSource:
    """Parse the script and the local modules that it imports, and list their heavy libraries."""
    if spec.recipe:
        return script_source.ScriptSource([], [lazy_modules.RECIPE_LOOP], keeps_environment=False)
    source = script_source.read(parse_command(spec.command), Path(spec.workdir))
    return source._replace(libraries=list(filter(libraries.is_heavy, source.libraries)))


def _adapters(spec: JobSpec, trees: list[ast.Module]) -> list[str]:
    """Return Regrow's own modules that will protect the script. None patches as it is imported."""
    if not _hooks_frameworks(spec, trees):
        is_protected = script_interface.looks_protected(trees, frameworks=False)
        return [lazy_modules.PROTECT] if is_protected else []
    adapters = importlib.import_module(lazy_modules.FRAMEWORK_HOOKS).ADAPTERS
    return [adapter for library, adapter in adapters.items() if library in sys.modules]


def _name_in(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _reads_rank(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value in ("RANK", "GROUP_RANK")
