"""Which of a training loop's variables matter to the training, read from the function's source.

The answer errs towards too many, as a variable that is restored needlessly does no harm.
"""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

Names = frozenset[str]

# Calls that only report what they are given, and calls that hand out a part of it.
_REPORTS = {"print", "log", "debug", "info", "warning", "write", "format", "append"}
_REPORTS |= {"set_postfix", "set_description", "add_scalar", "add_scalars", "log_metrics"}
_VIEWS = {"zip", "enumerate", "list", "tuple", "reversed", "items", "values", "state_dict"}
_VIEWS |= {
    f"{prefix}{noun}"
    for prefix in ("", "named_")
    for noun in ("parameters", "buffers", "modules", "children")
}
_COPIES = {"state_dict", "deepcopy"}
_IN_PLACE = {"add_", "sub_", "mul_", "lerp_", "copy_", "index_copy_", "index_add_", "scatter_"}
_AVERAGES = re.compile(r"(?i)(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])")
_HOOKS = re.compile(r"register_(forward_|full_backward_|backward_)?(pre_)?hook")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# Every recovery asks the same questions of the same statements, while the job waits.
_cached = functools.lru_cache(maxsize=16384)


class Role(IntEnum):
    """How strongly a variable affects the training."""

    USED = 0  # the loop names it
    INVOLVED = 1  # it goes into a call with the model, or decides on one or on the loop's end
    DRIVING = 2  # it goes into the loss, the optimizer or an assignment to the model


class _Statement(NamedTuple):
    node: ast.AST
    reads: Names
    guards: Names  # what decides whether it runs
    binds: Names
    changes: Names  # also in place


