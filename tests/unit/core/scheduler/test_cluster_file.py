from datetime import datetime

import pytest

from harness import ROOT
from regrow.core.common.errors import BadInput
from regrow.core.scheduler.cluster_spec import ClaimSpec, ClusterSpec
from regrow.core.scheduler.feasibility import priority_of, rejections
from regrow.infra.cluster.claim_windows import is_open
from regrow.infra.cluster.cluster_file import load


def loaded(tmp_path, text):
    path = tmp_path / "files" / "my pool.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return load(path)


def test_the_example_loads():
    cluster = load(ROOT / "examples" / "cluster.yaml")
    assert (cluster.nodes, cluster.spares, cluster.team("product").may_borrow) == (4, 0, 1)


def test_defaults_paths_and_a_round_trip(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "capacity").write_text("4")
    cluster = loaded(
        tmp_path,
        """
        nodes: 8
        grace:
        provider: {kind: local, capacity_file: capacity}
        checks: {stress: 1s}
        teams:
          a: &team {quota: 2, sharing: LendAndBorrow, borrow_limit: 50%, weight: }
          b: {<<: *team, quota: 4}
        priority_classes: {urgent: 100}
        claims: [{name: c, nodes: 2, priority: urgent, start: 8:00, end: 20:00, days: Fri-Mon}]
        """,
    )
    assert (cluster.name, cluster.grace, cluster.checks.stress) == ("my-pool", 600, 1)
    assert cluster.provider.capacity_file == str(tmp_path / "files" / "capacity")
    assert [cluster.team(name).may_borrow for name in "ab"] == [1, 2]
    assert cluster.claims[0].days == ["monday", "friday", "saturday", "sunday"]
    assert ClusterSpec.model_validate_json(cluster.model_dump_json()) == cluster


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("teams: {a: {quota: 3}, b: {quota: 2}}", "add up to 5 nodes (a 3, b 2), and the cluster"),
        ("teams: {a: {qouta: 3}}", "teams.a.qouta: unknown key. Did you mean `quota`?"),
        ("teams: {a: {weight: 3}}", "teams.a.quota: is required"),
        ("teams: {a: 2}", "teams.a: must be a mapping, such as {quota: 2}"),
        ("teams: [a, b]", "teams: must be a mapping"),
        ("teams: {../a: {quota: 1}}", "must be 1 to 63 letters"),
        ("teams: {a: {quota: 1, sharing: no}}", "'no' must be lend_and_borrow, lend or dont_lend"),
        ("teams: {a: {quota: 1, sharing: lend, borrow_limit: 1}}", "it never borrows"),
        ("priorities: {a: 1}", "Did you mean `priority_classes`?"),
        ("priority_classes: {100: urgent}", "Write the name first"),
        ("command: [train.py]", "belongs in a job file"),
        ("provider: cloud", "provider.kind: 'cloud' must be one of"),
        ("provider: launch", "provider.kind: 'launch' must be one of"),
        ("provider: {kind: local, capacity_file: absent}", "there is no file"),
        ("checks: {stres: 1}", "\n  checks.stres: unknown key. Did you mean `stress`?"),
        ("claims: [{name: c, nodes: 5}]", "claims.0.nodes: it needs 5 nodes, and my-pool has 4"),
        ("claims: [{name: c, nodes: 1, team: x}]", "claims.0.team: 'x' is not a team"),
        ("claims: [{name: c, nodes: 1, start: 8:00}]", "has `start` but no `end`"),
        ("claims: [{name: c, nodes: 1, start: 8pm, end: 9:00}]", "'8pm' must be a time of day"),
        ("claims: [{name: c, nodes: 1, days: someday}]", "must be days of the week"),
        ("claims: [{name: c, nodes: 1, timezone: Mars}]", "'Mars' is not a time zone"),
        ("claims: [{name: c, nodes: 1, cron: 0 8 30 2 *, duration: 1h}]", "not a cron expression"),
        ("claims: [{name: c, nodes: 1}, {name: c, nodes: 1}]", "two are named 'c'"),
    ],
)
def test_a_mistake_is_explained(tmp_path, text, message):
    with pytest.raises(BadInput) as error:
        loaded(tmp_path, f"nodes: 4\n{text}")
    assert message in str(error.value)


@pytest.mark.parametrize(("text", "message"), [("", "at least `nodes: 4`"), ("a: b", "nodes: is")])
def test_nodes_are_required(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        loaded(tmp_path, text)


CLUSTER = ClusterSpec(
    name="shared",
    nodes=10,
    teams={
        "free": {"quota": 2},
        "limited": {"quota": 2, "borrow_limit": 1},
        "keeper": {"quota": 5, "sharing": "dont_lend"},
    },
    priority_classes={"urgent": 100},
)


@pytest.mark.parametrize(
    ("team", "claim", "most", "message"),
    [
        ("free", False, 5, "quota of 2, while the others lend at most 3 (keeper keeps 5)"),
        ("limited", False, 3, "quota of 2 and may borrow 1"),
        ("keeper", False, 5, "quota of 5 and does not borrow"),
        (None, False, 5, "only the 1 outside all quotas"),
        ("free", True, 2, "cannot borrow"),
    ],
)
def test_what_can_never_fit_is_refused(team, claim, most, message):
    assert not rejections(CLUSTER, team=team, priority=None, smallest=most, claim=claim)
    (problem,) = rejections(CLUSTER, team=team, priority=None, smallest=most + 1, claim=claim)
    assert message in problem


def test_teams_and_classes_must_be_known():
    team, priority = rejections(CLUSTER, team="Free", priority="high", smallest=1)
    assert team.endswith("Did you mean `free`?")
    assert priority.endswith("Give one of urgent, or a whole number.")
    assert [priority_of(CLUSTER, given) for given in ("urgent", "-3", 7, None)] == [100, -3, 7, 0]


NIGHT = {"start": "22:00", "end": "6:00", "days": "fri"}
OFFICE = {"start": "8:00", "end": "20:00", "timezone": "America/New_York"}
CRON = {"cron": "30 1 * * *", "duration": "20m", "timezone": "America/New_York"}


@pytest.mark.parametrize(
    ("schedule", "opens", "closes"),
    [
        (NIGHT, "2026-01-02T22:00Z", "2026-01-03T06:00Z"),
        ({"days": "weekends"}, "2026-01-03T00:00Z", "2026-01-05T00:00Z"),
        (OFFICE, "2026-01-05T13:00Z", "2026-01-06T01:00Z"),
        (OFFICE, "2026-07-06T12:00Z", "2026-07-07T00:00Z"),
        (CRON, "2026-01-05T06:30Z", "2026-01-05T06:50Z"),
        (CRON, "2026-11-01T05:30Z", "2026-11-01T05:50Z"),  # the clocks repeat this hour
    ],
)
def test_a_window_opens_and_closes_on_time(schedule, opens, closes):
    claim = ClaimSpec(name="c", nodes=1, **schedule)
    begin, end = (datetime.fromisoformat(text).timestamp() for text in (opens, closes))
    assert all(is_open(claim, now) for now in (begin, (begin + end) / 2, end - 0.5))
    assert not any(is_open(claim, now) for now in (begin - 0.5, end, end + 3000, end + 4000))
