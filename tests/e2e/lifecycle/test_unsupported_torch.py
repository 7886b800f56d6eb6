"""A job whose torch lacks a private name that Regrow needs."""

import pytest

from sharding import sharded_job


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
