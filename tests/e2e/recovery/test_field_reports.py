"""What has ended jobs under other launchers: preemptions, stray signals, an absent server."""

import os
import random
import signal
import time

import httpx
import pytest

from elasticity import kill
from harness import ENDLESS, Site, nodes_with, wait_for
from without_prefect import controlled

pytestmark = pytest.mark.soak

LEASE_SECONDS = 300  # of a deployment's concurrency slot. Prefect has no setting for it


def test_twenty_preemptions_do_not_touch_a_budget_of_two_restarts(bare_site):
    job = bare_site.trainer(ENDLESS, nodes=2, spares=1, recovery={"max_restarts": 2})
    with controlled(job):
        for turn in range(20):
            status = job.until_training(spares=1, generation=turn + 1)
            kill([nodes_with(status, "active")[turn % 2]], signal.SIGTERM)
        job.until_size(2, resizes=20)
        (job.out / "finish").touch()
    job.assert_undisturbed_result()
    assert ["received SIGTERM" in one for one in job.values("resized", "reason")] == [True] * 20
    assert not job.events("diagnosed")


def test_when_one_of_eight_nodes_is_preempted_the_others_keep_their_processes_and_ranks(bare_site):
    def workers(status):
        return {node["id"]: node["worker_pids"] for node in nodes_with(status, "active")}

    job = bare_site.trainer({**ENDLESS, "global_batch": 32}, nodes=8)
    with controlled(job):
        status = job.until_training()
        before, victim = workers(status), nodes_with(status, "active")[2]
        kill([victim], signal.SIGTERM)
        after = workers(job.until_size(8, resizes=1))
        (job.out / "finish").touch()
    job.assert_undisturbed_result()
    del before[victim["id"]], after["node-9"]
    assert after == before
    first, second = job.values("nodes_placed", "members")
    assert second == ["node-9" if node == victim["id"] else node for node in first]
    assert len(job.events("node_requested")) == 9


@pytest.mark.parametrize("seed", range(10))
def test_ten_signals_to_one_rank_each_give_one_checkpoint_of_one_step(site, seed):
    chance, step = random.Random(seed), 0
    job = site.trainer(ENDLESS, nodes=3, checkpoints={"every": "1h"})
    for generation in range(1, 11):
        status = job.start().until_training(generation=generation, step=step + 3)
        saved = wait_for(lambda: len(job.events("checkpoint_saved")))
        time.sleep(chance.uniform(0, 0.1))  # to any moment of a step
        os.kill(chance.choice(nodes_with(status, "active"))["worker_pids"][0], signal.SIGTERM)
        job.wait(code=3)
        [step] = set({note["rank"]: note["step"] for note in job.notes("samples")}.values())
        assert job.values("checkpoint_saved", "step")[saved:] == [step]
    job.start().until_training(generation=11, step=step + 1)
    job.finish()
    job.assert_undisturbed_result()
    job.assert_no_step_redone()


@pytest.mark.timeout(3 * LEASE_SECONDS)
def test_steps_go_on_while_the_server_is_away_for_longer_than_a_lease(bare_site, tmp_path_factory):
    def ask(method, path, body=None):
        def answered():
            reply = httpx.request(method, f"{api}/{path}", json=body, trust_env=False, timeout=60)
            return reply.status_code != 503 and reply

        reply = wait_for(answered, "the server").raise_for_status()
        return reply.content and reply.json()

    with Site(tmp_path_factory.mktemp("server")) as other:
        api = other.regrow("ui").stdout.strip().removesuffix("/v2/runs") + "/api"
        bare_site.env |= {"PREFECT_API_URL": api, "PREFECT_HOME": str(bare_site.folder)}
        serving = bare_site.start("serve")
        job = bare_site.trainer({**ENDLESS, "batch_seconds": 0.2}, nodes=2)
        wait_for(lambda: "started!" in job.terminal(), "the worker")
        deployment = f"deployments/{ask('GET', 'deployments/name/train/train')['id']}"
        ask("PATCH", deployment, {"concurrency_limit": 1})
        parameters = {"parameters": {"job_file": str(bare_site.folder / "job.yaml")}}
        run = f"flow_runs/{ask('POST', f'{deployment}/create_flow_run', parameters)['id']}"
        job.until_training()
        assert ask("GET", run)["state"]["state_details"]["deployment_concurrency_lease_id"]

        other.regrow("down")
        for _ in range(11):
            job.until_steps_span(LEASE_SECONDS / 10)
        assert other.regrow("ui").stdout.startswith(api.removesuffix("/api"))
        (job.out / "finish").touch()
        assert job.until_event("job_ended")["outcome"] == "succeeded"
        wait_for(lambda: ask("GET", run)["state"]["type"] != "RUNNING", "the run's end")
        assert ask("GET", run)["state"]["type"] == "COMPLETED"
        serving.terminate()
        serving.wait()
    job.assert_undisturbed_result()
    assert job.values("generation_started", "generation") == [1]
