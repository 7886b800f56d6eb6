"""The commands on a cluster whose governor is away, and the files that it keeps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import FIXTURES
from in_process_cli import regrow
from regrow.core.common.model import read_versioned
from regrow.core.config.spec import JobSpec
from regrow.core.health.provider_status import NodeFinding
from regrow.core.protocol.messages import ControllerEndpoint
from regrow.core.scheduler import scheduler
from regrow.core.scheduler.allocations import Allocations, ReclaimNotice, TenantAllocation
from regrow.core.scheduler.cluster_spec import ClusterSpec
from regrow.core.scheduler.governor_messages import Supply
from regrow.core.scheduler.records import ClusterRecord
from regrow.core.scheduler.snapshot import ClusterSnapshot
from regrow.infra.cluster import cluster_file
from regrow.infra.cluster.job_queue import JobQueue
from regrow.infra.providers.pooled.provider import PooledProvider
from regrow.infra.state.cluster_store import ClusterStore
from regrow.infra.state.identity import LeaderRecord

CLUSTER = """
nodes: 4
grace: 45s
teams: {research: {quota: 2, borrow_limit: 1}, product: {quota: 2}}
priority_classes: {urgent: 100}
claims: [{name: serving, nodes: 1, team: product, start: "08:00", end: "20:00"}]
"""


@pytest.fixture
def store():
    Path("shared.yaml").write_text(CLUSTER)
    Path("train.py").touch()
    (store := ClusterStore()).record.write(
        ClusterRecord(cluster=cluster_file.load(Path("shared.yaml")), folder=".")
    )
    return store


def submit(text, *flags, code=0):
    Path("job.yaml").write_text(f"command: train.py\n{text}")
    return regrow("submit", "job.yaml", *flags, code=code)


@pytest.mark.parametrize("words", [["queue"], ["submit", "job.yaml"], ["release", "x"]])
def test_with_no_cluster(words):
    assert "Start one with `regrow govern" in regrow(*words, code=2)


def test_the_submitter_s_log_level_is_queued_with_the_job(store, monkeypatch):
    monkeypatch.setenv("REGROW_LOG_LEVEL", "DEBUG")
    submit("team: research")
    assert store.queue.read("job").log_level == "debug"


def test_quotas_above_the_size_are_refused_with_the_numbers():
    Path("c.yaml").write_text("{nodes: 3, teams: {a: {quota: 2}, b: {quota: 2}}}")
    assert "add up to 4 nodes (a 2, b 2), and the cluster has 3" in regrow(
        "govern", "c.yaml", code=2
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nodes: 5", "it needs 5 nodes, and shared has 4"),
        ("nodes: 4\nteam: research", "has a quota of 2 and may borrow 1"),
        ("team: reserch", "Did you mean `research`?"),
        ("priority: asap", "is not a class of shared"),
        ("provider: slurm", "Remove `provider`"),
        ("pooled: true", "pooled: unknown key"),
    ],
)
def test_a_job_that_could_never_run_is_refused_at_once(store, text, said):
    assert said in submit(text, code=2)
    assert not store.queue.all()


def test_a_job_waits_for_a_governor_until_it_is_stopped(store):
    assert "waits for `regrow govern`" in submit("team: product", "--priority", "urgent")
    assert "already queued" in submit("", code=2)
    assert json.loads(regrow("status", "job", "--json"))["state"] == "queued"
    [row] = json.loads(regrow("queue", "--json"))["jobs"]
    assert (row["name"], row["team"], row["priority"]) == ("job", "product", 100)

    assert "off the queue" in regrow("stop", "job")
    assert json.loads(regrow("status", "job", "--json"))["state"] == "stopped"
    assert "No job is queued" in regrow("queue")
    submit("")
    assert list(store.queue.all()) == ["job"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["claim", "big", "--nodes", 3, "--team", "product"], "it cannot borrow"),
        (["claim", "../up", "--nodes", 1], "must be 1 to 63 letters"),
        (["claim", "serving", "--nodes", 1], "in the cluster file"),
        (["release", "serving"], "Remove it there"),
        (["release", "../cluster"], "No claim named"),
    ],
)
def test_bad_claims(store, words, said):
    assert said in regrow(*words, code=2)


def test_validate_reads_a_cluster_file(store):
    assert json.loads(regrow("validate", "shared.yaml", "--json"))["grace"] == 45
    piped = [sys.executable, "-m", "regrow", "validate", "/dev/stdin"]
    assert b"- json" in subprocess.check_output(piped, input=b"command: [-m, json]")
    Path("c.yaml").write_text("{nodes: 1, teams: {a: {quota: 2}}}")
    assert "the cluster has 1" in regrow("validate", "c.yaml", code=2)


def test_a_recall_reaches_a_node_that_joined_before_its_launch_was_seen(store):
    provider = PooledProvider(JobSpec(name="job", command=["t.py"]), "", None, lambda _: None)
    [news] = provider.acquire(
        ["node-1"], ControllerEndpoint(url="", certificate="", token="", epoch=1)
    )
    assert "governor is not running" in news.reason
    provider.supply = Supply(recalls={"node-1": ReclaimNotice(reason="goes back", deadline=5)})
    assert provider.poll_status().findings == [NodeFinding("node-1", "release", "goes back", 5)]
    provider.close()


def test_a_claim_can_only_shrink(store):
    regrow("claim", "mine", "--nodes", 2, "--team", "research")
    assert "can only shrink" in regrow("claim", "mine", "--nodes", 2, "--team", "product", code=2)
    regrow("claim", "mine", "--nodes", 1, "--team", "research")
    assert "can only shrink" in regrow("claim", "mine", "--nodes", 2, "--team", "research", code=2)


def test_a_claim_keeps_its_nodes_when_its_quota_is_lowered(store):
    regrow("claim", "mine", "--nodes", 2, "--team", "research")
    lowered = ClusterSpec(name="shared", nodes=4, teams={"research": {"quota": 1}})
    assert not JobQueue(lowered, Allocations()).claims(store, 0)
    allocations = Allocations(holdings={"the claim mine": TenantAllocation(nodes=["a", "b"])})
    [tenant] = JobQueue(lowered, allocations).claims(store, 0)
    assert not scheduler.plan(ClusterSnapshot(lowered, 0, ["c", "d"], [tenant])).moves


@pytest.mark.parametrize(("own", "seconds"), [("", 45), (", grace: 10m", 600)])
def test_an_elastic_job_has_the_clusters_grace_unless_it_names_one(store, own, seconds):
    submit(f"elastic: {{max_nodes: 2{own}}}")
    assert store.queue.read("job").spec.elastic.grace == seconds


def test_a_damaged_entry_hides_no_other(store):
    submit("")
    (store.path / "queue/broken.json").write_text("{")
    said = regrow("queue")
    assert "broken.json is damaged" in said
    assert "\njob " in said
    (store.path / "queue/job.json").write_text("{")
    assert "off the queue" in regrow("stop", "job")


def test_the_files_of_format_1_open():
    store = ClusterStore()
    shutil.copytree(FIXTURES / "cluster-1", store.path)
    assert store.record.read().cluster.teams["research"].quota == 2
    assert store.queue.read("long").spec.elastic.max_nodes == 4
    assert store.claims.read("serving").claim.nodes == 1
    assert store.dropped.read("gone").outcome == "stopped"
    allocations = store.allocations.read()
    assert {binding.job for binding in allocations.bindings.values()} == {"long"}
    stored = json.loads((store.path / "book.json").read_text())
    store.allocations.write(allocations)
    assert json.loads((store.path / "book.json").read_text()) == stored
    assert [row.name for row in store.status.read().jobs] == ["long"]
    leader = (FIXTURES / "post-1.json").read_bytes()
    assert read_versioned(LeaderRecord, leader, "post.json", "post").identity.token == "t"
