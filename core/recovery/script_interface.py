"""Guesses from a script's source how it will attach to Regrow."""

import ast
from collections.abc import Collection, Sequence

# A script that uses one of these saves its state in its own way, which no adapter may disturb.
_OWN_STATE = {"resilient", "protect", "storage_reader", "storage_writer"}
# The libraries whose trainers are, or derive from, those that Regrow has adapters for.
_FRAMEWORKS = {"transformers", "trl", "sentence_transformers", "lightning", "pytorch_lightning"}


def manages_state(trees: Sequence[ast.Module]) -> bool:
    """Whether the script itself tells Regrow about its state."""
    return not _OWN_STATE.isdisjoint(_names_from(trees, {"regrow"}))


def looks_protected(trees: Sequence[ast.Module], *, frameworks: bool) -> bool:
    """Whether the script uses `regrow.protect` or, with `frameworks`, a trainer with an adapter."""
    if manages_state(trees):
        return "protect" in _names_from(trees, {"regrow"})
    names = _names_from(trees, _FRAMEWORKS)
    return frameworks and any(name.endswith(("Trainer", "LightningCLI")) for name in names)


def _names_from(trees: Sequence[ast.Module], packages: Collection[str]) -> set[str]:
    """The last part of each name that the source takes from these packages."""
    return {name.rpartition(".")[2] for name in library_names(trees) if _root(name) in packages}


def library_names(trees: Sequence[ast.Module]) -> list[str]:
    """The full dotted names that the source imports, or reaches through what it imports."""
    return list(dict.fromkeys(name for tree in trees for name in _names_in(tree)))


def _names_in(tree: ast.Module) -> list[str]:
    nodes = list(ast.walk(tree))
    names: list[str] = []
    bound: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
            for alias in node.names:
                target = alias.name if alias.asname else _root(alias.name)
                bound[alias.asname or target] = target
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                if alias.name == "*":
                    used = [one.id for one in nodes if isinstance(one, ast.Name)]
                    names += [f"{node.module}.{name}" for name in used]
                else:
                    names.append(f"{node.module}.{alias.name}")
                    bound[alias.asname or alias.name] = names[-1]
    chains = (_chain(node) for node in nodes if isinstance(node, ast.Attribute))
    return names + [".".join([bound[first], *rest]) for first, *rest in chains if first in bound]


def _chain(node: ast.expr) -> list[str]:
    """The parts of `a.b.c`. The first is empty if it is no plain name."""
    if isinstance(node, ast.Attribute):
        return [*_chain(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def _root(name: str) -> str:
    return name.partition(".")[0]
