"""Predictions from ``Unnormalized`` sites, with chains of the maximum length."""

from test_simulation import assert_unmixed_chains_warn


def test_chains_that_do_not_mix_are_not_trusted():
    assert_unmixed_chains_warn()
