"""Plans the two runs of `regrow verify`, one undisturbed and one disturbed, and compares them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from regrow.core.common.model import Model
from regrow.core.config.elastic_spec import ElasticSpec
from regrow.core.config.metrics_spec import MetricsSpec
from regrow.core.config.providers.registry import LocalSpec
from regrow.core.config.spec import CheckpointSpec, JobSpec

VARIABLE = "REGROW_VERIFY"  # holds a `VerifyRun` as JSON
MIN_STEPS = 4
STATE_PREFIX = "run.state."
SCRIPT_PREFIX = "script."  # before the name of a number that the loop keeps outside `state`

# Files in a run's folder. Rank 0 writes them.
RECORDS, ENDED, AWAITS_RESIZE = "records", "ended", "resize"
UNPROTECTED = "unprotected"  # an optimizer was about to step, and no loop was protected

_MAX_LOCAL_NODES = 2
_ROUNDING, _COARSE_ROUNDING, _NEAR_ZERO = 1e-3, 5e-2, 1e-6
# Adam turns the rounding of a gradient that should be zero into whole steps, as for a bias before
# a norm. So a few tensors may be far off in a sound run.
_SHARE_OFF = 0.25


class KillMarkers(NamedTuple):
    """The names of two marker files: rank 0 waits to be killed, and it has been killed."""

    awaited: str
    done: str


FIRST_KILL, SECOND_KILL = KillMarkers("loss", "lost"), KillMarkers("second-loss", "lost-again")


class VerifyRun(Model):
    """One of the two runs, with the steps at which it loses a node or is resized.

    Rank 0 waits at each such step, so that even a very short one is hit.
    """

    folder: str
    steps: int
    protected: bool = False  # the script keeps its own loop
    lose_in: int | None = None
    lose_after: int | None = None  # that step's update, before the step counts
    resize_after: int | None = None

    def disturbed(self, folder: str, steps: int, *, resizes: bool) -> Self:
        """Plan the run that loses a node twice in one step, and may then be resized."""
        lose_in = steps // 3 + 1
        after = max(lose_in + 1, 2 * steps // 3) if resizes else None
        faults = {"lose_in": lose_in, "lose_after": lose_in, "resize_after": after}
        return self.model_copy(update={"folder": folder, "steps": steps, **faults})


class TensorSummary(Model):
    """A tensor's size, digest and a sample of its values."""

    size: int
    sha256: str
    sample: list[float]  # evenly spaced elements


class StepRecord(Model):
    """The training state after one step, as rank 0 has it."""

    step: int
    ranks: int
    resumed: bool
    restored: bool = False  # as a protected worker has loaded it, before its first step
    tolerance: float
    numbers: dict[str, float]
    tensors: dict[str, TensorSummary]


class Difference(NamedTuple):
    """The first step at which the runs differ, with the values and the likely cause."""

    step: int
    values: list[str]  # the most informative first
    cause: str


class Sizes(NamedTuple):
    """The number of nodes at the start, and after the resize if there is one."""

    first: int
    resized: int | None


def tolerance(*, exact: bool, coarse: bool) -> float:
    """Return the relative difference allowed. `coarse` means less precision than float32."""
    return 0.0 if exact else _COARSE_ROUNDING if coarse else _ROUNDING


def sizes_for(spec: JobSpec) -> Sizes:
    """Choose the sizes to test. It shrinks, as growing needs micro-batches for more ranks."""
    allowed = list(spec.elastic.allowed) if spec.elastic else [spec.nodes]
    if not spec.provider.traits.local:  # this machine stands in for its nodes
        return Sizes(min(allowed[-1], _MAX_LOCAL_NODES), 1 if allowed[1:] else None)
    if not allowed[1:]:
        return Sizes(spec.nodes, None)
    at = max(allowed.index(spec.nodes), 1)
    return Sizes(allowed[at], allowed[at - 1])


def narrowed(sizes: Sizes, spec: JobSpec, divides: int) -> Sizes:
    """Choose the resize again, for a script that takes only divisors of `divides`, or none if 0."""
    if not (sizes.resized and spec.elastic):
        return sizes
    smaller = [*(one for one in spec.elastic.allowed if one < sizes.resized), sizes.resized]
    usable = [one for one in smaller if divides and not divides % one]
    return Sizes(sizes.first, max(usable, default=None))


