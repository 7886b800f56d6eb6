import pytest
import torch

import signalled
from harness import on_ranks


@pytest.mark.extended
def test_a_signal_to_one_rank_at_any_moment_stops_all_at_the_same_step(tmp_path):
    on_ranks(3, signalled.main, tmp_path)
    first, *others = (torch.load(tmp_path / f"{rank}.pt") for rank in range(3))
    assert len(first) == signalled.TRIALS
    assert others == [first, first]
