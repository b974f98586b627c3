import pytest
from cases import CASES, Refusal
from support import assert_moments

import numpyro_fisher as nf

REFUSED = {name: case.expect for name, case in CASES.items() if isinstance(case.expect, Refusal)}


def fit(name, method=nf.FisherVI):
    case = CASES[name]
    return method(case.model).run(0, *case.args, **case.kwargs)


def assert_exact(result, name):
    for site, (mean, sd) in CASES[name].expect.items():
        assert_moments(result.get_samples()[site], mean, sd)


@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED.keys()))
def test_defaults_give_the_exact_answer(name):
    result = fit(name)
    assert result.verdict.trusted
    assert_exact(result, name)


@pytest.mark.parametrize("method", [nf.FisherVI, nf.NUTSBaseline])
@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_site_and_cause(name, method):
    with pytest.raises(nf.ModelError) as refusal:
        fit(name, method)
    assert all(word in str(refusal.value).lower() for word in REFUSED[name].words), refusal.value
