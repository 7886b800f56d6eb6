"""Which of a training loop's variables matter to the training, read from the function's source.

The answer errs towards too many, as a variable that is restored needlessly does no harm.
"""

import ast
import functools
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import IntEnum

from regrow.core.reproducibility.statements import (
    REPORTS,
    SCOPES,
    Names,
    Statement,
    blocks_of,
    cached,
    called,
    calls_in,
    names_in,
    own_statements,
    read_block,
    roots,
    stored_into,
    union,
)

# Calls that hand out a part of what they are given.
_VIEWS = {"zip", "enumerate", "list", "tuple", "reversed", "items", "values", "state_dict"}
_VIEWS |= {
    f"{prefix}{noun}"
    for prefix in ("", "named_")
    for noun in ("parameters", "buffers", "modules", "children")
}
_COPIES = {"state_dict", "deepcopy"}
_AVERAGES = re.compile(r"(?i)(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])")
_HOOKS = re.compile(r"register_(forward_|full_backward_|backward_)?(pre_)?hook")

Scope = ast.FunctionDef | ast.Module


class Role(IntEnum):
    """How strongly a variable affects the training."""

    USED = 0  # the loop names it
    INVOLVED = 1  # it goes into a call with the model, or decides on one or on the loop's end
    DRIVING = 2  # it goes into the loss, the optimizer or an assignment to the model


@dataclass(frozen=True)
class DataFlow:
    """The statements of a loop or a function, with the names that each reads and changes."""

    body: Sequence[Statement]
    after: Sequence[Statement]
    read_first: Names  # in a step, before anything is surely assigned to them
    # Of an `enumerate` around the steps, which starts anew at each entry.
    counter: str | None = None
    on_some_ranks: Set[ast.AST] = frozenset()
    last_line: int | None = None
    arguments: Names = frozenset()

    @functools.cached_property
    def used(self) -> Names:
        return union(one.reads | one.binds for one in self.body)

    @functools.cached_property
    def assigned(self) -> Names:
        return union(one.binds for one in self.body)

    @functools.cached_property
    def changed(self) -> Names:
        return union(one.changes for one in self.body)

    @functools.cached_property
    def read_after(self) -> Names:
        return union(one.reads for one in self.after)

    @functools.cached_property
    def returning(self) -> Set[int]:
        """The positions in `body` of the statements that the function's result depends on."""
        found, needed = set[int](), set[str]()
        for at, one in reversed(list(enumerate(self.body))):
            if isinstance(one.node, ast.Return) or one.changes & needed:
                found.add(at)
                needed |= one.reads
        return found

    def roles(self, trained: Set[str], optimizers: Set[str]) -> dict[str, Role]:
        """Give each name in the loop its role.

        `trained` are the names that lead to a model or an optimizer, and `optimizers` those that
        lead to an optimizer.
        """
        trained, optimizers = self._with_views(trained), self._with_views(optimizers)
        driving = self._sources(union(_drives(one, trained, optimizers) for one in self.body))
        involved = self._sources(union(_involves(s, trained) for s in (*self.body, *self.after)))
        copies = union(one.changes for one in self.body if _copies(one, trained))
        involved |= copies & self.read_after
        roles = dict.fromkeys(self.used, Role.USED)
        roles |= dict.fromkeys(involved & self.used, Role.INVOLVED)
        return roles | dict.fromkeys(driving, Role.DRIVING)

    def iterators(self, trained: Set[str], optimizers: Set[str]) -> list[str]:
        """List what the loop calls `next` on, for a value that drives the training."""
        trained, optimizers = self._with_views(trained), self._with_views(optimizers)
        return [
            ast.unparse(call.args[0])
            for at, one in enumerate(self.body)
            for call in calls_in(one.node)
            if called(call) == "next" and call.args and roots(call.args[0]) & self.read_first
            if self._reaches_training(at, trained, optimizers)
        ]

    def feeding_calls(self, trained: Set[str], optimizers: Set[str]) -> list[ast.Call]:
        """List the calls whose result drives the training or is returned, except saves."""
        body = [s for s in self.body if not any("save" in called(c) for c in calls_in(s.node))]
        flow = DataFlow(body, [], self.read_first)
        trained, optimizers = self._with_views(trained), self._with_views(optimizers)
        return [
            call
            for at, one in enumerate(body)
            if not isinstance(one.node, SCOPES) and (calls := calls_in(one.node))
            if flow._reaches_training(at, trained, optimizers) or at in flow.returning
            for call in calls
        ]

    def counter_drives(self, trained: Set[str], optimizers: Set[str]) -> bool:
        """Tell whether an `enumerate` around the steps drives the training.

        This is strict, as a script is refused for it: a count that only decides when to log or save
        does not.
        """
        if self.counter is None or self.counter in self.assigned:
            return False
        trained, optimizers = self._with_views(trained), self._with_views(optimizers)
        derived = frozenset([self.counter])
        for one in self.body:
            calls = {called(c) for c in calls_in(one.node) if roots(c.func) & optimizers}
            trains = "step" in calls or "backward" in map(called, calls_in(one.node))
            if (trains or stored_into(one.node) & trained) and (one.reads | one.guards) & derived:
                return True
            derived = derived | one.binds if one.reads & derived else derived - one.binds
        return False

    def callees(self, name: str) -> list[str]:
        """List the functions whose result the loop assigns to `name`."""
        return [
            ast.unparse(one.node.value.func)
            for one in self.body
            if isinstance(one.node, ast.Assign) and isinstance(one.node.value, ast.Call)
            if one.binds == {name}
        ]

    def hooked(self, trained: Set[str]) -> list[str]:
        """List the modules and parameters that get a hook which the loop never removes."""
        calls = [
            c for one in self.body if not isinstance(one.node, SCOPES) for c in calls_in(one.node)
        ]
        if any("remove" in called(call) for call in calls):
            return []
        return [
            ast.unparse(call.func.value)
            for one in self.body
            if isinstance(one.node, ast.Expr) and isinstance(call := one.node.value, ast.Call)
            if isinstance(call.func, ast.Attribute) and _HOOKS.fullmatch(call.func.attr)
            if roots(call.func) & self._with_views(trained)
        ]

    def copied_on_some_ranks(self, trained: Set[str]) -> list[str]:
        """List the copies and averages of the weights that only some ranks keep."""
        trained = self._with_views(trained)
        copies = union(
            one.binds
            for one in self.body
            if _copies(one, trained)
            and {"deepcopy", "clone"} & set(map(called, calls_in(one.node)))
        )
        everywhere = union(one.binds for one in self.body if one.node not in self.on_some_ranks)
        updates = {one.node: _averaged_into(one.node, trained) for one in self.body}
        some = union(names for node, names in updates.items() if node in self.on_some_ranks)
        others = union(names for node, names in updates.items() if node not in self.on_some_ranks)
        return sorted(((copies & self.read_after) - everywhere) | (some - others))

    def installed(self) -> list[tuple[str, str]]:
        """List each attribute or item that is assigned a call's result, with the callee."""
        return [
            (ast.unparse(target), ast.unparse(one.node.value.func))
            for one in self.body
            if isinstance(one.node, ast.Assign) and isinstance(one.node.value, ast.Call)
            for target in one.node.targets
            if isinstance(target, ast.Attribute | ast.Subscript)
        ]

    def _reaches_training(self, at: int, trained: Names, optimizers: Names) -> bool:
        """In the order of the statements, as validation often uses the training's names again."""
        derived = self.body[at].changes
        for one in (*self.body[at + 1 :], *self.body[:at]):
            if _drives(one, trained, optimizers) & derived:
                return True
            derived = derived | one.changes if one.reads & derived else derived - one.binds
        return bool(_drives(self.body[at], trained, optimizers))

    def _with_views(self, names: Set[str]) -> Names:
        """Such as `group` in `for group in optimizer.param_groups`."""
        found = frozenset(names)
        for one in self.body:
            if isinstance(one.node, ast.Assign) and _viewed(one.node.value) & found:
                found |= one.binds
        return found

    def _sources(self, names: Names) -> Names:
        while True:
            more = union(one.reads | one.guards for one in self.body if one.changes & names)
            if more <= names:
                return names
            names |= more


