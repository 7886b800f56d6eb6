"""A module that the job writes under a computed name, over a copy that the run has packed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from regrow.infra.agent.workers.scratch import NodeScratch
from regrow.infra.jobs import specs
from regrow.infra.state import sources

SCRIPT = """
import os, pathlib, shutil, sys
folder = pathlib.Path("cfg")
if sys.argv[1] == "0":
    {write}
from cfg import gen
print(gen.X)
"""
OPEN = "open(folder / 'gen.py', 'w').write('X = 20')"


def begin(write):
    """Returns a function that runs a rank, each on a node of its own."""
    Path("cfg").mkdir()
    Path("draft").mkdir()
    Path("cfg/gen.py").write_text("X = 1")
    Path("draft/gen.py").write_text("X = 20")
    Path("train.py").write_text(SCRIPT.format(write=write))
    code = sources.Sources(specs.from_command(["train.py"], {"name": "job"})).pack()

    def rank(number, *, run="first", watched=True):
        (scratch := NodeScratch(Path(f"node-{number}/scratch").absolute())).prepare()
        scratch.run = run
        scratch.write_code(code, None, ".")
        env = os.environ | scratch.variables(1, 0) | {"PYTHONPATH": str(scratch.imports)}
        env |= {"REGROW_WATCH": "1"} if watched else {}
        words = [sys.executable, "train.py", str(number)]
        return subprocess.run(words, env=env, capture_output=True, text=True)

    return rank


@pytest.mark.parametrize(
    ("write", "watched"),
    [
        (OPEN, True),
        (OPEN, False),  # as in a process that a worker starts
        ("os.replace('draft/gen.py', folder / 'gen.py')", False),
        ("shutil.rmtree(folder); os.rename('draft', folder)", False),
    ],
)
def test_every_node_imports_what_one_has_written_and_another_run_does_not(write, watched):
    rank = begin(write)
    assert [rank(number, watched=watched).stdout for number in (0, 1)] == ["20\n", "20\n"]
    assert rank(1, run="second", watched=watched).stdout == "1\n"


def test_a_write_that_the_others_cannot_be_told_of_is_refused():
    rank = begin(OPEN)
    Path("cfg/__pycache__").touch()
    assert "BadInput: The job writes" in rank(0).stderr
    assert Path("cfg/gen.py").read_text() == "X = 1"
