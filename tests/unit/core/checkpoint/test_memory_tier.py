"""The memory tier's rules, and those for sharded jobs and for `every: auto`."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from regrow.core.checkpoint import chunking, layout, peer_transfer, snapshot_policy
from regrow.core.checkpoint.chunking import Chunk
from regrow.core.checkpoint.snapshot_policy import (
    SnapshotCopy,
    SnapshotLabel,
    SnapshotProgress,
    SnapshotSetKey,
)
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.common.units import Interval
from regrow.core.config.spec import CheckpointSpec
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.protocol.messages import SnapshotAddress
from regrow.core.recovery import scaling
from simulation.scenario import Scenario


def copy(node, key, part, parts=2, rank=None, live=False):
    facts = {"rank": part if rank is None else rank, "part": part, "parts": parts, "live": live}
    label = SnapshotLabel(key=SnapshotSetKey(*key), sharded=True, **facts)
    return SnapshotCopy(address=SnapshotAddress(node=node, host="", port=0), id=0, label=label)


@st.composite
def grids(draw, shape):
    """A cut of a matrix into blocks, of which some may be empty."""
    edges = [[0, *sorted(draw(st.lists(st.integers(0, n), max_size=3))), n] for n in shape]
    return [
        Chunk((top, left), (bottom - top, right - left))
        for top, bottom in pairwise(edges[0])
        for left, right in pairwise(edges[1])
    ]


@given(grids((7, 5)), grids((7, 5)))
def test_any_sharding_is_made_up_from_any_other_and_no_element_is_read_twice(before, after):
    whole, everything = np.arange(1, 36).reshape(7, 5), Chunk.whole((7, 5))
    for wanted in after:
        coverage, found = chunking.ChunkCoverage({"w": wanted}), np.zeros(wanted.sizes, int)
        for piece in before * 2:
            if overlap := coverage.take("w", piece):
                rows, flat = overlap.rows_of(piece), whole[piece.within(everything)].ravel()
                run = flat[rows.start_in(piece) :][: rows.volume].reshape(rows.sizes)
                found[overlap.within(wanted)] += run[overlap.within(rows)]
        assert not coverage.missing
        assert (found == whole[wanted.within(everything)]).all()


def test_a_set_counts_only_when_every_part_of_it_is_there():
    old = [copy("a", (1, 4), 0), copy("a", (1, 4), 1)]
    half = [copy("a", (1, 6), 0), copy("b", (1, 6), 0)]
    assert snapshot_policy.newest_set(old + half, 0) == old
    assert snapshot_policy.newest_set(half, 0) == []
    assert snapshot_policy.newest_set([copy("a", (1, 6), 0), copy("b", (2, 6), 1)], 0) == []


def test_a_set_of_an_undone_or_unfinished_step_is_not_used():
    keys = [(1, 9), (2, 4), (2, 5), (2, 6, True)]
    copies = [copy("a", key, 0, parts=1) for key in keys]
    assert snapshot_policy.newest_set(copies, 0)[0].label.key == SnapshotSetKey(2, 5)
    assert snapshot_policy.newest_set(copies[:1] + copies[3:], 2) == []


def test_a_rank_reads_its_own_node_first_and_else_from_several():
    copies = [copy(f"n{rank}", (1, 1), rank % 2, rank=rank) for rank in range(12)]
    own, other = snapshot_policy.sources(copies, "n3", 3, 12)
    assert [one.address.node for one in own] == ["n3"]
    assert len({one.address.node for one in other}) == peer_transfer.MAX_SENDERS
    assert [one.senders for one in peer_transfer.plan_transfers([0, 1, 3], 4)] == [[0, 1, 3]]


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), max_size=30))
def test_the_last_good_set_is_never_dropped_and_at_most_three_are_held(steps):
    """Each step says whether the last snapshot is slow, whether one is taken, and if that fails."""
    progress, failed, under_way = SnapshotProgress(), False, None
    held, good = set(), []

    def end():
        nonlocal failed, under_way
        if under_way:
            key, fails = under_way
            good.extend([] if fails else [key])
            failed, under_way = failed or fails, None

    for number, (slow, taken, fails) in enumerate(steps):
        if not slow:
            end()
        progress = progress.after_reduction(busy=under_way is not None, failed=failed)
        failed &= under_way is not None
        assert progress.replicated is None or progress.replicated in held.intersection(good)
        if taken:
            end()
            key = SnapshotSetKey(1, number)
            held = held - snapshot_policy.outdated(held, key, progress.keep) | {key}
            progress, under_way = progress.after_snapshot(key), (key, fails)
        assert len(held) <= 3


def test_snapshots_take_their_budget_and_no_more():
    assert 0.1 / (0.1 + snapshot_policy.cooldown_seconds(None, 0.1)) == pytest.approx(0.05)
    assert snapshot_policy.cooldown_seconds(Interval(seconds=30), 0.1) == 30


def test_auto_follows_young_and_daly():
    quiet = layout.failure_rate(256, 0, 10**6)
    assert 1 / quiet / 3600 == pytest.approx(7.8125)
    assert layout.young_daly(60, quiet) == pytest.approx(math.sqrt(2 * 60 * 7.8125 * 3600))
    assert layout.failure_rate(4, 10, 10 * 3600) == pytest.approx(1 / 3600)
    assert layout.failure_rate(4, 1, 5) == pytest.approx(1 / 3600)
    assert (layout.young_daly(0.001, 1), layout.young_daly(600, 1e-9)) == (30, 3600)
    assert [layout.is_due(CheckpointSpec(), 7, since, 90) for since in (89, 90)] == [0, 1]


def offer(rank, step, generation=1, run="run"):
    facts = {"job": "job", "epoch": 1, "sha256": {}, "time": step + generation / 10}
    marker = layout.CheckpointMarker(step=step, generation=generation, run_id=run, **facts)
    return layout.CheckpointCandidate(rank, step, f"/disk/{step}", marker)


def test_other_nodes_disks_count_but_not_for_another_run_or_an_undone_step():
    def best(*offers):
        return [(one.rank, one.step) for one in layout.best_first(offers, "run")]

    assert best(offer(0, 4), offer(1, 4), offer(1, 8)) == [(1, 8), (0, 4)]
    assert best(offer(0, 4), offer(1, 8, run="earlier")) == [(0, 4)]
    assert best(offer(0, 4, generation=2), offer(1, 8)) == [(0, 4)]


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("snapshot_every", "auto", None),
        ("snapshot_every", False, "never"),
        ("snapshot_every", "3 steps", Interval(steps=3)),
        ("snapshot_memory", "1.5 GB", 1_500_000_000),
        ("snapshot_memory", "2GiB", 2**31),
    ],
)
def test_settings_survive_being_stored(field, text, value):
    stored = CheckpointSpec(**{field: text}).model_dump_json()
    assert getattr(CheckpointSpec.model_validate_json(stored), field) == value


@pytest.mark.parametrize("fields", [{"snapshot_every": "often"}, {"snapshot_memory": 64}])
def test_a_setting_that_could_mean_anything_is_refused(fields):
    with pytest.raises(ValidationError, match="must be"):
        CheckpointSpec(**fields)


@pytest.mark.parametrize("why", ["scale", "notice"])
def test_a_node_with_shards_leaves_only_once_steps_flow_without_it(why):
    world = Scenario(3, elastic={"min_nodes": 2, "max_nodes": 3})
    world.sharded = True
    world.run_for(10)
    if why == "scale":
        world.record(ev.ScaleRequested(nodes=2, reason=""))
    else:
        world.inject(world.state.members[0], "notice")
    kinds = [type(one) for one in world.run_for(20).events]
    after = kinds[kinds.index(ev.RanksPaused) :]
    assert after.index(ev.StepsFlowing) < after.index(ev.NodeRetired)


def test_snapshots_from_before_a_corruption_or_a_fall_to_storage_are_not_trusted():
    state = Scenario(2, 0).run_for(10).state
    number = state.generation.number
    corruption = ev.WorkerFailed(generation=number, how="corruption", error="")
    assert apply(state, corruption).progress.trusted_from == number + 1
    for tier, trusted_from in (("storage", number), ("memory", 0), ("in-process", 0)):
        restored = ev.StateRestored(generation=number, step=1, rung=tier, reason="")
        assert (
            apply(
                replace(state, progress=replace(state.progress, trusted_from=0)), restored
            ).progress.trusted_from
            == trusted_from
        )


def test_under_tensor_parallelism_a_micro_batch_has_work_for_several_ranks():
    world = Scenario(1, 0, elastic={"min_nodes": 1, "max_nodes": 16})
    state = replace(world.state, elasticity=replace(world.state.elasticity, batch=(4, 1)))
    assert scaling.useful_size(state, world.spec, 16) == 4
    assert (
        scaling.useful_size(
            replace(state, layout=ParallelLayout(ranks_per_batch=2)), world.spec, 16
        )
        == 8
    )
