"""The `elastic` section of a job file: the sizes that a job may have, and when it changes size."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from regrow.core.common.fields import ONE_OR_MORE, Section
from regrow.core.common.units import Seconds, Wait, Whole, whole_number

Size = Annotated[Whole, Field(ge=1, le=100_000)]


def _each_size_once(config: object) -> object:
    """Refuse a size that is given twice, such as 2 and 2.0, which YAML takes for two keys."""
    sizes = Counter(filter(None, map(whole_number, config)) if isinstance(config, dict) else ())
    if twice := [size for size, times in sizes.items() if times > 1]:
        raise ValueError(f"has the size {twice[0]} twice. Keep one")
    return config


class SizeOverrides(Section):
    """The training settings that change at one size."""

    micro_batch: Whole | None = Field(default=None, ge=1)
    lr: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class ElasticSpec(Section):
    """The numbers of nodes that a job may run on, and how soon it grows or shrinks."""

    min_nodes: Size | None = None
    max_nodes: Size | None = None
    step: Size | None = None
    sizes: Annotated[list[Size], ONE_OR_MORE, Field(min_length=1)] | None = None
    grace: Seconds = 600.0
    scale_up_after: Wait = 60.0
    shrink_after: Wait = 30.0
    stable_for: Wait | None = None
    max_backoff: Wait = 600.0
    scale_config: Annotated[dict[Size, SizeOverrides], BeforeValidator(_each_size_once)] = {}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        low, high = self.min_nodes, self.max_nodes
        if self.step and self.sizes:
            raise ValueError("has both `step` and `sizes`. Keep one")
        if low and high and low > high:
            raise ValueError(f"has min_nodes {low} above max_nodes {high}. Swap or change them")
        for size in self.sizes or ():
            if not (low or size) <= size <= (high or size):
                bound = f"below min_nodes {low}" if size < (low or 0) else f"above max_nodes {high}"
                raise ValueError(f"has {size} in `sizes`, which is {bound}. Change either")
        return self

    @property
    def allowed(self) -> Sequence[int]:
        """The allowed numbers of nodes, in rising order."""
        assert self.min_nodes
        assert self.max_nodes
        return self.sizes or range(self.min_nodes, self.max_nodes + 1, self.step or 1)

    def explain_sizes(self) -> str:
        """Describe the allowed sizes for a message."""
        sizes = self.allowed
        if self.sizes or len(sizes) < 4:
            return ", ".join(map(str, sizes))
        steps = f" in steps of {self.step}" if (self.step or 1) > 1 else ""
        return f"{sizes[0]} to {sizes[-1]}{steps}"

    def completed(self, nodes: int | None) -> Self:
        """Return a copy with every default filled in. `nodes` is the starting size, if given."""
        sizes = self.sizes and sorted(set(self.sizes))
        low = self.min_nodes or (sizes[0] if sizes else 1)
        high = self.max_nodes or (sizes[-1] if sizes else nodes)
        if not high:
            raise ValueError("elastic.max_nodes: is required. Add it, or `nodes` to stand for it")
        stable = self.scale_up_after if self.stable_for is None else self.stable_for
        complete = self.model_copy(
            update={
                "min_nodes": low,
                "max_nodes": max(high, low),
                "sizes": sizes,
                "stable_for": stable,
            }
        )
        complete._check_sizes(nodes)
        return complete

    def _check_sizes(self, nodes: int | None) -> None:
        if self.step and len(self.allowed) == 1 and self.min_nodes != self.max_nodes:
            raise ValueError(
                f"elastic.step: {self.step} leads from min_nodes {self.min_nodes} past max_nodes "
                f"{self.max_nodes}, so the job could never grow. Lower it"
            )
        named = [("nodes", nodes), *(("elastic.scale_config", size) for size in self.scale_config)]
        for key, size in named:
            if size and size not in self.allowed:
                raise ValueError(
                    f"{key}: {size} is not a size that `elastic` allows ({self.explain_sizes()}). "
                    "Change either"
                )
