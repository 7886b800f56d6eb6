"""The ranks start a collective of the script's at different times, as a thread does."""

import torch
import torch.distributed as dist

from regrow.training.distributed import transfer


def check():
    dist.init_process_group("gloo")
    rank, total = dist.get_rank(), torch.ones(3)
    early = dist.all_reduce(total, async_op=True) if rank == 0 else None
    assert transfer.from_all("é" * rank) == ["", "é"]
    assert transfer.from_rank_zero({"rank": rank}) == {"rank": 0}
    (early or dist.all_reduce(total, async_op=True)).wait()
    assert total.tolist() == [2, 2, 2]
    dist.destroy_process_group()
