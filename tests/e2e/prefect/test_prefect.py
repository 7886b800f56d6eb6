"""What Prefect records, and what happens without it."""

import json
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

from browser import opened
from harness import ENDLESS, fault, nodes_with, wait_for

TWO_FAULTS = [
    {"rank": 1, "step": 4, "at": "forward", "do": "kill"},
    {"rank": 0, "step": 8, "at": "forward", "do": "kill-node"},
]


def flow_run(api, job):
    run_id = job.values("flow_linked", "url")[-1].rpartition("/")[2]
    return httpx.get(f"{api}/flow_runs/{run_id}", trust_env=False).json()


def task_runs(api, job):
    """Once the server has taken in the last of them."""
    query = {"flow_runs": {"id": {"any_": [flow_run(api, job)["id"]]}}}

    def all_recorded():
        runs = httpx.post(f"{api}/task_runs/filter", json=query, trust_env=False).json()
        settled = all(run["end_time"] for run in runs)
        return settled and any(run["name"] == "release: every node" for run in runs) and runs

    return sorted(wait_for(all_recorded), key=lambda run: run["start_time"])


def artifacts(api, job):
    query = {"flow_runs": {"id": {"any_": [flow_run(api, job)["id"]]}}}
    found = httpx.post(f"{api}/artifacts/filter", json=query, trust_env=False).json()
    assert len({one["type"] for one in found}) == len(found)
    return {one["type"]: one["data"] for one in found}


def test_the_timeline_tells_each_incident(site, prefect_api):
    job = site.trainer({"faults": TWO_FAULTS}, nodes=2, spares=1)
    assert "/v2/runs/flow-run/" in job.run().stdout
    runs = [(run["name"], run["state_type"]) for run in task_runs(prefect_api, job)]
    assert runs[:2] == [
        ("provision: node-1, node-2, node-3", "COMPLETED"),
        ("health_check: node-1, node-2, node-3", "COMPLETED"),
    ]
    stages = [run for run in runs if run[0].startswith(("train", "detect", "replace"))]
    assert stages == [
        ("train: generation 1, rank 1 on node-2 was killed by SIGKILL", "FAILED"),
        ("detect_failure: rank 1 on node-2 was killed by SIGKILL", "COMPLETED"),
        ("replace_node: node-2 is healthy, so rank 1 restarts there", "COMPLETED"),
        ("train: generation 2, node-1 dropped its link", "FAILED"),
        ("detect_failure: node-1 dropped its link", "COMPLETED"),
        ("replace_node: node-1 replaced by node-3", "COMPLETED"),
        ("train: generation 3 on 2 nodes", "COMPLETED"),
    ]
    assert [name for name, _ in runs if name.startswith("resume")] == [
        "resume: generation 2, state from the live replica on rank 0",
        "resume: generation 3, state from the live replica on rank 1",
    ]
    run = flow_run(prefect_api, job)
    assert (run["name"], run["state_type"]) == ("job", "COMPLETED")
    shown = artifacts(prefect_api, job)
    assert shown["progress"] == 100
    assert [(row["Culprit"], row["Action"]) for row in json.loads(shown["table"])] == [
        ("node-1", "replace: node-1 replaced by node-3"),
        ("node-2", "restart: node-2 is healthy, so rank 1 restarts there"),
    ]
    assert "job has succeeded at step 12" in shown["markdown"]


@pytest.mark.extended
def test_a_resize_is_a_task_and_an_event(site, prefect_api):
    job = site.trainer(ENDLESS, "resized", nodes=2, elastic={"min_nodes": 1}).start()
    job.until_training()
    site.regrow("scale", "resized", 1)
    job.until_size(1, resizes=1)
    job.finish()
    runs = [run for run in task_runs(prefect_api, job) if run["name"].startswith(("train", "res"))]
    assert [(run["name"], run["state_type"]) for run in runs] == [
        ("train: generation 1 on 2 nodes", "COMPLETED"),
        ("resize: from 2 to 1 node, `regrow scale` asked for 1 node", "COMPLETED"),
        ("train: generation 2 on 1 node", "COMPLETED"),
    ]

    def announced():
        wanted = {"event": {"name": ["regrow.job.resized"]}}
        query = {"filter": wanted | {"resource": {"id": ["regrow.job.resized"]}}}
        return httpx.post(f"{prefect_api}/events/filter", json=query, trust_env=False).json()

    [event] = wait_for(lambda: announced()["events"])
    assert [event["payload"][key] for key in ("before", "nodes", "steps_redone")] == [2, 1, 0]


