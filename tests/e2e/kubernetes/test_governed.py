"""A shared cluster whose pool is on a real control plane, with the example's rights."""

import pytest

import remote_pool
from kube.kubelet import can_isolate

WRITES = """
import torch, regrow

@regrow.resilient
def main(run):
    (run.output_dir / "said.txt").write_text("done")
main()
"""


@pytest.mark.soak
@pytest.mark.skipif(not can_isolate(), reason="unshare is not allowed here")
def test_a_pool_of_pods_is_shared_taken_over_and_healed(cluster, kubelet, volume, site):
    def kill_machine(machine):
        [pod] = [one for one in cluster.pods().values() if one["spec"]["nodeName"] == machine]
        cluster.set_not_ready(machine)
        kubelet.containers[pod["metadata"]["name"]].kill()

    cluster.add_machines("a", "b", "c")
    remote_pool.assert_shared_and_healed(site, kill_machine, provider=cluster.on_the_volume())
    for job in ("long", "urgent"):
        assert list(volume.glob(f"regrow/{job}/checkpoints/step-*"))
    cluster.assert_all_given_back()


@pytest.mark.soak
def test_a_submitted_job_has_its_output_in_s3_with_its_checkpoints(aws, cluster, kubelet, site):
    cluster.add_machines("a")
    remote_pool.govern(site, nodes=1, provider=cluster.provider())
    store = {"path": "s3://team-bucket/kept"}
    job = site.script(WRITES, checkpoints=store, recovery=remote_pool.PATIENT)
    site.regrow("submit", "job.yaml")
    remote_pool.until_success(job)
    assert [aws.read(key) for key in aws.keys("kept/output")] == [b"done"]
    assert (job.folder / "output/said.txt").read_text() == "done"
    site.regrow("down")
    cluster.assert_all_given_back()
