"""A shared cluster whose pool is in a real Slurm."""

import shlex
import sys

import pytest

import remote_pool
from harness import PATIENCE_SECONDS, wait_for

SLURM = {"kind": "slurm", "status_interval": 1}


@pytest.mark.soak
@pytest.mark.parametrize(
    "inside",
    [
        pytest.param(False, id="sbatch", marks=pytest.mark.extended),
        pytest.param(True, id="allocation", marks=pytest.mark.soak),
    ],
)
def test_a_pool_is_shared_taken_over_and_healed(cluster, site, inside):
    own = [cluster.allocate(3)] if inside else []
    if inside:
        site.env["SLURM_JOB_ID"] = own[0]
    remote_pool.assert_shared_and_healed(site, cluster.kill_host, provider=SLURM)
    assert [job["id"] for job in cluster.jobs("--state=RUNNING,PENDING")] == own
    site.assert_nothing_left()


@pytest.mark.soak
def test_at_the_end_of_an_salloc_the_jobs_save_and_nothing_is_submitted(cluster, site):
    site.env["SLURM_JOB_ID"] = own = cluster.allocate(2)
    governor = remote_pool.govern(site, nodes=1, provider=SLURM)
    job = remote_pool.submit(site, "slurm", "job")
    job.until_training()
    cluster.end_in(own, 25)
    assert governor.wait(PATIENCE_SECONDS) == 3
    assert "until `regrow govern` runs again" in job.terminal()
    assert not any(call.startswith("sbatch") for call in cluster.calls())

    del site.env["SLURM_JOB_ID"]
    remote_pool.govern(site, nodes=1, provider=SLURM)
    job.until_training(generation=2)
    remote_pool.finish(job)
    site.regrow("down")
    job.assert_no_step_redone()
    job.assert_undisturbed_result()


@pytest.mark.soak
def test_a_governor_in_a_batch_job_is_requeued_at_its_time_limit(cluster, site):
    file = remote_pool.describe(site, nodes=2, provider=SLURM)
    command = shlex.join([sys.executable, "-m", "regrow", "govern", str(file)])
    flags = ["--parsable", "--nodes=2", "--exclusive", "--no-kill", "--requeue", "--time=30"]
    own = cluster.run("sbatch", *flags, f"--wrap=exec {command}", env=site.env, cwd=site.folder)
    wait_for((site.home / "cluster/book.json").exists)
    job = remote_pool.submit(site, "slurm", "job")
    job.until_training()
    cluster.end_in(own, 25)
    wait_for(lambda: cluster.jobs(f"--job={own}", "--state=PENDING"), "the requeue")
    cluster.run("scontrol", "update", f"JobId={own}", "TimeLimit=60")
    job.until_training(generation=2)
    assert [one["id"] for one in cluster.jobs()] == [own]
    remote_pool.finish(job)
    site.regrow("down")
    job.assert_no_step_redone()
    job.assert_undisturbed_result()
