"""The table of a result's marginals."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import pandas as pd

from numpyro_fisher.sampling.convergence import LEAST_DRAWS, mixing

_LEVELS = {"5%": 0.05, "50%": 0.5, "95%": 0.95}


def split_complex_sites(samples: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With ``z.real`` and ``z.imag`` in place of a complex site ``z``."""
    parts: dict[str, np.ndarray] = {}
    for name, x in samples.items():
        is_complex = x.dtype.kind == "c"
        parts |= {f"{name}.real": x.real, f"{name}.imag": x.imag} if is_complex else {name: x}
    return parts


def scalar_labels(samples: Mapping[str, np.ndarray], limit: int | None = None) -> list[str]:
    """Labels such as ``beta[0]``."""
    entries = ((name, i) for name, draws in samples.items() for i in np.ndindex(draws.shape[1:]))
    return [
        f"{name}[{', '.join(map(str, i))}]" if i else name for name, i in islice(entries, limit)
    ]


def scalar_columns(
    samples: Mapping[str, np.ndarray], limit: int | None = None
) -> tuple[list[str], np.ndarray]:
    """Their labels, and the draws with one column for each."""
    samples = split_complex_sites(samples)
    columns = [draws.reshape(len(draws), -1)[:, :limit] for draws in samples.values()]
    return scalar_labels(samples, limit), np.concatenate(columns, axis=1, dtype=float)[:, :limit]


def summarise(
    samples: Mapping[str, np.ndarray], num_chains: int | None, limit: int | None = None
) -> pd.DataFrame:
    labels, draws = scalar_columns(samples, limit)
    table = {"mean": draws.mean(0), "sd": draws.std(0, ddof=int(len(draws) > 1))}
    table |= zip(_LEVELS, np.quantile(draws, list(_LEVELS.values()), axis=0), strict=True)
    if num_chains and len(draws) >= LEAST_DRAWS * num_chains:
        bulk, tail, r_hat = mixing(draws.reshape(num_chains, -1, len(labels)))
        # A discrete value that never changes may be certain or stuck, and the draws cannot tell.
        sites = split_complex_sites(samples).values()
        is_discrete = np.repeat([x.dtype.kind != "f" for x in sites], [x[0].size for x in sites])
        is_unknown = is_discrete[:limit] & (draws == draws[0]).all(0)
        bulk, tail, r_hat = np.where(is_unknown, np.nan, [bulk, tail, r_hat])
        table |= {"ess_bulk": bulk.round(), "ess_tail": tail.round(), "r_hat": r_hat}
    return pd.DataFrame(table, index=labels)
