"""What a method does with its object's attributes, read from its source."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from regrow.core.reproducibility.dataflow import DataFlow
from regrow.core.reproducibility.statements import Names, Statement, called, calls_in, union

_IN_PLACE = {"add_", "sub_", "mul_", "lerp_", "copy_", "index_copy_", "index_add_", "scatter_"}


class AttributeUse(NamedTuple):
    """The attributes of its object that a method uses, by what it does with them."""

    returned: Names  # what they hold at the call reaches the result
    changed: Names
    recurrent: Names  # they carry values from earlier calls


class _Access(NamedTuple):
    """A statement, with the attributes that it reads, assigns, and writes into in place."""

    statement: Statement
    read: Names
    assigned: Names
    filled: Names

    @property
    def updated(self) -> Names:
        """Assigned a value that is computed from their last one."""
        is_augmented = isinstance(self.statement.node, ast.AugAssign)
        return self.assigned if is_augmented else self.assigned & self.read


def attribute_use(flow: DataFlow, owner: str) -> AttributeUse:
    """Analyse a method, which calls its object `owner`.

    A cache is not recurrent. It is refilled under a test of what it holds, and grows only to fit
    an argument. Nor is a scratch buffer, which the method writes before it reads it.
    """
    accesses = [_access(one, owner) for one in flow.body]
    returned = _returned(flow, accesses)
    changed = union(one.assigned | one.filled for one in accesses)
    may_cache = _tests_stored_values(accesses, owner, changed)
    from_arguments = _derived_from(flow.arguments - {owner}, flow.body)
    recurrent: set[str] = set()
    for access, scratch in zip(accesses, _scratch_buffers(accesses, changed), strict=True):
        statement = access.statement
        refills = may_cache and bool(statement.guards)
        if _only_casts(statement.node) or (refills and statement.guards & from_arguments):
            continue
        recurrent |= (access.filled - scratch) | access.updated
        if not refills:
            recurrent |= access.assigned & returned
    return AttributeUse(returned, changed, frozenset(recurrent))


def _access(statement: Statement, owner: str) -> _Access:
    node = statement.node
    read, assigned = _attributes(node, owner, ast.Load), _attributes(node, owner, ast.Store)
    return _Access(statement, read, assigned, _filled(node, owner))


def _returned(flow: DataFlow, accesses: Sequence[_Access]) -> Names:
    returned, replaced = set[str](), set[str]()
    for at, access in enumerate(accesses):
        if at in flow.returning:
            returned |= (access.read | access.updated) - replaced
        if not access.statement.guards:
            replaced |= access.assigned
    return frozenset(returned)


def _scratch_buffers(accesses: Sequence[_Access], changed: Names) -> list[Names]:
    """For each statement, the attributes that it overwrites before the method reads them."""
    last_read = {name: at for at, access in enumerate(accesses) for name in access.read}
    buffers, read_before = list[Names](), set[str]()
    for at, access in enumerate(accesses):
        node = access.statement.node
        is_fresh = _overwrites(node) and not (access.read - access.filled) & changed
        written = access.filled - read_before if is_fresh else frozenset()
        buffers.append(frozenset(name for name in written if last_read[name] > at))
        if not isinstance(node, ast.expr):  # a test may look at a buffer's size
            read_before |= access.read
    return buffers


def _tests_stored_values(accesses: Sequence[_Access], owner: str, changed: Names) -> bool:
    """Directly, through a local variable or through another method."""
    aliases = union(one.statement.binds for one in accesses if one.read & changed)
    return any(
        one.read & changed
        or one.statement.reads & aliases
        or any(_attribute(call.func, owner) for call in calls_in(one.statement.node))
        for one in accesses
        if isinstance(one.statement.node, ast.expr)
    )


def _derived_from(names: Names, statements: Sequence[Statement]) -> Names:
    for one in statements:
        if one.reads & names:
            names |= one.binds
    return names


def _attribute(node: ast.AST, owner: str) -> str:
    match node:
        case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name == owner:
            return attribute
    return ""


def _attributes(node: ast.AST, owner: str, use: type[ast.expr_context]) -> Names:
    used = (one for one in ast.walk(node) if isinstance(getattr(one, "ctx", None), use))
    return frozenset(_attribute(one, owner) for one in used) - {""}


def _overwrites(node: ast.AST) -> bool:
    """Such as `self.buffer[:n] = x` or `self.buffer.copy_(x)`."""
    return isinstance(node, ast.Assign) or any(called(call) == "copy_" for call in calls_in(node))


def _only_casts(node: ast.AST) -> bool:
    """Such as `self.mask = self.mask.to(x.device)`."""
    match node:
        case ast.Assign(value=ast.Call(func=ast.Attribute(value=ast.Attribute(), attr=method))):
            return method in ("to", "type_as", "cuda", "half", "float")
    return False


def _filled(node: ast.AST, owner: str) -> Names:
    found = set()
    for one in ast.walk(node):
        match one:
            case ast.Subscript(value=held, ctx=ast.Store()):
                found.add(_attribute(held, owner))
            case ast.Attribute(value=held, attr="append" | "appendleft" | "extend" | "insert"):
                found.add(_attribute(held, owner))
            case ast.Attribute(value=held, attr=method) if method in _IN_PLACE:
                found.add(_attribute(held, owner))
    return frozenset(found) - {""}
