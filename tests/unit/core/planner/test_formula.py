"""`regrow plan` by the closed form, against AWS's published figures, and on bad input."""

import json
import math

import pytest

from harness import ROOT
from in_process_cli import regrow

PUBLISHED = ROOT.parent / "shared/data/published-tables.json"
EXAMPLE = "--nodes 256 --failure-rate 0.05% --gpu-hours 10M --downtime 40m --versus 280m"


def plan(words):
    return json.loads(regrow("plan", *words.split(), "--json"))


@pytest.fixture
def published():
    if not PUBLISHED.exists():
        pytest.skip(f"{PUBLISHED} is not part of the repository")
    return json.loads(PUBLISHED.read_text())


def cells(published, name):
    sizes = published["nodes"]
    for rate, row in published[name].items():
        words = f"--nodes {','.join(map(str, sizes))} --failure-rate {rate}%"
        found = plan(f"{words} --downtime 40m --versus 280m")
        yield from zip(found, row, strict=True)


def test_the_published_mtbf_table(published):
    pairs = list(cells(published, "mtbf_hours"))
    assert len(pairs) == 32
    assert [math.ceil(round(one["mtbf_hours"], 6)) for one, _ in pairs] == [n for _, n in pairs]


def test_29_of_the_32_published_savings(published):
    pairs = list(cells(published, "time_saved_percent_40_versus_280_minutes"))
    gaps = {
        (one["nodes"], one["failure_rate"]): printed - one["time_saved_percent"]
        for one, printed in pairs
        if round(one["time_saved_percent"]) != printed
    }
    assert len(pairs) == 32
    assert gaps.keys() == {(512, 0.0005), (256, 0.0007), (512, 0.0007)}
    assert all(1.0 <= round(gap, 1) <= 1.4 for gap in gaps.values())


def test_the_worked_example():
    found = plan(EXAMPLE)
    keys = ("days", "versus_days", "days_lost", "days_saved", "time_saved_percent")
    assert [round(found[key]) for key in keys] == [221, 325, 17, 104, 32]
    assert found["versus_days_lost"] == pytest.approx(121.53, abs=0.01)
    assert found["mtbf_hours"] == pytest.approx(7.8125)
    assert found["cost_saved"] == pytest.approx(25.6e6)
    assert "104 days, or $25.6M" in regrow("plan", *EXAMPLE.split())


def test_the_price_and_the_gpus_count():
    found = plan(f"{EXAMPLE} --gpus-per-node 4 --gpu-hour-price 2.5")
    assert found["days"] == pytest.approx(2 * plan(EXAMPLE)["days"])
    assert found["cost_saved"] == pytest.approx(12.8e6)


def test_a_table_has_a_row_for_each_rate_and_a_column_for_each_size():
    said = regrow("plan", "--nodes", "32,512", "--failure-rate", "0.01%,0.0008")
    rows = [line.split() for line in said.splitlines()]
    assert rows[2:4] == [["0.01%", "313", "20"], ["0.08%", "40", "3"]]


def test_the_rate_of_opt_175b():
    words = "--nodes 124 --restarts 105 --hours 1440"
    assert "0.0588% for each node-hour" in regrow("plan", *words.split())
    larger = plan("--nodes 992 --trace-nodes 124 --restarts 105 --hours 1440")
    assert larger["mtbf_hours"] == pytest.approx(plan(words)["mtbf_hours"] / 8)


@pytest.mark.parametrize("rate", ["0.0005", "5e-4", ".05%"])
def test_a_fraction_is_its_percentage(rate):
    assert plan(EXAMPLE.replace("0.05%", rate)) == plan(EXAMPLE)


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("--failure-rate 0.05", ["'0.05'", "0.05% or 5%", "with a % sign"]),
        ("--failure-rate 5", ["'5'", "ambiguous"]),
        ("--failure-rate 50%", ["'50%'", "absurd", "0.02% to 0.06%"]),
        ("--failure-rate 0", ["'0'", "must be at least"]),
        ("--failure-rate=-1%", ["'-1%'", "must be at least"]),
        ("--failure-rate nan", ["'nan'", "such as 0.05%"]),
        ("--failure-rate 0,05%", ["'0,05%'", "with a point"]),
        ("", ["Say how often nodes fail", "--failure-rate 0.05%"]),
        ("--restarts 5", ["--hours", "Give both"]),
        ("--restarts 9000 --hours 1", ["9000 faults", "absurd"]),
        ("--restarts 5 --hours 9 --failure-rate 1%", ["--restarts", "Keep one"]),
        ("--failure-rate 1% --nodes 0", ["'0'", "from 1 to 100000"]),
        ("--failure-rate 1% --nodes 1,024", ["'1,024'", "no comma"]),
        ("--failure-rate 1% --downtime 40", ["'40'", "needs a unit", "40m"]),
        ("--failure-rate 1% --versus 4h", ["--versus", "--downtime 40m"]),
        ("--failure-rate 1% --gpu-hours lots", ["'lots'", "10M"]),
        ("--failure-rate 1% --gpu-hour-price 4,5", ["'4,5'", "a point"]),
        ("--failure-rate 1% --from-storage 5", ["'5'", "with its sign"]),
        ("--failure-rate 1% --min-nodes 9", ["9 is above", "Lower it"]),
        ("--failure-rate 1%,2% --simulate", ["one size and one rate"]),
        ("--failure-rate 9% --days 9000 --simulate", ["at most 50,000", "fewer --days"]),
        ("--failure-rate 1% --plot a.bmp", ["a.bmp", ".png"]),
        ("--failure-rate 1% --plot no/a.png", ["no/a.png", "Create it"]),
        ("--trace none.csv", ["none.csv", "No such file"]),
        ("--job none", ["none"]),
    ],
)
def test_bad_input_is_explained(words, parts):
    said = regrow("plan", "--nodes", 8, *words.split(), code=2)
    assert [part for part in parts if part not in said] == []
    assert "Traceback" not in said