@dataclass(frozen=True)
class DataFlow:
    """The statements of a loop or a function, with the names that each reads and changes."""

    body: Sequence[_Statement]
    after: Sequence[_Statement]
    read_first: Names  # in a step, before anything is surely assigned to them
    counter: str | None = (
        None  # of an `enumerate` around the steps, which starts anew at each entry
    )
    on_some_ranks: Set[ast.AST] = frozenset()
    last_line: int | None = None
    arguments: Names = frozenset()

    @functools.cached_property
    def used(self) -> Names:
        return _union(one.reads | one.binds for one in self.body)

    @functools.cached_property
    def assigned(self) -> Names:
        return _union(one.binds for one in self.body)

    @functools.cached_property
    def changed(self) -> Names:
        return _union(one.changes for one in self.body)

    @functools.cached_property
    def read_after(self) -> Names:
        return _union(one.reads for one in self.after)

    def roles(self, trained: Set[str], optimizers: Set[str]) -> dict[str, Role]:
        """Give each name in the loop its role.

        `trained` are the names that lead to a model or an optimizer, and `optimizers` those that
        lead to an optimizer.
        """
        trained, optimizers = self._with_views(trained), self._with_views(optimizers)
        driving = self._sources(_union(_drives(one, trained, optimizers) for one in self.body))
        involved = self._sources(_union(_involves(s, trained) for s in (*self.body, *self.after)))
        copies = _union(one.changes for one in self.body if _copies(one, trained))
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
            for call in _calls(one.node)
            if _called(call) == "next" and call.args and _roots(call.args[0]) & self.read_first
            if self._reaches_training(at, trained, optimizers)
        ]

    def feeding_calls(self, trained: Set[str], optimizers: Set[str]) -> list[ast.Call]:
        """List the calls whose result drives the training or is returned, except saves."""
        body = [s for s in self.body if not any("save" in _called(c) for c in _calls(s.node))]
        flow = DataFlow(body, [], self.read_first)
        trained, optimizers = self._with_views(trained), self._with_views(optimizers)
        return [
            call
            for at, one in enumerate(body)
            if not isinstance(one.node, _SCOPES) and (calls := _calls(one.node))
            if flow._reaches_training(at, trained, optimizers) or flow._is_returned(at)
            for call in calls
        ]

    def attributes(self, owner: str) -> tuple[Names, Names]:
        """Return the attributes of `owner` that reach the method's result, and those it changes."""
        returned: set[str] = set()
        changed: set[str] = set()
        assigned: set[str] = set()
        for at, one in enumerate(self.body):
            stored, read = (_attributes(one.node, owner, use) for use in (ast.Store, ast.Load))
            read |= stored if isinstance(one.node, ast.AugAssign) else set()
            returned |= read - assigned if self._is_returned(at) else set()
            changed |= stored | _filled(one.node, owner)
            assigned |= set() if one.guards else stored
        return frozenset(returned), frozenset(changed)

    def recurrent_attributes(self, owner: str) -> Names:
        """Return the attributes of a method's `owner` that carry values from earlier calls.

        A cache does not count. It is refilled under a test of what it holds, and grows only to fit
        an argument. Nor does a scratch buffer, which the method writes before it reads it.
        """
        returned, changed = self.attributes(owner)
        tests_itself = self._tests_stored_values(owner, changed)
        arguments = self._derived_from(self.arguments - {owner})
        found, seen = set[str](), set[str]()
        for at, one in enumerate(self.body):
            stored, read = (_attributes(one.node, owner, use) for use in (ast.Store, ast.Load))
            updated = stored if isinstance(one.node, ast.AugAssign) else stored & read
            read_later = set().union(
                *(_attributes(s.node, owner, ast.Load) for s in self.body[at + 1 :])
            )
            filled = _filled(one.node, owner)
            if _overwrites(one.node) and not (read - filled) & changed:
                filled -= read_later - seen
            seen |= read if not isinstance(one.node, ast.expr) else set()
            refills = bool(one.guards) and tests_itself
            if _only_casts(one.node) or (refills and one.guards & arguments):
                continue
            found |= filled | updated | (set() if refills else stored & returned)
        return frozenset(found)

    def _tests_stored_values(self, owner: str, changed: Names) -> bool:
        """Directly, through a local variable or through another method."""
        aliases = _union(
            one.binds for one in self.body if _attributes(one.node, owner, ast.Load) & changed
        )
        return any(
            _attributes(one.node, owner, ast.Load) & changed
            or one.reads & aliases
            or any(_attribute(call.func, owner) for call in _calls(one.node))
            for one in self.body
            if isinstance(one.node, ast.expr)
        )

    def _derived_from(self, names: Names) -> Names:
        for one in self.body:
            names |= one.binds if one.reads & names else frozenset()
        return names

    def _is_returned(self, at: int) -> bool:
        derived = self.body[at].changes
        for one in self.body[at + 1 :]:
            if isinstance(one.node, ast.Return) and one.reads & derived:
                return True
            derived = derived | one.changes if one.reads & derived else derived
        return isinstance(self.body[at].node, ast.Return)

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
            calls = {_called(c) for c in _calls(one.node) if _roots(c.func) & optimizers}
            trains = "step" in calls or "backward" in map(_called, _calls(one.node))
            if (trains or _stored_into(one.node) & trained) and (one.reads | one.guards) & derived:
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
            c for one in self.body if not isinstance(one.node, _SCOPES) for c in _calls(one.node)
        ]
        if any("remove" in _called(call) for call in calls):
            return []
        return [
            ast.unparse(call.func.value)
            for one in self.body
            if isinstance(one.node, ast.Expr) and isinstance(call := one.node.value, ast.Call)
            if isinstance(call.func, ast.Attribute) and _HOOKS.fullmatch(call.func.attr)
            if _roots(call.func) & self._with_views(trained)
        ]

    def copied_on_some_ranks(self, trained: Set[str]) -> list[str]:
        """List the copies and averages of the weights that only some ranks keep."""
        trained = self._with_views(trained)
        copies = _union(
            one.binds
            for one in self.body
            if _copies(one, trained) and {"deepcopy", "clone"} & set(map(_called, _calls(one.node)))
        )
        everywhere = _union(one.binds for one in self.body if one.node not in self.on_some_ranks)
        updates = {one.node: _averaged_into(one.node, trained) for one in self.body}
        some = _union(names for node, names in updates.items() if node in self.on_some_ranks)
        others = _union(names for node, names in updates.items() if node not in self.on_some_ranks)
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
            more = _union(one.reads | one.guards for one in self.body if one.changes & names)
            if more <= names:
                return names
            names |= more


def read_flow(module: ast.Module, first_line: int, line: int) -> DataFlow | None:
    """Analyse the loop that draws its next item at `line`, or else the next loop over the steps."""
    if not (function := _function_at(module, first_line)):
        return None
    own = list(_own_statements(function.body))
    loops = [one for one in own if isinstance(one, ast.For | ast.While)]
    around = [one for one in loops if one.lineno <= line <= (one.end_lineno or 0)]
    results = _union(
        _names(one, ast.Store)
        for one in own
        if isinstance(one, ast.Assign) and one.lineno <= line <= (one.end_lineno or 0)
    )
    later = [one for one in loops if one.lineno > line]
    named = [one for one in later if _names(one, ast.Load) & results]
    loop = next(iter(around or named or later), None)
    return _read_loop(function, loop) if loop else None


def read_all_flows(module: ast.Module) -> None:
    """Analyse every loop that may be the training loop, so that a recovery finds it cached."""
    for function in (one for one in ast.walk(module) if isinstance(one, ast.FunctionDef)):
        loops = (one for one in _own_statements(function.body) if isinstance(one, ast.For))
        for loop in (one for one in loops if "micro_batches" in map(_called, _calls(one))):
            if flow := read_flow(module, _first_line(function), loop.lineno):
                flow.roles(frozenset(), frozenset())


