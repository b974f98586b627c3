"""What the search for a point estimate knows about its parameters and data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_fisher.search.space import SearchSpace


class Components(NamedTuple):
    """Coordinates that may be those of a mixture's components."""

    indices: np.ndarray  # (components, coordinates of each)
    weight_indices: np.ndarray  # (components - 1,) stick-breaking coordinates, or empty


class Domain(NamedTuple):
    space: SearchSpace
    site_names: np.ndarray  # of each coordinate
    components: Sequence[Components]
    # An estimator ignores its priors, so their ranges may be wrong. These arrays supply others.
    outcome: np.ndarray  # (rows,)
    arrays: Sequence[np.ndarray]
