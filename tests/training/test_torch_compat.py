"""A torch that lacks a private name is refused at the start."""

import ast
import re

import pytest

from harness import ROOT
from regrow.training import torch_compat
from sharding import sharded_job

# Those of other libraries, and those that the code does without if they are missing.
NOT_REQUIRED = {
    *("_current_frames", "_exit", "_asdict", "_fields", "_replace", "_no_split_modules"),
    *("_getframe", "_rand", "_attn_implementation", "_metadata", "_distributed_c10d"),
    *("_fsdp_param_group", "_overlap_with_ddp"),  # looked up inside `torch_compat.required`
    "_rewind",  # Regrow's own
}


def test_every_private_name_that_training_uses_is_checked():
    nodes = [
        node
        for path in ROOT.glob("training/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    used = {node.attr for node in attributes} - own
    used |= {
        name.name for node in imports if node.module.startswith("torch") for name in node.names
    }
    checked = set(re.findall(r"\w+", (ROOT / "training/torch_compat.py").read_text()))
    assert {name for name in used if re.match("_[^_]", name)} - checked - NOT_REQUIRED == set()


def test_this_torch_has_them_all():
    assert torch_compat.require_for_training() is None
    assert torch_compat.require_for_sharding() is None


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        pytest.param(
            "torch.distributed.tensor.debug",
            "_clear_sharding_prop_cache",
            marks=pytest.mark.extended,
        ),
    ],
)
def test_a_job_is_refused_before_its_first_step_with_the_versions_that_work(site, module, name):
    (site.folder / "sitecustomize.py").write_text(f"import {module} as module\ndel module.{name}")
    job = sharded_job(site, {}, nodes=1, env={"PYTHONPATH": str(site.folder)})
    said = job.run(code=2).stderr
    assert f"lacks {module}.{name}" in said
    assert "works with torch 2.11 and 2.13" in said
    assert not job.notes("samples")