def read_flow(module: ast.Module, first_line: int, line: int) -> DataFlow | None:
    """Analyse the loop that draws its next item at `line`, or else the next loop over the steps."""
    if not (function := scope_at(module, first_line)):
        return None
    own = list(own_statements(function.body))
    loops = [one for one in own if isinstance(one, ast.For | ast.While)]
    around = [one for one in loops if one.lineno <= line <= (one.end_lineno or 0)]
    results = union(
        names_in(one, ast.Store)
        for one in own
        if isinstance(one, ast.Assign) and one.lineno <= line <= (one.end_lineno or 0)
    )
    later = [one for one in loops if one.lineno > line]
    named = [one for one in later if names_in(one, ast.Load) & results]
    loop = next(iter(around or named or later), None)
    return _read_loop(function, loop) if loop else None


def read_all_flows(module: ast.Module) -> None:
    """Analyse every loop that may be the training loop, so that a recovery finds it cached."""
    for function in (one for one in ast.walk(module) if isinstance(one, ast.FunctionDef)):
        loops = (one for one in own_statements(function.body) if isinstance(one, ast.For))
        for loop in (one for one in loops if "micro_batches" in map(called, calls_in(one))):
            if flow := read_flow(module, first_line_of(function), loop.lineno):
                flow.roles(frozenset(), frozenset())


@cached
def scope_at(module: ast.Module, first_line: int) -> Scope | None:
    """Return the function that begins at a line or, for 0, the module itself."""
    if not first_line:
        return module
    functions = (one for one in ast.walk(module) if isinstance(one, ast.FunctionDef))
    return next((one for one in functions if first_line_of(one) == first_line), None)


