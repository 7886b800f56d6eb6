"""Code that recognizes Regrow's own files by their paths must survive a move of those files."""

import ast
import importlib.util
import os
import sys
from pathlib import Path

import pytest

import regrow
from regrow.core.common.package import PACKAGE_ROOT, path_suffix
from regrow.core.health import stacks
from regrow.infra.providers import bundle
from regrow.training.distributed import transfer
from regrow.training.health import stack_frames
from regrow.training.reduction import exact, exchange, external

SOURCES = [
    Path(folder, name)
    for folder, _, names in os.walk(PACKAGE_ROOT, followlinks=True)
    for name in names
    if name.endswith(".py")
]


def modules_named_by_path():
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("path_suffix"):
                yield ast.literal_eval(node.args[0])


def test_the_root_is_the_folder_that_every_module_is_imported_from():
    assert PACKAGE_ROOT.name == "regrow"
    assert all(Path(one.__file__).is_relative_to(PACKAGE_ROOT) for one in (regrow, stacks, exact))


def test_every_module_that_is_recognized_by_its_path_exists():
    names = list(modules_named_by_path())
    assert len(names) >= 7
    for name in names:
        assert importlib.util.find_spec(name).origin.endswith(path_suffix(name))


def test_no_module_finds_the_package_by_its_own_depth():
    assert [path.name for path in SOURCES if "(__file__).parents[" in path.read_text()] == []


def test_the_wheel_for_nodes_holds_every_module():
    files = bundle.wheel()[1]
    assert {f"regrow/{path.relative_to(PACKAGE_ROOT)}" for path in SOURCES} <= files.keys()


@pytest.mark.parametrize("module", [exact, exchange, external, transfer])
def test_a_stack_inside_the_reduction_is_not_the_script_s_own_code(module):
    assert stacks.is_own_code([("/work/train.py", "main")])
    assert not stacks.is_own_code([("/work/train.py", "main"), (module.__file__, "finish")])


def test_a_thread_that_waits_for_a_peer_s_message_counts_as_waiting():
    seen = []

    class Message:
        def wait(self):
            seen.append(stack_frames.is_waiting(sys._getframe(), pending=False))

    Message().wait()
    transfer.wait_for([Message()])
    assert seen == [False, True]