def job_for(spec: JobSpec, name: str, verify_run: VerifyRun, sizes: Sizes) -> JobSpec:
    """Return the job for one run: local, with no checkpoints or tracker of the real job's."""
    elastic = None
    if spec.elastic and sizes.resized:
        config = {size: one for size, one in spec.elastic.scale_config.items() if size in sizes}
        # The spare takes the lost rank, however long it needs to start.
        elastic = ElasticSpec(
            sizes=[sizes.resized, sizes.first],
            scale_config=config,
            shrink_after=spec.recovery.join_timeout,
        ).completed(sizes.first)
    snapshots = {
        key: getattr(spec.checkpoints, key) for key in ("snapshot_every", "snapshot_memory")
    }
    changes = {
        "name": name,
        "env": spec.env | {VARIABLE: verify_run.model_dump_json()},
        "nodes": sizes.first,
        "spares": bool(verify_run.lose_in) + bool(verify_run.lose_after),
        "elastic": elastic,
        "provider": LocalSpec(),
        "checkpoints": CheckpointSpec().model_copy(update=snapshots),
        "metrics": MetricsSpec(),
        "team": None,
        "priority": None,
    }
    return spec.model_copy(update=changes)


def first_difference(
    expected: Sequence[StepRecord],
    disturbed: Sequence[StepRecord],
    *,
    has_scale_config: bool = False,
    protected: bool = False,
) -> Difference | None:
    """Find the first difference, in the disturbed run's order of steps, redone ones included."""
    by_step = {record.step: record for record in expected}
    varying: set[str] = set()
    for record in disturbed:
        if (other := by_step.get(record.step)) is None:
            continue
        if protected and record.ranks != other.ranks:
            found = dict(_differences(*_kept_by_a_resize(other, record)))
        else:
            found = {} if record.restored else dict(_differences(other, record))
        if not record.resumed:  # such as the time at which a step ended
            varying |= {name for name in found if name.startswith((STATE_PREFIX, SCRIPT_PREFIX))}
        if names := [name for name in found if name not in varying]:
            cause = _cause(other, record, names[0], has_scale_config, protected)
            return Difference(record.step, [found[name] for name in names], cause)
    last, reached = max(by_step), max(record.step for record in disturbed)
    if last == reached:
        return None
    value = f"the loop ended after step {reached}, and after step {last} in the undisturbed run"
    cause = "The condition that ends the loop uses something that a recovery does not restore."
    return Difference(min(last, reached) + 1, [value], cause)


def _kept_by_a_resize(expected: StepRecord, other: StepRecord) -> Iterator[StepRecord]:
    """Reduce two records to what a protected script keeps at another size.

    That is the state that it loads, and from then on the schedule. The ranks draw their own
    dropout and keep their own statistics, so the weights go another way.
    """
    for one in (expected, other):
        rates = {name: rate for name, rate in one.numbers.items() if _is_rate(name)}
        loaded = {n: t for n, t in one.tensors.items() if n.startswith(("model.", "optimizer."))}
        kept = {"numbers": rates, "tensors": loaded if other.restored else {}}
        yield one.model_copy(update=kept | {"tolerance": max(one.tolerance, _ROUNDING)})


def _is_rate(name: str) -> bool:
    return name.startswith("optimizer") and name.endswith(".lr")


def _differences(expected: StepRecord, other: StepRecord) -> Iterator[tuple[str, str]]:
    limit = max(expected.tolerance, other.tolerance)
    for name in expected.numbers | other.numbers:
        was, now = expected.numbers.get(name), other.numbers.get(name)
        # Rank 0's own sums follow the size, and a value that is as set-up left it may be absent.
        if name.startswith(SCRIPT_PREFIX) and (
            expected.ranks != other.ranks or was is None or now is None
        ):
            continue
        if not _is_close(was, now, 0.0 if name.endswith(".lr") else limit):
            shown = [
                "missing" if one is None else repr(one).removesuffix(".0") for one in (was, now)
            ]
            yield name, f"`{name}` is {shown[1]}, and {shown[0]} in the undisturbed run"
    for name in _tensors_off(expected.tensors, other.tensors, limit):
        yield name, _contrast(name, expected.tensors.get(name), other.tensors.get(name))


