from math import inf, nan

import pytest

from regrow.core.checkpoint import registry
from regrow.core.config.spec import RetrainSpec


@pytest.mark.parametrize(
    ("keys", "candidate", "current", "promote"),
    [
        ({}, 1.0, None, True),
        ({}, 1.0, 2.0, True),
        ({}, 1.0, 1.0, False),
        ({"mode": "max"}, 1.0, 2.0, False),
        ({"mode": "max"}, 2.0, 1.0, True),
        ({"min_improvement": 0.5}, 1.0, 1.5, False),
        ({"min_improvement": 0.5}, 1.0, 1.6, True),
        ({}, nan, None, False),
        ({}, -inf, 1.0, False),
        ({}, 1.0, nan, True),
    ],
)
def test_only_a_finite_and_better_score_wins(keys, candidate, current, promote):
    policy = RetrainSpec(data="data", metric="loss", **keys)
    assert registry.compare(policy, candidate, current).promote == promote
