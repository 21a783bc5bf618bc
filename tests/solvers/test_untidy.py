"""Tables as users have them: slips, rare channels, bursts, and signal that curves cannot reach."""

import numpy as np
import pytest
from recovery import fit, halves, kinds

from nmca_lightning import SharedComponents
from nmca_lightning.errors import DataWarning
from nmca_lightning.report import Analysis


def one_source(rng, source, widths=(8, 6)):
    noise = [rng.normal(size=(len(source), width)) for width in widths]
    return [source[:, None] * rng.normal(size=own.shape[1]) + own for own in noise]


def agreement(found, source):
    return abs(np.corrcoef(found[:, 0], source)[0, 1])


@pytest.mark.parametrize("seed", range(4))
def test_one_bad_cell_is_named_and_the_component_is_found(seed):
    rng = np.random.default_rng(seed)
    source = rng.normal(size=200)
    views = [100 + view for view in one_source(rng, source)]
    views[0][17, 2] *= 100
    with pytest.warns(DataWarning, match="row 17, column 2"):
        model = SharedComponents("auto", predictor=False).fit(views)
    assert model.n_components_ == 1
    assert agreement(model.shared(views), source) > 0.88


def test_rare_channels_cost_little():
    rng = np.random.default_rng(0)
    views = [rng.poisson(np.exp(v)) for v in one_source(rng, rng.normal(size=1150), (20, 20))]
    rare = [
        np.c_[v, rng.poisson(30, (1150, 400)) * (rng.random((1150, 400)) < 0.02)] for v in views
    ]
    (train, fresh), (clean, clean_fresh) = halves(rare, 150), halves(views, 150)
    assert fit(train, 1).score(fresh) > fit(clean, 1).score(clean_fresh) - 0.03


@pytest.mark.parametrize("seed", range(4))
def test_bursts_that_mix_linearly_keep_up_with_straight_lines(seed):
    rng = np.random.default_rng(seed)
    train, fresh = halves(one_source(rng, source := rng.standard_t(2.5, 1400)), 400)
    ours, linear = (fit(train, 1, model=model).shared(fresh) for model in ("spline", "cca"))
    assert agreement(ours, source[400:]) > agreement(linear, source[400:]) - 0.01


def test_smooth_curves_beat_the_fixed_ones_where_no_other_kind_applies():
    rng = np.random.default_rng(0)
    # The channels are uniform, so their own values suggest no curve.
    first, second = rng.uniform(-2, 2, (2, 3000, 30))
    second[:, 0] = np.tanh(4 * first[:, :3]).sum(axis=1) + rng.normal(0, 0.5, 3000)
    train, fresh = halves([first, second], 1500)
    model = fit(train, 1)
    assert kinds(model) == ["smooth", "smooth"]
    assert model.score(fresh) > fit(train, 1, model="cca").score(fresh) + 0.02


def products(rng, n_rows):
    first = rng.normal(size=(n_rows, 3))
    signal = first[:, :1] * first[:, 1:2] + 0.4 * first[:, 2:]
    return [first, signal + rng.normal(0, 0.5, (n_rows, 3))]


def test_auto_takes_a_kernel_only_where_channels_mix():
    rng = np.random.default_rng(0)
    train, fresh = halves(products(rng, 1200), 600)
    assert fit(train, 1, model="auto").score(fresh) > fit(train, 1).score(fresh) + 0.3
    straight = one_source(rng, rng.normal(size=400))
    assert SharedComponents(1, "auto").fit(straight).weights_ is not None


def test_a_report_says_when_a_kernel_does_clearly_better():
    rng = np.random.default_rng(0)
    for views, is_said in (
        (products(rng, 600), True),
        (one_source(rng, rng.normal(size=300)), False),
    ):
        verdict = Analysis(SharedComponents(1).fit(views), views).summary["verdict"]
        assert any("mixes channels" in sentence for sentence in verdict) == is_said
