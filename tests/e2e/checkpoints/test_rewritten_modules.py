"""A module that one rank writes, over a copy that the run has packed."""

import pytest

import without_prefect

JOB = """
import pathlib, torch.distributed as dist
dist.init_process_group("gloo")
folder = pathlib.Path(__file__).parent
if dist.get_rank() == 0:
    (folder / "gen.py").write_text("X = 20")
dist.barrier()
import gen
(folder / f"got-{dist.get_rank()}").write_text(str(gen.X))
dist.destroy_process_group()
"""


@pytest.mark.extended
def test_both_ranks_of_a_job_import_it(bare_site):
    (bare_site.folder / "gen.py").write_text("X = 1")
    without_prefect.run(bare_site.script(JOB, nodes=2))
    assert [(bare_site.folder / f"got-{rank}").read_text() for rank in (0, 1)] == ["20", "20"]