def _is_close(was: float | None, now: float | None, limit: float) -> bool:
    if was is None or now is None or math.isnan(was) or math.isnan(now):
        return repr(was) == repr(now)
    return math.isclose(was, now, rel_tol=limit, abs_tol=_NEAR_ZERO if limit else 0.0)


def _tensors_off(
    expected: Mapping[str, TensorSummary], other: Mapping[str, TensorSummary], limit: float
) -> list[str]:
    if not limit:
        digests = [{name: one.sha256 for name, one in run.items()} for run in (expected, other)]
        return [
            name for name in {**expected, **other} if digests[0].get(name) != digests[1].get(name)
        ]
    groups: dict[str, list[str]] = defaultdict(list)
    # Of an optimizer that is partitioned, rank 0 holds other tensors at another size.
    for name in (n for n, one in expected.items() if n in other and other[n].size == one.size):
        groups[_group_of(name)].append(name)
    found = []
    for names in groups.values():
        off = [name for name in names if _is_far(expected[name].sample, other[name].sample, limit)]
        if sum(expected[n].size for n in off) > _SHARE_OFF * sum(expected[n].size for n in names):
            found += off
    return found


def _group_of(name: str) -> str:
    """Return a tensor's group: the model, one kind of optimizer state, or one object of `state`."""
    words = name.split(".")
    return {"model": "model", "optimizer": words[-1]}.get(words[0], ".".join(words[:2]))


def _is_far(was: list[float], now: list[float], limit: float) -> bool:
    """Compare two samples by relative norm, without the infinities that a mask may hold."""
    pairs = [(a, b) for a, b in zip(was, now, strict=True) if math.isfinite(a)]
    return not math.hypot(*(a - b for a, b in pairs)) <= limit * math.hypot(*(a for a, _ in pairs))


def _contrast(name: str, expected: TensorSummary | None, other: TensorSummary | None) -> str:
    if not (expected and other):
        return f"`{name}` is only in the {'undisturbed' if expected else 'disturbed'} run"
    pairs = [(a, b) for a, b in zip(expected.sample, other.sample, strict=False) if a != b]
    if not pairs:
        return f"`{name}` has other bits than in the undisturbed run"
    was, now = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
    return f"`{name}` holds {now:.9g} where the undisturbed run has {was:.9g}"


def _cause(
    expected: StepRecord, other: StepRecord, name: str, has_scale_config: bool, protected: bool
) -> str:
    if not other.step:
        return (
            "The two runs start from other values, so nothing can be compared. Seed them: call "
            "torch.manual_seed before the model is built."
        )
    if not other.resumed:
        return (
            "Nothing had been disturbed yet, so the script does not repeat itself. Look for data "
            "or a generator without a seed, the clock, or a kernel that is not deterministic."
        )
    if other.ranks != expected.ranks and has_scale_config:
        return "`elastic.scale_config` trains differently at this size. Remove it for one result."
    if other.ranks != expected.ranks:
        suspects = (
            "run.world_size or run.rank: the rate, a seed, or statistics that each rank keeps"
        )
        if protected:
            suspects = "the world size, such as the rate or the length of its schedule"
        return (
            f"The job had gone from {expected.ranks} ranks to {other.ranks}. Look for what "
            f"depends on {suspects}."
        )
    if protected:
        what = "learning rate follows" if name.endswith(".lr") else "step uses"
        return (
            f"The {what} something that a recovery does not restore, such as a counter, a "
            "generator, an iterator or a file. List it in regrow.protect or keep it in "
            "guard.state. Under a framework, keep it in the model or in a callback's state."
        )
    if name.endswith(".lr"):
        return (
            "The learning rate follows something that a recovery does not restore. Compute it "
            "from step.number, or pass its scheduler to run.steps in `state`."
        )
    return (
        "The step uses something that a recovery does not restore, such as a counter, a "
        "generator, an iterator or a file. Keep it in run.state, or in the `state` of run.steps."
    )
