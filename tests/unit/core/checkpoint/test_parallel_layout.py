"""The division of the state among ranks, and what a journal says of the layout and the adapter."""

from itertools import accumulate

import pytest

from harness import FIXTURES
from regrow.core.common.adapters import OWN_LOOP, RUN_STEPS
from regrow.core.common.parallel_layout import ParallelLayout
from regrow.core.job import events as ev
from regrow.core.job.fold import apply
from regrow.core.job.state import JobState
from regrow.infra.state import journal

FOUR_RANKS = ParallelLayout(data_size=2, ranks_per_batch=2)


def test_ranks_with_the_same_shards_copy_the_same_part():
    layouts = [FOUR_RANKS.with_shards("abab", rank) for rank in range(4)]
    assert [(one.part, one.parts) for one in layouts] == [(0, 2), (1, 2), (0, 2), (1, 2)]
    assert all(one.sharded for one in layouts)


def test_shards_get_an_undo_copy_only_if_another_rank_has_them_too():
    replicated = FOUR_RANKS.with_shards("abab", 1)
    assert replicated.for_undo(1) == replicated
    assert FOUR_RANKS.with_shards("abcd", 1).for_undo(1) is None
    assert ParallelLayout().for_undo(0) is None


@pytest.mark.parametrize("name", ["journal-1", "journal-2", "journal-3"])
def test_a_stored_journal_yields_the_adapter_and_the_layout(name):
    events = list(journal.JournalReader(FIXTURES / f"{name}.jsonl").read())
    states = list(accumulate(events, apply, initial=JobState()))
    at = next(at for at, event in enumerate(events) if isinstance(event, ev.StateRestored))
    assert (states[1].adapter, states[at + 1].adapter) == (OWN_LOOP, RUN_STEPS)
    assert states[at + 1].layout == ParallelLayout(data_size=states[at].world_size)

    sharded = events[at].model_copy(update={"sharded": True, "ranks_per_batch": 2})
    layout = apply(states[at], sharded).layout
    assert (layout.sharded, layout.ranks_per_batch) == (True, 2)
