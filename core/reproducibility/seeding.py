"""Finds the calls in a function that seed a generator with something that cannot be repeated."""

import ast

_SEEDING = ("seed", "manual_seed", "default_rng", "Random", "RandomState", "seed_everything")
_UNREPEATABLE = ("time", "time_ns", "monotonic", "perf_counter", "now", "urandom", "getpid")
# Called with no seed, these take one that Regrow records.
_MODULES = ("random", "torch")


def unrepeatable_seed(function: ast.AST) -> ast.Call | None:
    """Return the first call that seeds from the clock or the like, also by way of a variable."""
    nodes = list(ast.walk(function))
    assigned = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign) and _is_unrepeatable(node.value, set())
        for target in node.targets
    }
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        arguments = [*call.args, *(one.value for one in call.keywords)]
        if _name(call.func) in _SEEDING and any(_is_unrepeatable(a, assigned) for a in arguments):
            return call
        if not arguments and _is_torch_generator_seed(call, nodes):
            return call
    return None


def _is_unrepeatable(value: ast.expr, assigned: set[str]) -> bool:
    return any(
        _name(node.func) in _UNREPEATABLE
        if isinstance(node, ast.Call)
        else isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in assigned
        for node in ast.walk(value)
    )


def _is_torch_generator_seed(call: ast.Call, nodes: list[ast.AST]) -> bool:
    if not (isinstance(call.func, ast.Attribute) and call.func.attr == "seed"):
        return False
    return _name(call.func.value) not in _MODULES and any(_name(n) == "Generator" for n in nodes)


def _name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)
