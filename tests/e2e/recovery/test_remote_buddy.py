"""Restoring from a snapshot store in another network namespace."""

import pytest

from harness import Site, fault
from namespaces import Network, why_unavailable
from sharding import assert_undisturbed, restore_tiers, sharded_job


@pytest.mark.extended
def test_a_sharded_model_heals_from_a_buddy_at_another_address(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network, Site(tmp_path) as site:
        site.program = network.program()
        options = {"steps": 12, "faults": [fault(1, 8, "backward", "kill-node")]}
        job = sharded_job(site, options, nodes=2, spares=1)
        job.run()
        assert len(set(network.addresses.values())) > 3
    job.assert_faults_fired()
    assert restore_tiers(job) == ["memory"]
    assert_undisturbed(job)
