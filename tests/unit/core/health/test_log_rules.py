import pytest

from regrow.core.config.health_spec import LogRule
from regrow.core.health.log_rules import LogRuleTracker


def tracker(**keys):
    return LogRuleTracker(LogRule(**{"name": "rule", "pattern": r"loss (\S+)", **keys}), began=100)


def test_only_a_match_from_the_start_of_a_line_is_a_start():
    late, prompt = tracker(start_within=10), tracker(start_within=10)
    late.read(0, "the loss 1", 105)
    prompt.read(3, "loss 1", 105)
    assert [late.is_late_to_start(now) for now in (110, 111, 112)] == [False, True, False]
    assert not prompt.is_late_to_start(111)


def test_each_rank_that_has_matched_must_match_again_until_it_is_done():
    rule = tracker(repeat_within=10)
    assert rule.gone_quiet(1000) is None
    rule.read(1, "loss 1", 1000)
    rule.read(0, "loss 1", 1008)
    assert rule.gone_quiet(1010) is None
    assert rule.gone_quiet(1011)[0] == 1
    rule.forget(1)
    assert rule.gone_quiet(1011) is None
    rule.restart_timers(1017)
    assert rule.gone_quiet(1020) is None


@pytest.mark.parametrize(
    ("operator", "fires"),
    [("gt", [3]), ("gteq", [2.5, 3]), ("lt", [2]), ("lteq", [2, 2.5]), ("eq", [2.5])],
)
def test_the_operator_says_what_is_bad(operator, fires):
    rule = tracker(operator=operator, threshold=2.5)
    assert [value for value in (2, 2.5, 3) if rule.read(0, f"loss {value}", 100)] == fires


def test_bad_values_count_in_a_row_and_for_each_rank():
    rule = tracker(operator="gt", threshold=5, data_points=2)
    lines = [(0, "9"), (1, "9"), (0, "1"), (0, "9"), (0, "n/a"), (0, "8")]
    *calm, last = [rule.read(rank, f"loss {text}", 100) for rank, text in lines]
    assert not any(calm)
    assert last == "its value was above 5 in 2 lines in a row, last 8"


def test_the_stop_pattern_ends_all_that_the_rule_asks():
    rule = tracker(repeat_within=1, operator="gt", threshold=5, stop_pattern="done")
    assert not any(rule.read(0, line, 100) for line in ("loss 1", "done", "loss 9"))
    assert rule.gone_quiet(1000) is None


def test_fault_on_match():
    assert tracker(fault_on_match=True).read(0, "loss nan", 100) == "it printed 'loss nan'"
