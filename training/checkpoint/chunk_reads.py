"""Plans which saved chunks to read for the tensors that a rank wants, however each was sharded."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import torch

from regrow.core.checkpoint.chunking import Chunk, ChunkCoverage
from regrow.training.state.snapshot import Targets


class ChunkRead(NamedTuple):
    """The part of one saved chunk that is wanted, and where it goes."""

    path: str
    saved: Chunk
    overlap: Chunk
    into: torch.Tensor  # a view of the target, as large as the overlap


class ChunkSource(Protocol):
    """Saved chunks of tensors: a snapshot in memory, or a checkpoint on a disk."""

    def chunks(self, path: str) -> Iterable[Chunk]:
        """Returns the chunks that it has of one tensor."""

    def read(self, reads: list[ChunkRead]) -> None:
        """Fills each read's `into`."""


S = TypeVar("S", bound=ChunkSource)


def plan_reads(
    sources: Iterable[S], targets: Targets, shortfall: str
) -> Iterator[tuple[S, list[ChunkRead]]]:
    """Yields what to read from each source so that all of `targets` is filled once.

    It takes no more of `sources` than it needs. If they run out, it raises a `LookupError` with
    `shortfall` and the path of an unfilled tensor.
    """
    coverage = ChunkCoverage({path: wanted for path, (wanted, _) in targets.items()})
    remaining = iter(sources)
    while coverage.missing:
        if (source := next(remaining, None)) is None:
            raise LookupError(f"{shortfall} `{min(coverage.missing)}`")
        reads = []
        for path in list(coverage.missing):
            wanted, tensor = targets[path]
            for saved in source.chunks(path):
                if overlap := coverage.take(path, saved):
                    reads.append(ChunkRead(path, saved, overlap, tensor[overlap.within(wanted)]))
        yield source, reads
