"""Which variables a loop needs to go on from one of its lines, read from the source."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regrow.core.reproducibility.dataflow import Scope, first_line_of, read_flow, read_function
from regrow.core.reproducibility.statements import (
    Names,
    blocks_of,
    cached,
    called,
    calls_in,
    names_in,
    own_statements,
    read_block,
    roots,
    union,
)

# Each keeps a position or draws ahead, so it would be out of step with a resumed loop inside it.
_WITH_POSITION = {"zip", "zip_longest", "islice", "cycle", "batched", "pairwise", "list", "tuple"}
_ABOUT_A_MODEL = {"parameters", "named_parameters", "modules", "train", "eval", "to"}


class Liveness(NamedTuple):
    """The variables at one line of a function."""

    live: Names  # may be read from here on, before they are assigned
    carried: Names  # changed by a loop around the line
    loop_line: int | None  # where the outermost of those loops begins


@cached
def at_line(scope: Scope, line: int) -> Liveness:
    """Analyse the line at which a loop draws its next item, or a function is called."""
    live, loops = frozenset[str](), []
    for statement, rest in _around(scope.body, line):
        live |= read_block(rest)[1]
        if isinstance(statement, ast.For | ast.While):
            loops.append(statement)
            live |= read_block(statement.body, bound=_targets(statement))[1]
            live |= (
                names_in(statement.test, ast.Load) if isinstance(statement, ast.While) else set()
            )
    # An outer loop's own variables are drawn again, as is the item of the pass that begins.
    live -= union(map(_targets, loops[:-1]))
    carried = union(one.changes for one in read_block(loops[:1])[0])
    return Liveness(live, carried, loops[0].lineno if loops else None)


@cached
def accumulated_at(scope: Scope, line: int) -> Names:
    """Return the names that each pass of the innermost loop reads from the last, and changes."""
    loops = [one for one, _ in _around(scope.body, line) if isinstance(one, ast.For | ast.While)]
    if not loops:
        return frozenset()
    statements, read_first = read_block(loops[-1].body, bound=_targets(loops[-1]))
    return read_first & union(one.changes for one in statements)


class Computed(NamedTuple):
    """What the code between `regrow.protect` and a line computes from some names."""

    names: Names
    reaches_line: bool  # the loop at that line is over one of them
    has_protect: bool  # the call is in this function, so its callers have run before it


@cached
def computed_from(scope: Scope, line: int, models: Names) -> Computed:
    """Follow the results of `models` through the code that a resume runs on its way to a line."""
    around = [statement for statement, _ in _around(scope.body, line)]
    if not around:
        return Computed(frozenset(), False, False)
    earlier = [one for one in _replayed(scope.body, around) if one.lineno < around[-1].lineno]
    starts = [one.lineno for one in earlier if not blocks_of(one) and _calls(one, "protect")]
    names = frozenset[str]()
    for statement in (one for one in earlier if one.lineno > max(starts, default=0)):
        for head in read_block([statement])[0][: 1 if blocks_of(statement) else None]:
            is_computed = head.reads & names or _runs(head.node, models)
            # `guard.state` is restored, and a model stays what it is.
            changes = head.changes - models - _owners_of_state(head.node)
            names = names | changes if is_computed else names - head.binds
    last = around[-1]
    reaches = isinstance(last, ast.For) and (
        bool(names_in(last.iter, ast.Load) & names) or _runs(last.iter, models)
    )
    return Computed(names, reaches, bool(starts))


def _replayed(block: Sequence[ast.stmt], around: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield statements at any depth, except those of a `guard.loop` that a resume would skip."""
    for statement in block:
        is_skipped = isinstance(statement, ast.For) and _calls(statement.iter, "loop")
        if statement in around or not is_skipped:
            yield statement
            for inner in blocks_of(statement):
                yield from _replayed(inner, around)


def _calls(node: ast.AST, name: str) -> bool:
    return name in map(called, calls_in(node))


