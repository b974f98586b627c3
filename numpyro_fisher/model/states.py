"""Summed-out discrete latents, drawn given the data that a prediction is passed."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
from numpyro.primitives import Messenger

from numpyro_fisher.model import enumeration, replay
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.discrete_tables import site_of
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import Survey


def given_data(
    run: Callable[[], None],
    survey: Survey,
    sites: replay.Trace,
    hidden: Collection[str],
    held: Collection[str],
    key: jax.Array,
) -> dict[str, jax.Array]:
    """The ``hidden`` latents, given the data and the ``held`` values in the trace ``sites``."""
    traced_value = fixer({name: site["value"] for name, site in sites.items()})
    *_, last = (n for n, site in sites.items() if n in (*hidden, *held) or site.get("is_observed"))
    is_unrolled = replay.STEP in sites[last]["infer"] and len(sites[last]["value"]) == 1

    def choose(site: Message, step: Any) -> Any:
        if site["value"] is not None or site["name"] in hidden:
            return None
        if site["name"] not in held:  # it is yet to be drawn
            site["fn"] = site["fn"].mask(False)
        return traced_value(site, step)

    def run_until_last() -> None:
        with contextlib.suppress(_Finished), _Until(last, is_unrolled):
            run()

    discrete = {n: replace(survey.discrete[n], shape=sites[n]["value"].shape) for n in hidden}
    left = replace(survey, discrete=discrete)
    return enumeration.sample_discrete(run_until_last, left, choose, key, hidden)


class _Finished(Exception):
    pass


class _Until(Messenger):
    """Ends a run after a site. What follows, a forecast say, need not suit enumeration."""

    def __init__(self, last: str, is_unrolled: bool) -> None:
        super().__init__()
        self._last, self._is_unrolled = last, is_unrolled

    def postprocess_message(self, msg: Message) -> None:
        name = msg["name"] if msg["type"] == "sample" else ""
        if (site_of(name) if self._is_unrolled else name) == self._last:
            raise _Finished
