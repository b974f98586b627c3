"""Mass that a candidate puts outside the support on which a comparison scores it."""

from collections.abc import Callable, Mapping

import numpy as np

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import prediction
from numpyro_fisher.scoring.terms import Terms

_SIMULATED_VALUES = 4000
_MOST_LEAKED = 0.05


def leak_reasons(terms: Terms, draws: Callable[[], Mapping[str, np.ndarray]]) -> list[str]:
    """W cannot see that mass, so what it scores is the candidate truncated to the support."""
    narrowed = [
        new for new, old in zip(terms.fields, terms.declared, strict=True) if new is not old
    ]
    if not narrowed:
        return []
    rng, count = np.random.default_rng(0), _SIMULATED_VALUES // narrowed[0].values.size + 1
    picked = {name: x[np.linspace(0, len(x) - 1, count).astype(int)] for name, x in draws().items()}
    try:
        simulated = prediction.predict(terms.subject.model, picked, rng, None)
    except ModelError as error:
        return [
            f"Its mass of {quoted(field.name for field in narrowed)} outside the support that the "
            f"candidates share is unknown, because it cannot be sampled. {error}"
        ]
    reasons = []
    for field in narrowed:
        values = np.stack([simulated[site.name] for site in field.sites], axis=1)
        values = np.stack([field.to_rows(x) for x in values])
        is_outside = (values < field.lower) | (values > field.upper)
        share = is_outside[:, field.weights > 0].mean()
        if share > _MOST_LEAKED:
            reasons.append(
                f"It puts {share:.0%} of the mass of {field.name!r} outside the support that the "
                "candidates share. Scores cannot see that, so they flatter it. Truncate it, or "
                "drop it."
            )
    return reasons
