"""Health checks in running jobs: what keeps a node out, and what must not."""

import pytest

from failing_probes import HANGS, doubtful_details, inject_probe_faults, shell
from harness import ENDLESS, nodes_with


@pytest.mark.extended
def test_probes_that_give_nothing_error_or_hang_after_agent_start_cost_no_node(site):
    env = inject_probe_faults(site.folder, "nothing error", "hang no-gpu")
    job = site.trainer({}, nodes=2, env=env)
    job.run()
    job.assert_undisturbed_result()
    for said in ("code 0 and no result", "not ready", "did not finish", "sees no GPU"):
        assert said in doubtful_details(job.events("node_checked"))
    assert sorted(job.values("node_joined", "node")) == ["node-1", "node-2"]
    assert job.values("node_requested", "node") == ["node-1", "node-2"]
    assert not job.events("node_lost")
    assert not job.events("node_rebooted")


@pytest.mark.extended
def test_a_user_s_probe_keeps_a_node_out_at_the_start_and_in_a_recovery(site):
    script = 'case $REGROW_NODE in node-[14]) echo "no mount on $REGROW_NODE"; exit 1;; esac'
    health = {"checks": {"probes": [shell("data", script)]}}
    job = site.trainer(ENDLESS, nodes=2, health=health).start()
    active = nodes_with(job.until_training(), "active")
    assert [node["id"] for node in active] == ["node-2", "node-3"]
    site.regrow("fault", "job", "kill-node", "--node", "node-3")
    active = nodes_with(job.until_training(generation=2), "active")
    assert [node["id"] for node in active] == ["node-2", "node-5"]
    job.finish()
    job.assert_undisturbed_result()
    assert job.values("node_admitted", "node") == ["node-2", "node-3", "node-5"]
    refused = [event for event in job.events("node_lost") if event["how"] == "failed_check"]
    assert [event["reason"] for event in refused] == [
        f"failed its check (data: exited with code 1: no mount on node-{n})" for n in (1, 4)
    ]
    assert "no mount on node-1" in job.terminal()


@pytest.mark.extended
def test_a_job_ends_and_says_why_when_no_node_passes(site):
    health = {"checks": {"probes": [shell("data", "echo no mount; exit 1")]}}
    job = site.trainer({}, health=health)
    job.run(code=1)
    assert "data: exited with code 1: no mount" in job.status()["reason"]
    assert not job.events("node_admitted")


@pytest.mark.extended
def test_a_job_trains_beside_a_spare_whose_check_hangs(site):
    script = f"test $REGROW_NODE != node-2 || {{ {HANGS}; }}"
    checks = {"probes": [shell("mine", script, timeout="1h")]}
    job = site.trainer({}, nodes=1, spares=1, health={"checks": checks})
    job.run()
    assert job.values("node_admitted", "node") == ["node-1"]
    assert not job.events("node_lost")
