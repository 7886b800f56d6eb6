"""`regrow.protect` outside `regrow run`, and the table of the ranks' own values."""

import json

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

import regrow
from regrow.core.common.errors import BadInput
from regrow.training.protection.rank_table import RankTable


@pytest.fixture
def objects():
    model = torch.nn.Linear(2, 1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def test_a_step_is_an_innermost_pass_in_which_an_optimizer_has_stepped(objects):
    guard, seen = regrow.protect(**objects), []
    for _ in guard.loop(range(2)):
        for batch in guard.loop(range(4)):
            if batch % 2:
                objects["optimizer"].step()
                assert list(guard.loop("ab")) == ["a", "b"]  # a validation, inside the step
            seen.append(guard.step)
    for _ in guard.loop(range(9)):
        objects["optimizer"].step()
        break
    assert (seen, guard.step) == ([0, 0, 1, 1, 2, 2, 3, 3], 5)
    assert not regrow.resuming()
    assert not guard.replaying


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"best": 0.5}, "regrow.protect: `best` is a float.*guard.state"),
        ({"optimizer": None}, "regrow.protect: no Optimizer is listed"),
    ],
)
def test_what_cannot_be_saved_is_refused_also_under_plain_python(objects, changes, error):
    with pytest.raises(BadInput, match=error):
        regrow.protect(**objects | changes)


def test_a_number_is_no_loop(objects):
    with pytest.raises(BadInput, match="10 is not iterable"):
        regrow.protect(**objects).loop(10)


_NUMBERS = st.sampled_from([0, 1, True, 1.0, 2])


@seed(0)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), _NUMBERS | st.lists(st.integers(0, 1)))))
def test_the_table_follows_a_rank_s_values_and_never_changes_an_earlier_row(history):
    table, rows = RankTable(0, 1), []
    for values in history:
        table.apply(json.loads(json.dumps([table.changes(values)])))
        rows.append(table.rows[0])
    assert [json.dumps(one, sort_keys=True) for one in rows] == [
        json.dumps(one, sort_keys=True) for one in history
    ]


def test_a_list_that_has_grown_is_sent_as_its_end():
    table = RankTable(0, 1)
    table.apply([table.changes({"losses": [3.0, 2.0], "rate": 0.1})])
    changes = table.changes({"losses": [3.0, 2.0, 1.0], "rate": 0.1})
    assert changes == {"set": {}, "append": {"losses": [1.0]}, "drop": []}
