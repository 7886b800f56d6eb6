"""Names of modules that are spelled in strings, where a stale one would fail in silence."""

import ast
import importlib
import importlib.util
import re
from pathlib import Path

from regrow.infra.agent import main
from regrow.infra.agent.common import lazy_modules
from regrow.infra.agent.workers import child_main, usage

USED = {
    "WATCHDOG": ["start"],
    "FILE_READS": ["start", "is_looping", "BadInput"],
    "FRAMEWORK_HOOKS": ["install"],
    "FRAMES": ["read_file_ahead"],
    "SHARD_WRITER": [],
    "PROTECT": ["protect"],
    "RECIPE_LOOP": [],
    "MEMORY_PAGES": ["use_huge_heap"],
    "SEEDS": ["seed_set_up"],
    "NVML": ["start", "read"],
    "S3_STORAGE": ["NodeStorage"],
}


def agent_sources():
    return [ast.parse(path.read_bytes()) for path in Path(main.__file__).parent.rglob("*.py")]


def test_every_module_that_the_agent_names_has_what_it_is_asked_for():
    listed = {name for name in vars(lazy_modules) if name.isupper()}
    assert listed == {*USED, "PRELOADED"}
    for name in lazy_modules.PRELOADED:
        importlib.import_module(name)
    assert importlib.util.find_spec(lazy_modules.RECIPE_LOOP)  # its libraries are an extra
    text = "\n".join(map(ast.unparse, agent_sources()))
    direct = re.findall(r"import_module\(lazy_modules\.(\w+)\)\.(\w+)", text)
    assert "SHARD_WRITER" in dict(direct)
    for name, member in [*direct, *((key, one) for key in USED for one in USED[key])]:
        assert hasattr(importlib.import_module(getattr(lazy_modules, name)), member)


def test_the_agent_names_modules_in_one_list_only():
    spelled = [
        node.value
        for tree in agent_sources()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.match(r"regrow\.\w+\.", str(node.value))
    ]
    listed = [*lazy_modules.PRELOADED, *(getattr(lazy_modules, name) for name in USED)]
    assert sorted(spelled) == sorted([*listed, main.__package__, child_main.__name__])


def test_a_dumped_stack_leaves_out_the_frames_that_started_the_script():
    inner, outer = '  File "train.py", line 9 in step', '  File "train.py", line 20 in <module>'
    started = [f'  File "{one.__file__}", line 1 in run' for one in (child_main, main)]
    dump = "\n".join(["Thread 0x1 (most recent call first):", inner, outer, *started])
    assert usage.script_frames(dump) == [outer, inner]
