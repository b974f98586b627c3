"""The longer studies that go with `tests/test_selection.py`."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.testing import assert_allclose
from scored_models import (
    Y10,
    ar_series,
    autoregression,
    estimate,
)

import numpyro_fisher as nf


def test_prequential_score_is_the_last_rows_score_under_each_posterior_so_far():
    def model(y, seen):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 2)), 1).mask(seen), obs=y
        )

    fits = [
        nf.FisherVI(model, num_samples=40_000).run(t, Y10, np.arange(10) <= t) for t in range(10)
    ]
    found = [nf.fic(fit, standardize=False) for fit in fits]
    error = np.linalg.norm([x.mcse for x in found])
    assert_allclose(sum(x.pointwise[-1] for x in found), 4.7059680417, atol=4 * error)


def test_order_of_an_autoregression():
    series = ar_series(500)
    fits = {order: estimate(autoregression, series, order, 4) for order in (1, 2, 3, 4)}
    plain, consistent = nf.compare(fits), nf.compare(fits, criterion="consistent")
    assert list(plain)[:7] == ["rank", "fic", "penalty", "se", "fic_diff", "dse", "trusted"]
    assert list(consistent.index[[0, -1]]) == [2, 1]
    assert_allclose(consistent.penalty, np.log(496) / 2 * plain.penalty[consistent.index])
    gaps = nf.fic(fits[plain.index[0]]).pointwise - nf.fic(fits[1]).pointwise
    assert_allclose(
        plain.loc[1, ["fic_diff", "dse"]].astype(float), [gaps.sum(), gaps.std() * np.sqrt(496)]
    )
