"""A shared cluster on moto's server."""

import json

import pytest

import remote_pool


def assert_all_given_back(aws):
    assert (aws.ec2.instances(), aws.hyperpod.cluster) == ([], None)
    assert not aws.client("ssm").describe_parameters()["Parameters"]
    assert not aws.keys("regrow/control/tickets") + aws.keys("regrow/control/controllers")


@pytest.mark.soak
def test_a_pool_of_instances_is_shared_taken_over_and_healed(aws, site):
    job = remote_pool.assert_shared_and_healed(site, aws.ec2.terminate, **aws.provider())
    assert len(aws.made("RunInstances")) == 3
    assert job.status()["checkpoint"].startswith("s3://team-bucket/regrow/checkpoints/long/step-")
    assert_all_given_back(aws)


@pytest.mark.soak
def test_a_pool_in_hyperpod_is_shared_taken_over_and_healed(aws, site):
    (site.folder / "cluster.json").write_text(json.dumps(aws.hyperpod.config()))
    fields = aws.provider("hyperpod", cluster_config="../cluster.json")
    remote_pool.assert_shared_and_healed(site, aws.hyperpod.swap, **fields)
    assert_all_given_back(aws)
