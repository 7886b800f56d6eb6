"""Divides a test's seeds between every run of the tests and the soak."""

import pytest


def with_seeds(usual, *, of):
    """Pass a test the first `usual` of so many seeds, and under the `soak` mark the rest."""
    rest = pytest.param(range(usual, of), marks=pytest.mark.soak, id="further seeds")
    return pytest.mark.parametrize("seeds", [pytest.param(range(usual), id="first seeds"), rest])
