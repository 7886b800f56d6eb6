"""Modules that the source names in strings, where no import or type check would notice a move."""

import ast
import re
from pathlib import Path

from source_files import modules

_NAME = re.compile(r"regrow\.(?:cli|core|flows|infra|tasks|training)\b[\w.]*")


def _strings(kind):
    for module, path in modules().items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, kind):
                yield module, node


def _resolves(name):
    """To a module, or to something that a module defines."""
    parts = name.rstrip(".").split(".")
    for length in range(len(parts), 1, -1):
        if path := modules().get(".".join(parts[:length])):
            return all(_defines(path, part) for part in parts[length:])
    return False


def _defines(path: Path, name):
    return re.search(rf"^\s*((def|class) {name}\b|{name}\b *[:=])", path.read_text(), re.MULTILINE)


def test_each_module_that_a_string_names_exists():
    named = {
        (module, name)
        for module, node in _strings(ast.Constant)
        if isinstance(node.value, str)
        for name in _NAME.findall(node.value)
    }
    assert len(named) > 15
    assert [one for one in sorted(named) if not _resolves(one[1])] == []


def test_a_name_that_is_stale_would_be_noticed():
    assert _resolves("regrow.flows.train")
    assert _resolves("regrow.flows.train.train_job")
    assert not _resolves("regrow.flows.moved")
    assert not _resolves("regrow.flows.train.renamed")


def test_no_name_of_a_module_is_built_from_pieces():
    built = [
        (module, ast.unparse(node))
        for module, node in _strings(ast.JoinedStr)
        if re.search(_NAME.pattern + r"\{", ast.unparse(node))
    ]
    assert built == []
