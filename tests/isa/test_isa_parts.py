import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import block_diag
from scipy.signal import lfilter

from nmca_lightning.datamodules import Synthetic
from nmca_lightning.errors import InputError
from nmca_lightning.isa.amari import amari_index
from nmca_lightning.isa.dependence import non_gaussianity, pairwise
from nmca_lightning.isa.ica import marginal_entropies
from nmca_lightning.isa.mixture import fit_mixture
from nmca_lightning.isa.preparation import innovations, whiten
from nmca_lightning.isa.scores import fit_score
from nmca_lightning.isa.sources import draw_source_set
from nmca_lightning.metrics import AmariIndex


def test_amari_index_by_hand():
    # Block means are [[2, 0.5], [0.2, 1]].
    product = np.array([[-2, 1, 0], [0.1, 1, -1], [-0.3, 1, 1]])
    expected = (0.25 + 0.2 + 0.1 + 0.5) / 4
    assert amari_index(product, [1, 2]) == pytest.approx(expected)
    metric = AmariIndex([1, 2])
    metric.update(torch.eye(3), torch.tensor(product))
    metric.update(torch.ones(3, 3))
    assert metric.compute().item() == pytest.approx((expected + 1) / 2)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(0, 1000))
def test_amari_index_ignores_order_and_mixing_within_groups(sizes, seed):
    rng = np.random.default_rng(seed)
    product = block_diag(*[rng.standard_normal((size, size)) for size in sizes])
    order = rng.permutation(len(product))
    groups = np.split(np.argsort(order), np.cumsum(sizes)[:-1])
    assert amari_index(product[order], sizes, groups[::-1]) == 0


@pytest.mark.parametrize("found", [[2, 3], [4], [4, 0], [[0, 1], [1, 2]]])
def test_amari_index_refuses_blocks_that_do_not_fit(found):
    with pytest.raises(InputError):
        amari_index(np.eye(4), [2, 2], found)


def test_entropy_matches_the_gaussians():
    x = np.random.default_rng(0).standard_normal((1, 20_000))
    assert marginal_entropies(x) == pytest.approx(stats.norm.entropy(), abs=0.01)


@pytest.mark.parametrize("poles", [[], [0.9], [0.8, -0.5]])
def test_innovations_undo_an_autoregression(poles):
    rng = np.random.default_rng(0)
    shocks, mixing = rng.laplace(size=(3, 5000)), rng.standard_normal((3, 3))
    series = mixing @ lfilter([1], np.atleast_1d(np.poly(poles)), shocks)
    found = np.linalg.solve(mixing, innovations(series, np.zeros(5000, dtype=bool)))
    assert np.std(found - shocks[:, len(poles) :]) < 0.06 * shocks.std()


@given(st.integers(0, 1000), st.floats(1.5, 5))
def test_an_outlier_does_not_sway_the_whitening(seed, exponent):
    rng = np.random.default_rng(seed)
    clean = rng.uniform(-1, 1, (4, 2000))
    spoiled = clean.copy()
    spoiled[:, 7] = 10**exponent * rng.choice([-1, 1], 4)
    _, whitener, outliers = whiten(spoiled)
    assert np.flatnonzero(outliers).tolist() == [7]
    assert_allclose(np.cov(whitener @ clean), np.eye(4), atol=0.05)


def test_a_leak_between_discrete_sources_is_not_dependence():
    counts = np.random.default_rng(0).poisson(1, (2, 20_000)) - 1.0
    assert not pairwise(np.array([[1, 0.04], [-0.04, 1]]) @ counts)[1][0, 1]


def test_slow_noise_is_gaussian_and_bursts_are_not():
    noise = np.random.default_rng(0).standard_normal((2, 5000))
    signals = [lfilter([1], [1, -0.99], noise[0]), noise[1] * np.repeat([1, 3], 2500)]
    slow, bursts = non_gaussianity(stats.zscore(signals, axis=1))
    assert slow < 1 < bursts


def test_score_matches_students():
    points = stats.multivariate_t(shape=0.6 * np.eye(2), df=5, seed=0).rvs(10_000).T
    truth = 7 * points / (3 + np.square(points).sum(axis=0))
    score, information = fit_score(points, fit_mixture(points))
    assert np.std(score(points) - truth) < 0.1 * truth.std()
    assert_allclose(information, np.cov(truth), atol=0.1)


def test_slow_independent_signals_are_not_dependent():
    signals = np.random.default_rng(0).standard_normal((6, 5019))
    slow = np.array([np.convolve(x, np.ones(20), "valid") for x in signals]) / np.sqrt(20)
    assert pairwise(slow)[1].sum() == len(slow)


def test_weakly_dependent_sources_meet_the_entropy_power_inequality():
    sources = draw_source_set("takano", 100_000, np.random.default_rng(0))[0]
    for pair in np.split(sources, 3, axis=1):
        powers = np.exp(2 * stats.differential_entropy(pair))
        for angle in np.arange(0.1, np.pi, 0.2):
            w = np.array([np.cos(angle), np.sin(angle)])
            assert np.exp(2 * stats.differential_entropy(pair @ w)) > w**2 @ powers


@pytest.mark.parametrize("name", ["spherical", "lp-spherical", "rotation-90"])
def test_symmetric_sources_survive_a_quarter_turn(name):
    u, v = draw_source_set(name, 20_000, np.random.default_rng(0))[0][:, :2].T
    assert stats.ks_2samp(u + v / 2, u / 2 - v).statistic < 0.02


def test_any_three_are_independent_and_four_are_not():
    sources = draw_source_set("all-3-independent", 20_000, np.random.default_rng(0), 4)[0]
    cells = stats.rankdata(sources, "ordinal", axis=0) * 3 // 20_001
    for left_out in range(4):
        table = stats.contingency.crosstab(*np.delete(cells, left_out, axis=1).T).count
        assert stats.chi2_contingency(table).pvalue > 1e-3
    assert stats.chi2_contingency(stats.contingency.crosstab(*cells.T).count).pvalue < 1e-9


def test_synthetic_refuses_to_cut_a_source():
    with pytest.raises(InputError, match="cut a 'wires' source"):
        Synthetic(n_components=4, sources="wires").load()
