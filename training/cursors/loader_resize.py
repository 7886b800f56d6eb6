"""Deals the rest of an epoch out to another number of ranks."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler


def is_shard(sampler: object) -> bool:
    """Whether it is the batch sampler with which Accelerate deals whole batches out to ranks."""
    kind = type(sampler)
    return kind.__name__ == "BatchSamplerShard" and kind.__module__.startswith("accelerate.")


def rank_count(sampler: Any) -> int | None:
    """Return among how many ranks a batch sampler divides one order, or None if that is unknown."""
    if is_shard(sampler):
        inner = sampler.batch_sampler
        return sampler.num_processes if rank_count(inner) == 1 else None
    if type(sampler).__iter__ is not BatchSampler.__iter__:
        return None
    if not isinstance(sampler.sampler, DistributedSampler):
        return 1
    is_plain = type(sampler.sampler).__iter__ is DistributedSampler.__iter__
    return sampler.sampler.num_replicas if is_plain else None


def is_distributed(sampler: Any) -> bool:
    """Whether a batch sampler takes its samples from a DistributedSampler."""
    return isinstance(getattr(sampler, "sampler", None), DistributedSampler)


def rank_batch_size(sampler: Any) -> int | None:
    """Return the number of samples in one rank's batch, if a batch sampler says it."""
    size = getattr(sampler, "batch_size", None)
    if not isinstance(size, int):
        return None
    return size // sampler.num_processes if is_shard(sampler) and sampler.split_batches else size


def batches_after(sampler: Any, samples: int) -> Iterator[list[int]]:
    """Yield this rank's batches of an epoch of which all ranks together have had `samples`."""
    if is_shard(sampler):
        shard = copy.copy(sampler)
        shard.batch_sampler = _batches(sampler.batch_sampler, _rest(sampler.batch_sampler, samples))
        yield from shard
    elif is_distributed(sampler):
        yield from _batches(sampler, _own_share(sampler.sampler, samples))
    else:
        yield from _batches(sampler, _rest(sampler, samples))


def _batches(like: Any, indices: Iterator[int]) -> BatchSampler:
    return BatchSampler(indices, like.batch_size, like.drop_last)


def _rest(sampler: Any, samples: int) -> Iterator[int]:
    return itertools.islice(sampler.sampler, samples, None)


def _own_share(sampler: DistributedSampler[Any], samples: int) -> Iterator[int]:
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    order = list(whole)
    rest, ranks = order[samples:], sampler.num_replicas
    # As in the sampler itself, ranks get equal shares: the tail is dropped, or the head repeated.
    if sampler.drop_last:
        del rest[len(rest) - len(rest) % ranks :]
    else:
        rest += itertools.islice(itertools.cycle(order), -len(rest) % ranks)
    return iter(rest[sampler.rank :: ranks])