def _runs(node: ast.AST, models: Names) -> bool:
    """Whether it calls a model or passes one on. To read `model.config` is neither."""
    return any(
        (roots(call.func) & models and called(call) not in _ABOUT_A_MODEL)
        or any(
            getattr(one, "id", None) in models or getattr(one, "attr", None) == "module"
            for one in (*call.args, *(keyword.value for keyword in call.keywords))
            if roots(one) & models
        )
        for call in calls_in(node)
    )


def _owners_of_state(node: ast.AST) -> Names:
    return union(roots(one) for one in ast.walk(node) if getattr(one, "attr", None) == "state")


@cached
def changed_from(scope: Scope, line: int) -> Names:
    """Return the names that are assigned, or changed in place, at or after a line."""
    later = [one for one in own_statements(scope.body) if one.lineno >= line]
    return union(one.changes for one in read_block(later)[0])


@cached
def why_unresumable(scope: Scope, line: int) -> str | None:
    """Say what keeps the `guard.loop` call at a line from being resumed, if anything does."""
    around = [statement for statement, _ in _around(scope.body, line)]
    if not around:
        return None
    head = around[-1].iter if isinstance(around[-1], ast.For) else around[-1]
    for call in calls_in(head):
        inside = [one for argument in call.args for one in calls_in(argument)]
        if called(call) in _WITH_POSITION and "loop" in map(called, inside):
            return (
                f"{called(call)} is around guard.loop, and would start from its beginning after a "
                f"fault. Put it inside: guard.loop({called(call)}(...))"
            )
        own_step = f"{ast.unparse(call.func).removesuffix('.loop')}.step"
        given = (one for argument in call.args for one in ast.walk(argument))
        if called(call) == "loop" and own_step in map(ast.unparse, given):
            return (
                f"its argument uses {own_step}, so what is done would be skipped twice. Give it "
                "the whole range: it yields what is left"
            )
    loops = [one for one in around if isinstance(one, ast.For | ast.While)]
    return next(filter(None, (_shuffles_in_place(one, line) for one in loops)), None)


def read_ahead(module: ast.Module) -> None:
    """Analyse a script's `guard.loop`s and methods, so that a recovery finds them cached."""
    functions = [one for one in ast.walk(module) if isinstance(one, ast.FunctionDef)]
    scopes: list[tuple[Scope, int]] = [(module, 0), *((f, first_line_of(f)) for f in functions)]
    for scope, first_line in scopes:
        read_function(module, first_line)
        loops = (one for one in own_statements(scope.body) if isinstance(one, ast.For))
        for line in (one.lineno for one in loops if _calls(one.iter, "loop")):
            why_unresumable(scope, line)
            accumulated_at(scope, line)
            changed_from(scope, at_line(scope, line).loop_line or line)
            read_flow(module, first_line, line)


def _shuffles_in_place(loop: ast.For | ast.While, line: int) -> str | None:
    before = [one for one in own_statements(loop.body) if one.lineno < line and not blocks_of(one)]
    kept = read_block(loop.body)[1]
    for call in (call for one in before if isinstance(one, ast.Expr) for call in calls_in(one)):
        if called(call) == "shuffle" and call.args and names_in(call.args[0], ast.Load) & kept:
            name = ast.unparse(call.args[0])
            return (
                f"`{name}` is shuffled in place, so its order depends on every earlier pass. "
                f"Shuffle a copy, as random.sample({name}, len({name})) does"
            )
    return None


def _around(block: Sequence[ast.stmt], line: int) -> Iterator[tuple[ast.stmt, Sequence[ast.stmt]]]:
    """Yield the statements that hold a line, the outermost first, each with those after it."""
    for at, statement in enumerate(block):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            yield statement, block[at + 1 :]
            for inner in blocks_of(statement) if statement.lineno < line else ():
                yield from _around(inner, line)


def _targets(loop: ast.For | ast.While) -> Names:
    return names_in(loop.target, ast.Store) if isinstance(loop, ast.For) else frozenset()