@_cached
def _function_at(module: ast.Module, first_line: int) -> ast.FunctionDef | None:
    functions = (one for one in ast.walk(module) if isinstance(one, ast.FunctionDef))
    return next((one for one in functions if _first_line(one) == first_line), None)


@_cached
def _read_loop(function: ast.FunctionDef, loop: ast.For | ast.While) -> DataFlow:
    own = list(_own_statements(function.body))
    body: list[_Statement] = []
    after: list[_Statement] = []
    read_first: set[str] = set()
    drawn = _names(loop.target, ast.Store) if isinstance(loop, ast.For) else frozenset()
    _read(loop.body, frozenset(), drawn, body, read_first)
    rest = [one for one in own if one.lineno > (loop.end_lineno or 0) and not _blocks(one)]
    _read(rest, frozenset(), frozenset(), after, set())
    return DataFlow(
        body, after, frozenset(read_first), _counter(loop), _on_some_ranks(own), loop.end_lineno
    )


def _on_some_ranks(statements: Sequence[ast.stmt]) -> set[ast.AST]:
    """Those under `if run.rank == 0`, or under a flag that was set to that."""
    flags: set[str] = set()
    found: set[ast.AST] = set()
    for one in statements:
        if isinstance(one, ast.Assign) and _picks_a_rank(one.value, flags):
            flags |= _names(one, ast.Store)
        if isinstance(one, ast.If) and _picks_a_rank(one.test, flags):
            found.update(_own_statements(one.body))
    return found


def _picks_a_rank(test: ast.expr, flags: Set[str]) -> bool:
    match test:
        case ast.BoolOp(op=ast.And(), values=values):
            return any(_picks_a_rank(one, flags) for one in values)
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[ast.Constant()]):
            return ast.unparse(left).rpartition(".")[2] in ("rank", "get_rank()")
    return isinstance(test, ast.Name) and test.id in flags


def read_function(module: ast.Module, first_line: int) -> DataFlow | None:
    """Analyse the whole body of a function that the loop calls."""
    for one in ast.walk(module):
        if isinstance(one, ast.Lambda) and one.lineno == first_line:
            block: list[ast.stmt] = [ast.Return(one.body)]
        elif isinstance(one, ast.FunctionDef) and _first_line(one) == first_line:
            block = one.body
        else:
            continue
        body: list[_Statement] = []
        read_first: set[str] = set()
        _read(block, frozenset(), frozenset(), body, read_first)
        arguments = frozenset(n.arg for n in ast.walk(one.args) if isinstance(n, ast.arg))
        return DataFlow(body, [], frozenset(read_first), arguments=arguments)
    return None


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _counter(loop: ast.For | ast.While) -> str | None:
    match loop:
        case ast.For(
            target=ast.Tuple(elts=[ast.Name(id=name), _]),
            iter=ast.Call(func=ast.Name(id="enumerate"), args=[_, *start], keywords=keywords),
        ) if all(isinstance(one, ast.Constant) for one in (*start, *(k.value for k in keywords))):
            return name
    return None


