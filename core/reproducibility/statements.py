"""Flattens a block of source code into statements, with the names that each reads and changes."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

# Calls that only report what they are given.
REPORTS = {"print", "log", "debug", "info", "warning", "write", "format", "append"}
REPORTS |= {"set_postfix", "set_description", "add_scalar", "add_scalars", "log_metrics"}
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


# Every recovery asks the same questions of the same statements, while the job waits.
cached = functools.lru_cache(maxsize=16384)


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one, such as the test of an `if`."""

    node: ast.AST
    reads: Names
    guards: Names  # what decides whether it runs
    binds: Names
    changes: Names  # also in place


def read_block(
    block: Sequence[ast.stmt], bound: Names = frozenset()
) -> tuple[list[Statement], Names]:
    """Return a block's statements, and the names that it may read before they are bound."""
    statements: list[Statement] = []
    read_first: set[str] = set()
    _read(block, frozenset(), bound, statements, read_first)
    return statements, frozenset(read_first)


def _read(
    block: Sequence[ast.stmt], guards: Names, bound: Names, into: list[Statement], first: set[str]
) -> Names:
    """Returns the names that are surely bound after the block. Inner loops are taken to run."""
    # By a test that comes twice, as `if mixup:` may: what it reads, and what each branch has bound.
    tested: dict[str, tuple[Names, list[Names]]] = {}
    for statement in block:
        begin, heads = len(into), [_describe(node, guards) for node in _heads(statement)]
        for head in heads:
            into.append(head)
            first |= head.reads - bound
            bound |= head.binds
        decides = not isinstance(statement, ast.Try)
        inner = guards | union(head.reads for head in heads if decides)
        blocks, test = blocks_of(statement), _plain_test(statement)
        before = tested[test][1] if test in tested else [bound] * len(blocks)
        ends = [
            _read(one, inner, bound | known, into, first)
            for one, known in zip(blocks, before, strict=True)
        ]
        tested |= {test: (heads[0].reads, ends)} if test else {}
        changed = union(one.changes for one in into[begin:])
        tested = {text: one for text, one in tested.items() if not one[0] & changed}
        if isinstance(statement, ast.If | ast.Match):
            bound = frozenset.intersection(*ends)
        elif ends:
            bound = ends[0]
    return bound


def _plain_test(statement: ast.stmt) -> str:
    """The condition of an `if`, unless a call in it could give another answer next time."""
    is_plain = isinstance(statement, ast.If) and not calls_in(statement.test)
    return ast.dump(_heads(statement)[0]) if is_plain else ""


@cached
def _heads(statement: ast.stmt) -> list[ast.AST]:
    """A statement without the blocks that it holds."""
    match statement:
        case ast.For(target=target, iter=source):
            return [ast.Assign(targets=[target], value=source)]
        case ast.If(test=test) | ast.While(test=test) | ast.Match(subject=test):
            return [test]
        case ast.With(items=items):
            return list(items)
        case ast.Try():
            return []
    return [statement]


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Return the blocks that a compound statement holds."""
    match statement:
        case ast.For() | ast.While() | ast.If():
            return [statement.body, statement.orelse]
        case ast.With():
            return [statement.body]
        case ast.Try():
            handlers = [one.body for one in statement.handlers]
            return [statement.body + statement.orelse, *handlers, statement.finalbody]
        case ast.Match():
            return [one.body for one in statement.cases]
    return []


def own_statements(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a block's statements at any depth, except those in nested functions and classes."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from own_statements(inner)


def _describe(node: ast.AST, guards: Names) -> Statement:
    return _describe_alone(node)._replace(guards=guards)


@cached
def _describe_alone(node: ast.AST) -> Statement:
    inner = {one.arg for one in ast.walk(node) if isinstance(one, ast.arg)}
    for one in ast.walk(node):
        inner |= names_in(one.target, ast.Store) if isinstance(one, ast.comprehension) else set()
    reads, binds = names_in(node, ast.Load) - inner, names_in(node, ast.Store) - inner
    if isinstance(node, SCOPES):
        reads, binds = reads - binds, frozenset([node.name])
    if isinstance(node, ast.AugAssign):
        reads |= binds
    changes = binds | stored_into(node)
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        is_method = isinstance(call.func, ast.Attribute)
        if is_method and (called(call) not in REPORTS or called(call) == "append"):
            changes |= roots(call.func)
    return Statement(node, reads, frozenset(), binds, changes)


@cached
def stored_into(node: ast.AST) -> Names:
    """Return the names whose attributes or items a node assigns to."""
    return union(
        roots(one)
        for one in ast.walk(node)
        if isinstance(one, ast.Attribute | ast.Subscript) and isinstance(one.ctx, ast.Store)
    )


def roots(node: ast.AST) -> Names:
    """Return the name that an expression such as `a.b[c]` begins with, if there is one."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return frozenset([node.id] if isinstance(node, ast.Name) else [])


@cached
def calls_in(node: ast.AST) -> tuple[ast.Call, ...]:
    """Return every call in a node."""
    return tuple(one for one in ast.walk(node) if isinstance(one, ast.Call))


def called(call: ast.Call) -> str:
    """Return the name of the function or method that is called."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


@cached
def names_in(node: ast.AST, use: type[ast.expr_context]) -> Names:
    """Return the names that a node loads, or those that it stores."""
    return frozenset(
        one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, use)
    )


def union(sets: Iterable[Names]) -> Names:
    """Join any number of sets of names."""
    return frozenset().union(*sets)
