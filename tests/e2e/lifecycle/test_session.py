"""A session needs neither `run.data` nor Regrow's gradient reduction."""

from pathlib import Path

import torch

import plain_loop
import without_prefect
from harness import Site


def test_a_plain_loop_over_a_session_recovers_to_the_same_weights(tmp_path):
    site = Site(tmp_path)
    job = site.script(Path(plain_loop.__file__).read_text(), nodes=2)
    without_prefect.run(job)
    site.assert_nothing_left()
    plain_loop.train()
    restores = [(one["rung"], one["step"]) for one in job.events("state_restored")]
    assert restores == [("new", 0), ("in-process", 4)]
    assert job.checkpoints()[-1] == 8
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"2-{rank}.pt"), torch.load("1-0.pt"), rtol=0, atol=0)
