"""Decides whether a script with its own loop has the same global batch at another size."""

import ast
import math
from collections.abc import Sequence
from typing import Literal

from regrow.core.common.units import count
from regrow.core.job import events as ev

Sizing = Literal[
    "elastic",  # it is written for resizes
    "divided",  # it divides something by the world size. Its first step shows if that is the batch
    "by rank",  # it trains, and each rank's batch is fixed
    "unknown",  # the same, if it turns out to train
]

_ELASTIC = {"elastic_event_detected", "REGROW_MICRO_BATCH", "REGROW_LR"}
_TRAINS = {"backward", "Trainer", "Accelerator", "DistributedDataParallel"}
_WORLD_SIZE = {
    *("WORLD_SIZE", "GROUP_WORLD_SIZE", "get_world_size"),
    *("world_size", "num_processes", "num_replicas"),
}
_DIVIDERS = {"divmod", "chunk", "tensor_split", "array_split"}
_ROUNDERS = {"int", "round", "ceil", "floor"}
_ASSIGNMENTS_FOLLOWED = 3


def sizing(trees: Sequence[ast.Module]) -> Sizing:
    """Classify how a script sets its batch, from its source and that of the modules beside it."""
    names = set().union(*map(_names, trees))
    if names & _ELASTIC:
        return "elastic"
    nodes, sizes = [node for tree in trees for node in ast.walk(tree)], set(_WORLD_SIZE)
    assignments = [
        (_names(node.value), _names(node))
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value
    ]
    for _ in range(_ASSIGNMENTS_FOLLOWED):
        sizes.update(*[both - value for value, both in assignments if value & sizes])
    divides = any(_names(divisor) & sizes for node in nodes for divisor in _divisors(node))
    if divides or "split_batches" in names:  # with which Accelerate does so
        return "divided"
    return "by rank" if names & _TRAINS else "unknown"


def _names(tree: ast.AST) -> set[str]:
    """The identifiers, strings and keywords in a tree. Of `args.world_size`, only the last part."""
    nodes = list(ast.walk(tree))
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    keys = ("id", "attr", "value", "arg", "name")
    found = (getattr(node, key, None) for node in nodes if node not in owners for key in keys)
    return {name for name in found if isinstance(name, str)}


def _divisors(node: ast.AST) -> list[ast.expr]:
    """The divisors of an integer division or a batch split. A plain `/` is taken for a mean."""
    match node:
        case ast.BinOp(op=ast.FloorDiv(), right=by) | ast.AugAssign(op=ast.FloorDiv(), value=by):
            return [by]
        case ast.Slice(step=ast.expr() as by):
            return [by]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
            match arguments:
                case [ast.BinOp(op=ast.Div(), right=by)] if name in _ROUNDERS:
                    return [by]
            return arguments if name in _DIVIDERS else []
    return []


def is_same(before: tuple[int, int], now: tuple[int, int]) -> bool:
    """Whether two pairs of a world size and rank 0's samples make the same global batch.

    In `now`, the last ranks may have one sample fewer.
    """
    if before[0] == now[0] or before[1] == now[1]:
        return before[0] == now[0]
    return math.ceil(math.prod(before) / now[0]) == now[1]


def pin(nodes: int, *, provisional: bool = False) -> ev.SizePinned:
    """Return the event that pins the job to a size or, for 0, lets it be resized.

    A provisional pin holds a script that looks protected until its worker declares its sizes.
    """
    if not nodes:
        return ev.SizePinned(nodes=0, reason="the script listens for resizes, so it may be resized")
    reason = f"the job stays at {count(nodes, 'node')}: a resize would change the script's batch"
    if provisional:
        reason = (
            f"the job stays at {count(nodes, 'node')} unless other sizes prove to keep its batch"
        )
    return ev.SizePinned(nodes=nodes, reason=reason)


def declare(nodes: int, procs_per_node: int, max_world_size: int | None) -> ev.SizePinned:
    """Return the event by which a protected script, now on `nodes`, says which sizes it can take.

    They are those whose world size divides `max_world_size`. With None, it keeps its size.
    """
    if not max_world_size or max_world_size % (nodes * procs_per_node):
        return pin(nodes).model_copy(update={"declared": True})
    divides = max_world_size // procs_per_node
    reason = f"the script keeps its batch on any number of nodes that divides {divides}"
    return ev.SizePinned(nodes=0, divides=divides, declared=True, reason=reason)