def _read(
    block: Sequence[ast.stmt], guards: Names, bound: Names, into: list[_Statement], first: set[str]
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
        inner = guards | _union(head.reads for head in heads if decides)
        blocks, test = _blocks(statement), _plain_test(statement)
        before = tested[test][1] if test in tested else [bound] * len(blocks)
        ends = [
            _read(one, inner, bound | known, into, first)
            for one, known in zip(blocks, before, strict=True)
        ]
        tested |= {test: (heads[0].reads, ends)} if test else {}
        changed = _union(one.changes for one in into[begin:])
        tested = {text: one for text, one in tested.items() if not one[0] & changed}
        if isinstance(statement, ast.If | ast.Match):
            bound = frozenset.intersection(*ends)
        elif ends:
            bound = ends[0]
    return bound


def _plain_test(statement: ast.stmt) -> str:
    """The condition of an `if`, unless a call in it could give another answer next time."""
    is_plain = isinstance(statement, ast.If) and not _calls(statement.test)
    return ast.dump(_heads(statement)[0]) if is_plain else ""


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


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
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


def _own_statements(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for inner in _blocks(statement):
            yield from _own_statements(inner)


def _describe(node: ast.AST, guards: Names) -> _Statement:
    inner = {one.arg for one in ast.walk(node) if isinstance(one, ast.arg)}
    for one in ast.walk(node):
        inner |= _names(one.target, ast.Store) if isinstance(one, ast.comprehension) else set()
    reads, binds = _names(node, ast.Load) - inner, _names(node, ast.Store) - inner
    if isinstance(node, _SCOPES):
        reads, binds = reads - binds, frozenset([node.name])
    if isinstance(node, ast.AugAssign):
        reads |= binds
    changes = binds | _stored_into(node)
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        is_method = isinstance(call.func, ast.Attribute)
        if is_method and (_called(call) not in _REPORTS or _called(call) == "append"):
            changes |= _roots(call.func)
    return _Statement(node, reads, guards, binds, changes)


@_cached
def _drives(one: _Statement, trained: Names, optimizers: Names) -> Names:
    found = _union(_names(c, ast.Load) for c in _calls(one.node) if _called(c) == "backward")
    if _stored_into(one.node) & trained:
        found |= one.reads
    if isinstance(one.node, ast.Expr):
        found |= _shared_calls(one.node, optimizers)
    return found | one.guards if found else found


@_cached
def _involves(one: _Statement, trained: Names) -> Names:
    found = _shared_calls(one.node, trained)
    leaves = isinstance(one.node, ast.Break | ast.Continue | ast.Return)
    return found | one.guards if found or leaves else found


@_cached
def _copies(one: _Statement, trained: Names) -> bool:
    """Such as the best weights so far, which the script may only save, after the loop."""
    return any(_called(c) in _COPIES and _names(c, ast.Load) & trained for c in _calls(one.node))


def _averaged_into(node: ast.AST, trained: Names) -> Names:
    """Such as `ema` in `ema.update(model)` or `update_ema(ema, model)`, whenever that begins."""
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return frozenset()
    if not _called(call).startswith("update") or "bn" in _called(call):
        return frozenset()
    given = _union(map(_whole_model, call.args))
    named = frozenset(filter(_AVERAGES.search, _roots(call.func) | given)) - {_called(call)}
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
    calls = [_names(call, ast.Load) for call in _calls(node) if _called(call) not in _REPORTS]
    return _union(one for one in calls if one & names)


def _viewed(node: ast.AST) -> Names:
    if not isinstance(node, ast.Call):
        parts = [node.value] if isinstance(node, ast.Attribute | ast.Subscript) else []
        parts += node.elts if isinstance(node, ast.Tuple | ast.List) else []
        return _union(map(_viewed, parts)) if parts else _roots(node)
    return _union(map(_viewed, [node.func, *node.args] if _called(node) in _VIEWS else []))


@_cached
def _stored_into(node: ast.AST) -> Names:
    return _union(
        _roots(one)
        for one in ast.walk(node)
        if isinstance(one, ast.Attribute | ast.Subscript) and isinstance(one.ctx, ast.Store)
    )


def _attribute(node: ast.AST, owner: str) -> str:
    match node:
        case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name == owner:
            return attribute
    return ""


def _attributes(node: ast.AST, owner: str, use: type[ast.expr_context]) -> set[str]:
    used = (one for one in ast.walk(node) if isinstance(getattr(one, "ctx", None), use))
    return {_attribute(one, owner) for one in used} - {""}


def _overwrites(node: ast.AST) -> bool:
    """Such as `self.buffer[:n] = x` or `self.buffer.copy_(x)`."""
    return isinstance(node, ast.Assign) or any(_called(call) == "copy_" for call in _calls(node))


def _only_casts(node: ast.AST) -> bool:
    """Such as `self.mask = self.mask.to(x.device)`."""
    match node:
        case ast.Assign(value=ast.Call(func=ast.Attribute(value=ast.Attribute(), attr=method))):
            return method in ("to", "type_as", "cuda", "half", "float")
    return False


def _filled(node: ast.AST, owner: str) -> set[str]:
    found = set()
    for one in ast.walk(node):
        match one:
            case ast.Subscript(value=held, ctx=ast.Store()):
                found.add(_attribute(held, owner))
            case ast.Attribute(value=held, attr="append" | "appendleft" | "extend" | "insert"):
                found.add(_attribute(held, owner))
            case ast.Attribute(value=held, attr=method) if method in _IN_PLACE:
                found.add(_attribute(held, owner))
    return found - {""}


def _roots(node: ast.AST) -> Names:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return frozenset([node.id] if isinstance(node, ast.Name) else [])


@_cached
def _calls(node: ast.AST) -> tuple[ast.Call, ...]:
    return tuple(one for one in ast.walk(node) if isinstance(one, ast.Call))


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


@_cached
def _names(node: ast.AST, use: type[ast.expr_context]) -> Names:
    return frozenset(
        one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, use)
    )


def _union(sets: Iterable[Names]) -> Names:
    return frozenset().union(*sets)
