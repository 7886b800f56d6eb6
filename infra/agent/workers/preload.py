"""Imports what workers need before any is forked. The user's own code is parsed, never run."""

import ast
import contextlib
import importlib
from dataclasses import dataclass
from pathlib import Path

from regrow.core.config.command import parse_command
from regrow.core.config.spec import JobSpec
from regrow.core.protocol import messages
from regrow.core.recovery import batch_size, script_interface
from regrow.infra.agent.common import lazy_modules
from regrow.infra.agent.workers import script_source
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
        looks_protected=_looks_protected(spec, trees),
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


def _looks_protected(spec: JobSpec, trees: list[ast.Module]) -> bool:
    by_adapter = _hooks_frameworks(spec, trees) and script_interface.uses_a_trainer(trees)
    return by_adapter or script_interface.calls_protect(trees)


def uses_the_api(spec: JobSpec) -> bool:
    """Guess from its source whether the job uses `@regrow.resilient`. Nothing is imported."""
    nodes = (node for tree in _read_sources(spec)[0] for node in ast.walk(tree))
    return spec.recipe is not None or "resilient" in map(_name_in, nodes)


def _read_sources(spec: JobSpec) -> tuple[list[ast.Module], list[str]]:
    """Parse the script and the local modules that it imports, and list their heavy libraries."""
    trees, libraries = script_source.read(parse_command(spec.command), Path(spec.workdir))
    return trees, [name for name in libraries if name.partition(".")[0] in _HEAVY]


def _name_in(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _reads_rank(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value in ("RANK", "GROUP_RANK")
