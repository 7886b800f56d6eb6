"""Prefect's private names are used in one module, whose patches precede every flow."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import regrow
from regrow.infra.prefect import compat

# They have no underscore, but Prefect does not document them either.
UNDOCUMENTED = {"flow_engine", "task_engine", "run_results", "task_run_assets"}

PATCHED = """
import {module}
from prefect import flow_engine
from prefect._flow_run_suspension import FlowRunSuspensionRequest

for patched in (flow_engine.maintain_concurrency_lease, FlowRunSuspensionRequest.mark_requested):
    assert patched.__module__ == {compat!r}, patched
"""


def private_names(source):
    """Those that the source imports from Prefect, or reaches through what it has imported."""
    nodes, imported, names = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
            if next(filter(None, parts)) == "prefect":
                imported.add(alias.asname or alias.name.partition(".")[0])
                names += parts
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root = ast.unparse(node).partition(".")[0]
            names += [node.attr] if root in imported or node.attr in UNDOCUMENTED else []
    return {name for name in names if name.startswith("_") or name in UNDOCUMENTED}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("def f():\n  from prefect._internal.threads import loop", {"_internal"}),
        ("from prefect.states import _helper, Failed", {"_helper"}),
        ("import prefect.flow_engine", {"flow_engine"}),
        ("from prefect import Task as T\nT._run.__doc__", {"_run", "__doc__"}),
        ("from prefect import flow\nfrom own import _helper\nself._flow", set()),
    ],
)
def test_each_way_to_a_private_name_is_seen(source, found):
    assert private_names(source) == found


def test_only_the_compat_module_uses_private_names_of_prefect():
    folders = [one.resolve() for one in Path(regrow.__file__).parent.iterdir() if one.is_dir()]
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    users = {path for path in sources if private_names(path.read_text())}
    assert users == {Path(compat.__file__).resolve()}


@pytest.mark.parametrize("flow", ["train", "retrain", "govern"])
def test_loading_a_flow_as_a_deployment_does_patches_prefect(flow):
    script = PATCHED.format(module=f"regrow.flows.{flow}", compat=compat.__name__)
    subprocess.run([sys.executable, "-c", script], check=True)
