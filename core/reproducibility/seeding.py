"""Finds where a function is sure to seed a generator with something that cannot be repeated."""

import ast
from collections.abc import Iterator, Mapping

from regrow.core.reproducibility.statements import called

_SEEDING = (
    *("seed", "manual_seed", "seed_everything", "set_seed"),
    *("default_rng", "Random", "RandomState", "SeedSequence", "PCG64", "MT19937", "Philox"),
)
_UNREPEATABLE = (
    *("time", "monotonic", "perf_counter", "time_ns", "monotonic_ns", "perf_counter_ns"),
    *("now", "utcnow", "getpid", "urandom", "uuid1", "uuid4", "randbits", "token_bytes"),
)


def sure_calls(function: ast.AST, attributes: Mapping[str, object]) -> list[ast.Call]:
    """Return the calls that a function makes if `self` has these attributes, whatever else."""
    return [node for node in _sure(function, attributes) if isinstance(node, ast.Call)]


def unrepeatable_seed(function: ast.AST, attributes: Mapping[str, object]) -> ast.Call | None:
    """Return the first such call that seeds from the clock or the like, or by way of variables."""
    tainted: set[str] = set()
    torch_generators: set[str] = set()

    def is_unrepeatable(value: ast.AST) -> bool:
        return any(
            called(node) in _UNREPEATABLE
            if isinstance(node, ast.Call)
            else isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in tainted
            for node in _sure(value, attributes)
        )

    for node in _sure(function, attributes):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = set(map(ast.unparse, targets))
            if is_unrepeatable(node.value):
                tainted |= names
            elif not isinstance(node, ast.AugAssign):
                tainted -= names
            if ast.unparse(node.value).startswith(("torch.Generator(", "Generator(")):
                torch_generators |= names
        elif isinstance(node, ast.Call):
            arguments = [*node.args, *(one.value for one in node.keywords)]
            if (
                called(node) == "SystemRandom"
                or (called(node) in _SEEDING and any(map(is_unrepeatable, arguments)))
                or any(ast.unparse(node) == f"{one}.seed()" for one in torch_generators)
            ):
                return node
    return None


def _sure(node: ast.AST, attributes: Mapping[str, object]) -> Iterator[ast.AST]:
    """Walk in the source's order, without the branches that may not be taken."""
    yield node
    children: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If | ast.IfExp):
        children = _taken(node, attributes) or []
    elif isinstance(node, ast.BoolOp):
        goes_on = isinstance(node.op, ast.And)
        ends = (at for at, one in enumerate(node.values) if _truth(one, attributes) is not goes_on)
        children = [*node.values[: next(ends, len(node.values)) + 1]]
    elif isinstance(node, ast.ExceptHandler | ast.match_case):
        children = []
    for child in children:
        yield from _sure(child, attributes)
        if isinstance(child, ast.If):
            taken = _taken(child, attributes)
            inside = (
                one for part in ([child] if taken is None else taken) for one in ast.walk(part)
            )
            if any(isinstance(one, ast.Return) for one in inside):
                return


def _taken(node: ast.If | ast.IfExp, attributes: Mapping[str, object]) -> list[ast.AST] | None:
    if (truth := _truth(node.test, attributes)) is None:
        return None
    branch = node.body if truth else node.orelse
    return [*branch] if isinstance(branch, list) else [branch]


def _truth(test: ast.expr, attributes: Mapping[str, object]) -> bool | None:
    """Decide a test of one of `self`'s plain attributes. None for any other."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return None if (truth := _truth(operand, attributes)) is None else not truth
        case ast.Attribute(ast.Name("self"), name) if name in attributes:
            value = attributes[name]
            return bool(value) if isinstance(value, int | None) else None
        case ast.Compare(
            ast.Attribute(ast.Name("self"), name),
            [ast.Is() | ast.IsNot() as op],
            [ast.Constant(None)],
        ) if name in attributes:
            return (attributes[name] is None) == isinstance(op, ast.Is)
    return None