FLAKY_PROVIDER = """
import sys
from regrow.flows.train import train_job
from regrow.infra.providers.local.provider import LocalProvider
acquire, calls = LocalProvider.acquire, []
def loses_a_reply(self, nodes, controller):
    calls.append(nodes)
    if len(calls) == 1:
        acquire(self, nodes[:2], controller)
        raise TimeoutError("the reply was lost")
    return acquire(self, nodes, controller)
LocalProvider.acquire = loses_a_reply
train_job("job.yaml")
"""


@pytest.mark.extended
def test_a_task_is_retried_and_launches_no_second_node(site, prefect_api):
    job = site.trainer({}, nodes=3)
    subprocess.run([sys.executable, "-c", FLAKY_PROVIDER], env=site.env, check=True)
    job.assert_undisturbed_result()
    provision = task_runs(prefect_api, job)[0]
    assert (provision["run_count"], provision["state_type"]) == (2, "COMPLETED")
    assert sorted(job.values("node_joined", "node")) == ["node-1", "node-2", "node-3"]


@pytest.mark.extended
def test_faults_are_healed_while_regrow_s_own_server_is_down(bare_site):
    job = bare_site.trainer(ENDLESS, nodes=2, spares=1).start()
    status = job.until_training(spares=1)
    assert status["url"].startswith("http://127.0.0.1:")
    module = "regrow.infra.prefect.server_guard"
    [server] = [one for one in bare_site.processes() if module in one.cmdline()]
    listening = [
        c for p in bare_site.processes() for c in p.net_connections() if c.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    server.kill()
    wait_for(lambda: server not in bare_site.processes())
    for generation, kind in [(2, "kill-node"), (3, "kill-worker")]:
        bare_site.regrow("fault", "job", kind)
        status = job.until_training(spares=1, generation=generation)
    assert [node["id"] for node in nodes_with(status, "spare")] == ["node-4"]
    job.finish()
    job.assert_undisturbed_result()
    assert "Traceback" not in job.terminal()


def test_a_server_that_is_named_but_absent_is_bad_input(bare_site):
    bare_site.env["PREFECT_API_URL"] = "http://me:password@127.0.0.1:1/api"
    said = bare_site.script("").run(code=2).stderr
    assert "http://127.0.0.1:1/api" in said
    assert "password" not in said


@pytest.mark.soak
def test_in_a_browser_the_printed_link_leads_to_the_cause_of_an_incident(site, prefect_api):
    markup = "<img src=x onerror=alert(1)> [here](http://127.0.0.1:1) **now**"
    faults = [fault(0, 4, "forward", "kill-node"), fault(1, 8, "forward", "raise", text=markup)]
    job = site.trainer(ENDLESS | {"faults": faults}, nodes=2, spares=1).start()
    url = job.until_training(spares=1, generation=3)["url"]
    wait_for(lambda: "in 2 incidents" in artifacts(prefect_api, job).get("markdown", ""))
    with opened(url) as (page, _):
        page.get_by_role("tab", name="Task Runs").click()
        expect(
            page.get_by_text("train: generation 1, node-1 dropped its link").first
        ).to_be_attached()
        page.get_by_role("tab", name="Artifacts").click()
        expect(page.get_by_text("job: training, step")).to_be_visible()
        page.get_by_text("job: incidents").click()
        expect(page.get_by_role("row").filter(has_text="node lost")).to_contain_text(
            "node-1 dropped"
        )
        expect(page.get_by_role("row").filter(has_text="script error")).to_contain_text(markup)
        page.go_back()
        page.get_by_text("job: timeline and goodput").click()
        expect(page.get_by_test_id("markdown-display").last).to_contain_text("Goodput is")
        expect(page.get_by_alt_text("The timeline")).to_have_js_property("naturalWidth", 900)
        assert page.locator("img[src=x]").count() == 0
    job.finish()
    job.assert_faults_fired()
    job.assert_undisturbed_result()
