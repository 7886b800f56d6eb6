"""Reads the parts of a snapshot that a rank wants from the vaults, from several at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from regrow.core import boxes, healing
from regrow.core import vault_messages as vm
from regrow.core.boxes import Box
from regrow.core.memory import Copy
from regrow.training.encoding import dtype_named
from regrow.training.manifest import Manifest, Piece
from regrow.training.snapshot import Targets
from regrow.training.vaults import Line, Lines, side_by_side


class _Read(NamedTuple):
    piece: Piece
    dtype: torch.dtype
    overlap: Box
    into: torch.Tensor  # as large as the overlap

    @property
    def rows(self) -> Box:
        return self.overlap.rows_of(self.piece.box)

    @property
    def span(self) -> tuple[int, int]:
        skipped, width = self.rows.start_in(self.piece.box), self.dtype.itemsize
        return self.piece.start + skipped * width, self.rows.volume * width


def manifest_of(lines: Lines, copy: Copy) -> Manifest:
    return Manifest.model_validate_json(lines.ask(copy.vault, vm.Describe(id=copy.id)).manifest)


def pull(
    lines: Lines,
    sources: Sequence[Sequence[Copy]],
    targets: Targets,
    while_waiting: Callable[[], None],
) -> None:
    """`sources` has the copies of each part. Only as many parts are looked at as are needed."""
    [jobs] = side_by_side(lambda _: list(_plan(lines, sources, targets)), [None], while_waiting)

    def fetch(job: tuple[Copy, list[_Read]]) -> None:
        with lines.borrowed(job[0].vault) as line:
            _fetch(line, *job)

    side_by_side(fetch, jobs, while_waiting)


def read_piece(line: Line, copy: Copy, manifest: Manifest, path: str) -> torch.Tensor:
    piece, dtype = manifest.pieces[path], dtype_named(manifest.head.tensors[path][0])
    tensor = torch.empty(piece.box.sizes, dtype=dtype)
    if tensor.numel():
        _fetch(line, copy, [_Read(piece, dtype, piece.box, tensor)])
    return tensor


def _plan(
    lines: Lines, sources: Sequence[Sequence[Copy]], targets: Targets
) -> Iterator[tuple[Copy, list[_Read]]]:
    coverage = boxes.Coverage({path: box for path, (box, _) in targets.items()})
    # What the script has not listed may be in one rank's copy alone.
    for copies in [*sources, *([one] for some in sources for one in some[1:])]:
        if not coverage.missing:
            return
        first, reads = manifest_of(lines, copies[0]), {}
        for path, piece in first.pieces.items():
            if overlap := coverage.take(path, piece.box):
                box, tensor = targets[path]
                dtype = dtype_named(first.head.tensors[path][0])
                reads[path] = _Read(piece, dtype, overlap, tensor[overlap.within(box)])
        sizes = {path: read.span[1] for path, read in reads.items()}
        others = copies[1 : max(sum(sizes.values()) // healing.LEAST_BYTES_A_SENDER, 1)]
        alike = [copies[0], *(one for one in others if _is_alike(manifest_of(lines, one), first))]
        # A second connection keeps the link busy while the first waits for new pages.
        alike *= 2 if len(alike) == 1 and sum(sizes.values()) >= healing.LEAST_BYTES_A_SENDER else 1
        for copy, paths in zip(alike, boxes.deal(sizes, len(alike)), strict=True):
            if paths:
                yield copy, [reads[path] for path in paths]
    if coverage.missing:
        raise LookupError(f"no snapshot has all of `{min(coverage.missing)}`")


def _is_alike(one: Manifest, other: Manifest) -> bool:
    return (one.pieces, one.head.tensors) == (other.pieces, other.head.tensors)


@torch.no_grad()
def _fetch(line: Line, copy: Copy, reads: list[_Read]) -> None:
    line.ask(vm.Read(id=copy.id, spans=[read.span for read in reads]))
    for read in reads:
        into, rows = read.into, read.rows
        fits = into.is_cpu and into.is_contiguous() and into.dtype == read.dtype
        if fits and rows == read.overlap:
            line.read_into(into)
        else:
            line.read_into(arrived := torch.empty(rows.sizes, dtype=read.dtype))
            into.copy_(arrived[read.overlap.within(rows)])
