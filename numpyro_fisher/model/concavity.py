"""Proving from a traced model that its log density is concave in a site, given the others.

A global search skips such a site, which spares it the coefficients of any generalised linear model.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from numpyro import distributions as dist

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Program
from numpyro_fisher.model import replay
from numpyro_fisher.model.replay import Message, Trace

_PREFIX = "latent "
_SELECTIONS = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "rev", "split", "name"),
    *("gather", "slice", "dynamic_slice"),
}
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "concatenate", "stack", "pad"}


class Form(IntEnum):
    """How an array depends on a site. Each form is a function of the ones before it."""

    CONSTANT = 0
    AFFINE = 1
    EXP_OF_AFFINE = 2
    SIGMOID_OF_AFFINE = 3
    OTHER = 4


_LOCATION_SCALE = {"value": Form.AFFINE, "loc": Form.AFFINE, "scale": Form.CONSTANT}
# The form that each argument may have in a log density that is concave in the site.
_CONCAVE_FORMS: dict[type, dict[str, Form]] = {
    dist.Normal: _LOCATION_SCALE,
    dist.Laplace: _LOCATION_SCALE,
    dist.Logistic: _LOCATION_SCALE,
    dist.LogNormal: {"loc": Form.AFFINE, "scale": Form.CONSTANT},
    dist.MultivariateNormal: {
        "value": Form.AFFINE,
        "loc": Form.AFFINE,
        "scale_tril": Form.CONSTANT,
    },
    dist.GaussianRandomWalk: {"value": Form.AFFINE, "scale": Form.CONSTANT},
    dist.ImproperUniform: {"value": Form.AFFINE},
    dist.BernoulliLogits: {"logits": Form.AFFINE},
    dist.BernoulliProbs: {"probs": Form.SIGMOID_OF_AFFINE},
    dist.BinomialLogits: {"logits": Form.AFFINE, "total_count": Form.CONSTANT},
    dist.CategoricalLogits: {"logits": Form.AFFINE},
    dist.Poisson: {"rate": Form.EXP_OF_AFFINE},
    dist.Exponential: {"rate": Form.EXP_OF_AFFINE},
    dist.Gamma: {"rate": Form.EXP_OF_AFFINE, "concentration": Form.CONSTANT},
    dist.NegativeBinomial2: {"rate": Form.EXP_OF_AFFINE, "concentration": Form.CONSTANT},
}


class Concavity(NamedTuple):
    concave_sites: set[str]
    term_inputs: list[set[str]]  # the latent sites that each term of the density reads


def mark_latent(name: str, value: Any) -> Any:
    """An identity that ``analyze_concavity`` recognises in the traced program."""
    return checkpoint_name(value, _PREFIX + name)


def collect_arguments(sites: Trace) -> dict[tuple[str, int], list[Any]]:
    """The arrays in each sample site's density, by the site and the form that they may have."""
    arguments: dict[tuple[str, int], list[Any]] = {}
    for name, site in sites.items():
        for form, value in _list_arguments(site) if site["type"] == "sample" else ():
            arrays = [x for x in jax.tree.leaves(value) if isinstance(x, jax.core.Tracer)]
            arguments.setdefault((name, int(form)), []).extend(arrays)
    return arguments


def analyze_concavity(program: Program, candidates: Sequence[str]) -> Concavity:
    """For a program whose last output is that of ``collect_arguments``.

    ``candidates`` are the sites whose coordinates are their own values.
    """
    inputs: list[frozenset[Any]] = [frozenset()] * len(program.jaxpr.invars)
    labels = jaxprs.propagate(program.jaxpr, inputs, _infer_forms)
    output_labels = jax.tree.unflatten(jax.tree.structure(program.output), labels)[-1]
    term_inputs: dict[str, set[str]] = {}
    nonconcave = set()
    for (term, allowed_form), arrays in output_labels.items():
        for site, form in (item for array in arrays for item in _get_forms(array).items()):
            term_inputs.setdefault(term, set()).add(site)
            if form != allowed_form:
                nonconcave.add(site)
    traced = set().union(*term_inputs.values())
    return Concavity(traced.intersection(candidates) - nonconcave, list(term_inputs.values()))


def _list_arguments(site: Message) -> Iterator[tuple[Form, Any]]:
    fn = replay.innermost(site["fn"])
    yield Form.CONSTANT, (site["scale"], replay.entry_mask(site["fn"]))
    if type(fn) in _CONCAVE_FORMS:
        forms = {"value": Form.CONSTANT} | _CONCAVE_FORMS[type(fn)]
        for name, form in forms.items():
            yield form, site["value"] if name == "value" else getattr(fn, name)
        yield Form.CONSTANT, fn.support
    elif type(fn).__module__.startswith("numpyro."):
        yield Form.CONSTANT, (fn, site["value"])
    else:  # it may close over arrays that are not among its leaves
        yield Form.CONSTANT, site["fn"].log_prob(site["value"])


def _get_forms(labels: frozenset[tuple[str, Form]]) -> dict[str, Form]:
    return dict(sorted(labels))  # the last form of each site


def _infer_forms(
    primitive: str, operands: list[frozenset[Any]], params: Any
) -> list[tuple[str, Form]]:
    if primitive == "name" and params["name"].startswith(_PREFIX):
        return [(params["name"].removeprefix(_PREFIX), Form.AFFINE)]
    is_cast = primitive == "convert_element_type" and params["new_dtype"].kind == "f"
    if primitive in _SELECTIONS or is_cast:
        return []
    forms = list(map(_get_forms, operands))
    return [
        (site, _combine_forms(primitive, [x.get(site, Form.CONSTANT) for x in forms]))
        for site in set().union(*forms)
    ]


def _combine_forms(primitive: str, forms: list[Form]) -> Form:
    is_product = primitive in ("mul", "div", "dot_general")
    if max(forms) == Form.AFFINE:
        is_scaled = is_product and sum(forms) == 1 and (primitive != "div" or not forms[1])
        if is_scaled or primitive in _SUMS or primitive == "select_n":
            return Form.AFFINE
        links = {"exp": Form.EXP_OF_AFFINE, "logistic": Form.SIGMOID_OF_AFFINE}
        return links.get(primitive, Form.OTHER)
    if primitive in ("mul", "div") and set(forms) <= {Form.CONSTANT, Form.EXP_OF_AFFINE}:
        return Form.EXP_OF_AFFINE
    return Form.OTHER