@cached
def _read_loop(function: Scope, loop: ast.For | ast.While) -> DataFlow:
    own = list(own_statements(function.body))
    drawn = names_in(loop.target, ast.Store) if isinstance(loop, ast.For) else frozenset()
    body, read_first = read_block(loop.body, bound=drawn)
    rest = [one for one in own if one.lineno > (loop.end_lineno or 0) and not blocks_of(one)]
    after, _ = read_block(rest)
    return DataFlow(body, after, read_first, _counter(loop), _on_some_ranks(own), loop.end_lineno)


def _on_some_ranks(statements: Sequence[ast.stmt]) -> set[ast.AST]:
    """Those under `if run.rank == 0`, or under a flag that was set to that."""
    flags: set[str] = set()
    found: set[ast.AST] = set()
    for one in statements:
        if isinstance(one, ast.Assign) and _picks_a_rank(one.value, flags):
            flags |= names_in(one, ast.Store)
        if isinstance(one, ast.If) and _picks_a_rank(one.test, flags):
            found.update(own_statements(one.body))
    return found


def _picks_a_rank(test: ast.expr, flags: Set[str]) -> bool:
    match test:
        case ast.BoolOp(op=ast.And(), values=values):
            return any(_picks_a_rank(one, flags) for one in values)
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[ast.Constant()]):
            return ast.unparse(left).rpartition(".")[2] in ("rank", "get_rank()")
    return isinstance(test, ast.Name) and test.id in flags


@cached
def read_function(module: ast.Module, first_line: int) -> DataFlow | None:
    """Analyse the whole body of a function that the loop calls."""
    if not (function := _functions_by_line(module).get(first_line)):
        return None
    block = function.body
    body, read_first = read_block(block if isinstance(block, list) else [ast.Return(block)])
    arguments = frozenset(n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg))
    return DataFlow(body, [], read_first, arguments=arguments)


@cached
def _functions_by_line(module: ast.Module) -> dict[int, ast.FunctionDef | ast.Lambda]:
    """Of several that begin on one line, the outermost."""
    found: dict[int, ast.FunctionDef | ast.Lambda] = {}
    for one in ast.walk(module):
        if isinstance(one, ast.Lambda):
            found.setdefault(one.lineno, one)
        elif isinstance(one, ast.FunctionDef):
            found.setdefault(first_line_of(one), one)
    return found


def first_line_of(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _counter(loop: ast.For | ast.While) -> str | None:
    match loop:
        case ast.For(
            target=ast.Tuple(elts=[ast.Name(id=name), _]),
            iter=ast.Call(func=ast.Name(id="enumerate"), args=[_, *start], keywords=keywords),
        ) if all(isinstance(one, ast.Constant) for one in (*start, *(k.value for k in keywords))):
            return name
    return None


@cached
def _drives(one: Statement, trained: Names, optimizers: Names) -> Names:
    found = union(names_in(c, ast.Load) for c in calls_in(one.node) if called(c) == "backward")
    if stored_into(one.node) & trained:
        found |= one.reads
    if isinstance(one.node, ast.Expr):
        found |= _shared_calls(one.node, optimizers)
    return found | one.guards if found else found


@cached
def _involves(one: Statement, trained: Names) -> Names:
    found = _shared_calls(one.node, trained)
    leaves = isinstance(one.node, ast.Break | ast.Continue | ast.Return)
    return found | one.guards if found or leaves else found


@cached
def _copies(one: Statement, trained: Names) -> bool:
    """Such as the best weights so far, which the script may only save, after the loop."""
    return any(called(c) in _COPIES and names_in(c, ast.Load) & trained for c in calls_in(one.node))


def _averaged_into(node: ast.AST, trained: Names) -> Names:
    """Such as `ema` in `ema.update(model)` or `update_ema(ema, model)`, whenever that begins."""
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return frozenset()
    if not called(call).startswith("update") or "bn" in called(call):
        return frozenset()
    given = union(map(_whole_model, call.args))
    named = frozenset(filter(_AVERAGES.search, roots(call.func) | given)) - {called(call)}
    takes_weights = (given - named) & trained or (named & trained and not call.args)
    return named if takes_weights else frozenset()


def _whole_model(node: ast.AST) -> Names:
    """The name in `model`, `model.module` or `model.parameters()`, but not in one of its values."""
    match node:
        case ast.Call(func=ast.Attribute(value=inner, attr="parameters" | "state_dict")):
            return _whole_model(inner)
        case ast.Attribute(value=inner, attr="module"):
            return _whole_model(inner)
    return frozenset([node.id] if isinstance(node, ast.Name) else [])


def _shared_calls(node: ast.AST, names: Names) -> Names:
    """All that goes into a call with one of `names`."""
    calls = [names_in(call, ast.Load) for call in calls_in(node) if called(call) not in REPORTS]
    return union(one for one in calls if one & names)


def _viewed(node: ast.AST) -> Names:
    if not isinstance(node, ast.Call):
        parts = [node.value] if isinstance(node, ast.Attribute | ast.Subscript) else []
        parts += node.elts if isinstance(node, ast.Tuple | ast.List) else []
        return union(map(_viewed, parts)) if parts else roots(node)
    return union(map(_viewed, [node.func, *node.args] if called(node) in _VIEWS else []))
