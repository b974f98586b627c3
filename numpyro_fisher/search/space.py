"""What a global search takes: a function to evaluate, and the coordinates to examine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# Maps (count, dim) points to their log densities, -inf where not finite, and their gradients.
type Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class SearchSpace(NamedTuple):
    """Unconstrained coordinates. The density is concave along any that ``sites`` leaves out."""

    location: np.ndarray  # (dim,), of the prior
    scale: np.ndarray  # (dim,), of the prior
    is_logarithmic: np.ndarray  # (dim,)
    sites: Sequence[np.ndarray]  # the coordinate indices of each site that must be searched
    interactions: Sequence[np.ndarray]  # indices of such coordinates that share a density term
    quantile_count: int = 80  # of the prior, on each line

    def compute_radius(self, centre: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """How far from ``centre`` to search: over the prior, and far past the fit's own range."""
        past_fit = np.minimum(100 * sd, np.where(self.is_logarithmic, 6.0, np.inf))
        return np.maximum(np.abs(self.location - centre) + 3.5 * self.scale, past_fit)

    def find_undetermined(self, sd: np.ndarray) -> np.ndarray:
        """Where a fit is not much narrower than the prior, as while an amplitude is still zero."""
        return sd > 0.1 * self.scale

    def compute_quantiles(self, levels: np.ndarray, indices: np.ndarray | int) -> np.ndarray:
        """Logistic quantiles, which under the default scale are uniform on an interval support."""
        return self.location[indices] + self.scale[indices] / 1.5 * np.log(levels / (1 - levels))
