"""Score networks trained to convergence on incomplete and on bimodal data."""

import numpy as np
import pytest
from test_score_model import MEAN, RHO, SD, gaussian_rows, standard_draws

import numpyro_fisher as nf


def test_gaps_that_depend_on_the_data_leave_marginals_and_conditionals_right():
    rows = gaussian_rows(4000)
    rows[(rows[:, 0] > MEAN[0]) & (np.arange(4000) % 4 > 0), 1] = np.nan
    assert (np.nanmean(rows[:, 1]) - MEAN[1]) / SD[1] < -0.3
    standard_draws(network := nf.ScoreModel().run(0, rows))
    # About 500 complete rows lie on that side, and give this mean an se of 0.03.
    draws = network.inpaint(0, [MEAN[0] + SD[0], np.nan], num_samples=4000)[:, 1]
    assert (draws.mean() - MEAN[1]) / SD[1] == pytest.approx(RHO, abs=0.1)


def test_separate_modes_keep_their_weights():
    rows = np.random.default_rng(0).normal(np.repeat([-5, 5], [400, 1600]))
    draws = nf.ScoreModel().run(0, rows.tolist()).sample(0, 4000)
    assert (draws < 0).mean() == pytest.approx(0.2, abs=0.05)
    assert draws[draws > 0].std() == pytest.approx(1, abs=0.1)
