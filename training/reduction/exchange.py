"""Sends partial sums of gradients between the ranks.

Over gloo they are tagged messages, which copy nothing and cannot get out of order with the script's
own collectives. NCCL has no tags, so there they are collectives.

Sends are waited for last. gloo never fails a send that finds its connection just closed, but it
does fail the receive that waits for the answer.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from regrow.core.data import sum_tree
from regrow.training.distributed import nccl, transfer
from regrow.training.distributed.process_group import RankInfo

# The older name is deprecated from torch 2.13, and the newer is missing before it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_SMALL_TAG = 0x52670000  # far from any that a script would pick

Works = list[dist.Work | None]


def has_tags() -> bool:
    """Whether the backend has tagged point-to-point messages."""
    return not nccl.is_in_use()


def sum_small(row: torch.Tensor, rank_info: RankInfo) -> torch.Tensor:
    """Sum a small tensor over all ranks."""
    row = row.to(rank_info.comm_device)
    if not has_tags():
        dist.all_reduce(row)
        return row
    return transfer.tree_sum(row, _SMALL_TAG)


def _rows(positions: list[int], device: torch.device) -> slice | torch.Tensor:
    """Return an index for these rows. Evenly spaced ones are a view, which needs no copy."""
    step = positions[1] - positions[0] if positions[1:] else 1
    if positions == list(range(positions[0], positions[-1] + 1, step)):
        return slice(positions[0], positions[-1] + 1, step)
    return torch.tensor(positions, device=device)


class GradientExchange:
    """An all-reduce with a fixed order of addition.

    Each rank receives one slice of every partial sum, finishes the tree for it, and shares the
    result. That goes bucket by bucket. A bucket is a range of the row, which the ranks divide
    evenly.
    """

    def __init__(
        self, rank_info: RankInfo, count: int, buckets: Sequence[slice], like: torch.Tensor
    ) -> None:
        self.tagged = has_tags()
        self._rank, self._size, self._device = (
            rank_info.rank,
            rank_info.world_size,
            rank_info.comm_device,
        )
        # Each rank starts with a different peer, so that they do not all queue for the same.
        self._peers = [(self._rank + step) % self._size for step in range(1, self._size)]
        self._span = range(count)
        self._subtrees = [
            sum_tree.subtrees(self._span, sum_tree.share(count, rank, self._size))
            for rank in range(self._size)
        ]
        self._spans = [span for of_rank in self._subtrees for span in of_rank]
        levels = [] if self.tagged else sum_tree.levels(self._span, self._spans)
        self._levels = [tuple(_rows(side, self._device) for side in level) for level in levels]
        self._buckets = buckets
        self._incoming = [
            like.new_empty(len(self._spans), len(like[one]) // self._size, device=self._device)
            for one in buckets
        ]
        self._in_flight: dict[int, tuple[dict[range, torch.Tensor], Works, Works]] = {}

    def send(self, bucket: int, sums: Sequence[torch.Tensor]) -> None:
        """Start sending a bucket of this rank's `sums`, which must not change until `finish`."""
        incoming = self._incoming[bucket]
        parts = dict(zip(self._spans, incoming, strict=True)) if self.tagged else {}
        slices = [row[self._buckets[bucket]].to(self._device).view(self._size, -1) for row in sums]
        works: Works = []
        sends: Works = []
        self._in_flight[bucket] = parts, works, sends
        if self.tagged:
            tag = _SMALL_TAG + 1 + 2 * bucket
            for peer in self._peers:
                works += [dist.irecv(parts[span], peer, tag=tag) for span in self._subtrees[peer]]
                sends += [dist.isend(one[peer], peer, tag=tag) for one in slices]
            parts |= zip(
                self._subtrees[self._rank], (one[self._rank] for one in slices), strict=True
            )
            return
        if len(slices) > 1:
            outgoing = torch.stack(slices, dim=1).flatten(0, 1)
        else:
            outgoing = slices[0] if slices else incoming.new_empty(0, incoming.shape[1])
        splits = list(map(len, self._subtrees)), [len(slices)] * self._size
        works.append(dist.all_to_all_single(incoming, outgoing, *splits, async_op=True))

    def finish(self, result: torch.Tensor) -> None:
        """Put the total in `result`, once every bucket is sent. The rank's own sums stay intact."""
        gathered = result.to(self._device)
        gathers: Works = []
        all_sends: Works = []
        for bucket, (parts, works, sends) in self._in_flight.items():
            whole = gathered[self._buckets[bucket]]
            slices, tag = whole.view(self._size, -1), _SMALL_TAG + 2 + 2 * bucket
            own = slices[self._rank]
            if self.tagged:
                gathers += [dist.irecv(slices[peer], peer, tag=tag) for peer in self._peers]
            self._wait(works)
            if self.tagged:
                self._add_up(parts, own)
                all_sends += sends + [dist.isend(own, peer, tag=tag) for peer in self._peers]
            else:
                rows = self._incoming[bucket]
                for left, right in self._levels:  # one kernel for each level, not each rank
                    rows[left] += rows[right]
                gathers.append(_all_gather(whole, rows[0], async_op=True))
        self._wait(gathers + all_sends)
        self._in_flight.clear()
        result.copy_(gathered)

    def _add_up(self, parts: dict[range, torch.Tensor], out: torch.Tensor) -> None:
        own = [parts[span] for span in self._subtrees[self._rank]]

        def add(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            # The two are never both this rank's own, or it would have added them already.
            return right.add_(left) if any(left is one for one in own) else left.add_(right)

        if self._span in parts:
            out.copy_(parts[self._span])
        else:
            left, right = (
                sum_tree.finish(half, parts, add) for half in sum_tree.halves(self._span)
            )
            torch.add(left, right, out=out)

    def _wait(self, works: Works) -> None:
        if self.tagged:
            transfer.wait_for(works)
            return
        for work in works:
            assert work
            work.wait()  # under NCCL it is the stream that waits
