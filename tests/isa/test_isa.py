import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import subspace_angles
from scipy.signal import lfilter
from sklearn.utils.estimator_checks import check_estimator

import nmca_lightning
from nmca_lightning import ISA, progress
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.errors import InputError
from nmca_lightning.isa import estimator
from nmca_lightning.isa.amari import amari_index
from nmca_lightning.isa.sources import all_k_independent, draw_source_set
from nmca_lightning.isa.trial import SOURCE_NAMES, theorem_trial


def mixed(sources, n_channels=None):
    width = sources.shape[1]
    mixing = np.random.default_rng(7).standard_normal((n_channels or width, width))
    return sources @ mixing.T, mixing


def letters(n_rows=1000, n_components=4, seed=0):
    return draw_source_set("letters", n_rows, np.random.default_rng(seed), n_components)[0]


def error_of(isa, mixing, sizes):
    return amari_index(isa.components_ @ mixing, sizes, isa.groups_)


@pytest.mark.parametrize("name", SOURCE_NAMES)
def test_finds_the_groups_and_beats_fastica(name):
    trial = theorem_trial(name, 2000, seed=50)
    assert trial["right_groups"] == 1
    assert trial["isa"] < 0.7 * trial["fastica"]
    assert trial["two_step"] < 0.08


@pytest.mark.parametrize("refine", [True, False])
@pytest.mark.parametrize("k", [2, 3, 4])
def test_dependence_that_no_pair_shows(k, refine):
    rng = np.random.default_rng(k)
    data, mixing = mixed(np.hstack([all_k_independent(k, 2000, rng) for _ in range(2)]))
    isa = ISA([k + 1] * 2, refine=refine, random_state=0).fit(data)
    assert error_of(isa, mixing, [k + 1] * 2) < 0.1


@pytest.mark.parametrize("k", [2, 3])
def test_parity_bits(k):
    bits = np.random.default_rng(0).integers(2, size=(2000, 3, k))
    sources = np.dstack([bits, bits.sum(axis=2) % 2]).reshape(2000, -1)
    data, mixing = mixed(sources)
    assert error_of(ISA(random_state=0).fit(data), mixing, [k + 1] * 3) < 0.005


def test_sizes_keep_their_order_and_a_number_is_enough():
    sources, sizes = draw_source_set("unequal", 2000, np.random.default_rng(0), 6)
    data, mixing = mixed(sources)
    isa = ISA([2, 3, 1], random_state=0).fit(data)
    assert isa.groups_ == [[0, 1], [2, 3, 4], [5]]
    assert error_of(isa, mixing, sizes) < 0.02
    assert error_of(ISA(n_subspaces=3, random_state=0).fit(data), mixing, sizes) < 0.02


@pytest.mark.parametrize("wanted", [{"sizes": [4, 2]}, {"n_subspaces": 2}])
def test_coarser_groups_keep_sources_whole(wanted):
    data, mixing = mixed(letters(n_components=6))
    isa = ISA(**wanted, random_state=0).fit(data)
    power = np.square(isa.components_ @ mixing)[isa.groups_[0]].sum(axis=0)
    assert set(power.reshape(3, 2).sum(axis=1).round()) == {0, 2}


@pytest.mark.parametrize("wanted", [{"sizes": [2, 1, 1]}, {"n_subspaces": 3}])
def test_finer_groups_cut_the_weaker_source(wanted):
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 2000)
    weak = draw_source_set("takano", 2000, rng, 2)[0]
    data, mixing = mixed(np.column_stack([np.cos(angle), np.sin(angle), weak]))
    isa = ISA(**wanted, random_state=0).fit(data)
    assert subspace_angles(isa.mixing_[:, max(isa.groups_, key=len)], mixing[:, :2]).max() < 0.1


def test_projections_are_each_sources_part_of_rank_deficient_data():
    sources = letters(2000)
    data, mixing = mixed(sources, n_channels=7)
    data = np.column_stack([data + 5, np.full(2000, 0.1)])
    isa = ISA(random_state=0).fit(data)
    assert isa.components_.shape == isa.mixing_.T.shape == (4, 8)
    assert_allclose(isa.inverse_transform(isa.transform(data)), data, atol=1e-8)
    parts = [isa.project(data, group) for group in range(2)]
    assert_allclose(sum(parts) + isa.mean_, data, atol=1e-8)
    truth = sources[:, :2] @ mixing[:, :2].T
    assert min(np.std(part[:, :7] - truth) for part in parts) < 0.03 * truth.std()


@settings(max_examples=8)
@given(st.lists(st.integers(-12, 12), min_size=4, max_size=4), st.integers(0, 1000))
def test_units_do_not_matter(exponents, seed):
    data, mixing = mixed(letters(seed=seed))
    units = 10.0 ** np.array(exponents)
    isa = ISA(random_state=seed).fit(data * units)
    assert error_of(isa, units[:, None] * mixing, [2, 2]) < 0.04
    assert_allclose(isa.transform(data * units).std(axis=0), 1)
    assert_array_equal(isa.mixing_.max(axis=0), np.abs(isa.mixing_).max(axis=0))


def test_dependence_matrix_shows_the_groups():
    dependence = ISA(random_state=0).fit(mixed(letters(2000))[0]).dependence_
    assert_allclose(dependence, dependence.T, atol=1e-5)
    assert_array_equal(dependence.diagonal(), 1)
    assert dependence[:2, 2:].max() < 0.15 < 0.4 < min(dependence[0, 1], dependence[2, 3])


def test_one_and_two_columns():
    u, v = np.random.default_rng(0).uniform(-1, 1, (2, 1000))
    assert ISA(random_state=0).fit(u[:, None]).groups_ == [[0]]
    assert ISA(random_state=0).fit(np.column_stack([u, u + v])).groups_ == [[0], [1]]
    assert ISA(random_state=0).fit(np.column_stack([u, u**2])).groups_ == [[0, 1]]


@pytest.mark.parametrize("n_gaussian", [1, 3])
def test_says_when_gaussian_directions_cannot_be_separated(n_gaussian, told):
    noise = np.random.default_rng(1).standard_normal((2000, n_gaussian))
    data, mixing = mixed(np.hstack([letters(2000, 2), noise]))
    isa = ISA(random_state=0).fit(data)
    assert np.flatnonzero(isa.gaussian_).tolist() in isa.groups_
    assert isa.gaussian_.sum() == n_gaussian
    assert isa.identifiable_ == (n_gaussian == 1) == ("cannot be separated" not in told.text)
    assert error_of(isa, mixing, [2, n_gaussian]) < 0.03


@pytest.mark.parametrize("kind", ["counts", "sparse"])
def test_discrete_and_sparse_sources_stay_apart(kind):
    rng, shape = np.random.default_rng(0), (3000, 6)
    spikes = rng.normal(size=shape) * (rng.random(shape) < 0.05)
    data, mixing = mixed(spikes if kind == "sparse" else rng.poisson(1, shape))
    isa = ISA(random_state=0).fit(data)
    assert error_of(isa, mixing, [1] * 6) < 0.005
    assert not isa.unsure_.any()


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([0, 0.5, 0.9]), st.sampled_from([0, 10, 1e4]))
def test_time_structure_and_an_outlier_change_nothing(seed, pole, deviations):
    data, mixing = mixed(lfilter([1], [1, -pole], letters(2000, seed=seed), axis=0))
    data[seed] += deviations * data.std(axis=0)
    isa = ISA(random_state=seed).fit(data)
    assert isa.groups_ == [[0, 1], [2, 3]]
    kept = np.delete(isa.transform(data), seed, axis=0)
    truth = np.delete(np.linalg.solve(mixing, data.T).T, seed, axis=0)
    angles = [
        subspace_angles(kept[:, :2] - kept[:, :2].mean(0), t)
        for t in np.hsplit(truth - truth.mean(0), 2)
    ]
    assert np.max(angles, axis=1).min() < 0.05
    assert_allclose(isa.transform(data).std(axis=0), 1)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_rhythms_are_unmixed_though_their_innovations_are_gaussian(noise):
    waves = np.sin(np.outer(np.arange(3000), [0.1, 0.237, 0.0513]))
    data, mixing = mixed(waves + np.random.default_rng(0).normal(0, noise, waves.shape))
    assert error_of(ISA(random_state=0).fit(data), mixing, [1, 1, 1]) < 0.02


@pytest.mark.parametrize("order", ["sorted", "held"])
def test_rows_that_only_look_like_a_time_series(order):
    sources = letters(2000)
    rows = np.argsort(sources[:, 0]) if order == "sorted" else np.arange(2000).repeat(4)
    data, mixing = mixed(sources[rows])
    assert error_of(ISA(random_state=0).fit(data), mixing, [2, 2]) < 0.02


def test_slow_gaussian_series_are_not_identifiable(told):
    noise = np.random.default_rng(0).standard_normal((5000, 6))
    isa = ISA(random_state=0).fit(mixed(lfilter([1], [1, -0.99], noise, axis=0))[0])
    assert not isa.identifiable_ and isa.unsure_.tolist() == [True]
    assert "no separation" in told.text


@pytest.mark.parametrize("options", [{}, {"sizes": [2, 2]}, {"n_subspaces": 2}])
def test_channels_beyond_the_sources_are_left_out(options, told):
    data, mixing = mixed(letters(2000), n_channels=12)
    data += np.random.default_rng(1).normal(0, 0.1, data.shape)
    isa = ISA(**options, random_state=0).fit(data)
    assert error_of(isa, mixing, [2, 2]) < 0.02
    assert "kept the 4 strongest of 12" in told.text
    assert np.std(isa.inverse_transform(isa.transform(data)) - data) < 0.1
    assert len(ISA(n_components=12, refine=False).fit(data).components_) == 12


def test_weak_sources_are_not_taken_for_noise():
    data = mixed(letters(2000, 8) * np.repeat([100, 1], [2, 6]))[0]
    assert ISA(random_state=0).fit(data).groups_ == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_groups_that_change_between_halves_are_unsure(told):
    rng = np.random.default_rng(0)
    moving = rng.laplace(size=(4000, 2))
    moving[2000:] = moving[2000:] @ [[0.8, 0.6], [-0.6, 0.8]]
    data, mixing = mixed(np.hstack([letters(4000, 2), moving]))
    isa = ISA(random_state=0).fit(data)
    steady = np.array([np.abs(isa.components_[g] @ mixing[:, :2]).max() > 0.5 for g in isa.groups_])
    assert_array_equal(isa.unsure_, ~steady)
    assert isa.stability_[~steady].max() < 0.8 < 0.95 < isa.stability_[steady].item()
    assert f"groups {np.flatnonzero(~steady).tolist()} are unsure" in told.text


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"sizes": [2, 3]}, letters(), "add up to 5, but the data has 4"),
        ({"sizes": [4, 0]}, letters(), "positive whole numbers"),
        ({"sizes": []}, letters(), "positive whole numbers"),
        ({"sizes": [2, 1], "n_components": 4}, letters(), "add up to 3, but the data has 4"),
        ({"sizes": 4}, letters(), "must be a list"),
        ({"sizes": [2, 2], "n_subspaces": 3}, letters(), "sizes lists 2"),
        ({"n_subspaces": 5}, letters(), "has 4 components"),
        ({"n_subspaces": 1.5}, letters(), "positive whole number"),
        ({"n_components": 5}, letters(), "rank 4"),
        ({}, letters(11), "Too few rows"),
        ({}, letters(3), "minimum of 10"),
        ({}, np.full((50, 2), 0.1), "constant"),
        ({}, np.full((50, 2), np.nan), "NaN"),
        ({}, np.arange(50.0), "Reshape"),
        ({}, [["a", "b"]] * 50, "could not convert"),
    ],
)
def test_bad_input_gets_one_line(options, data, message):
    with pytest.raises(InputError, match=message) as caught:
        ISA(**options).fit(data)
    assert "\n" not in str(caught.value)


@pytest.mark.filterwarnings("error")
def test_frames_pickles_and_seeds(capsys, told):
    frame = pd.DataFrame(mixed(letters())[0], columns=list("abcd"))
    isa = ISA(random_state=3).set_output(transform="pandas").fit(frame)
    assert_array_equal(isa.components_, ISA(random_state=3).fit(frame).components_)
    restored = pickle.loads(pickle.dumps(isa)).transform(frame)
    assert list(restored.columns) == ["isa0", "isa1", "isa2", "isa3"]
    assert_allclose(isa.inverse_transform(restored), frame, atol=1e-9)
    assert capsys.readouterr() == ("", "") and not told.text
    with pytest.raises(InputError, match="feature names"):
        isa.transform(frame[list("bacd")])
    with pytest.raises(InputError, match="from 0 to 1"):
        isa.project(frame, 2)


def test_scikit_learn_conventions():
    check_estimator(ISA(random_state=0), on_skip=None)


def test_does_not_import_torch():
    code = "import sys, nmca_lightning.isa.trial; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_two_shapes_come_back_from_distorted_views():
    data = Synthetic(5000, n_components=4, n_channels=8, sources="letters", n_held_out=0).load()
    views = data.views
    shared = (
        nmca_lightning.SharedComponents(n_components=4, random_state=0).fit(views).shared(views)
    )
    isa = ISA(random_state=0).fit(shared)
    mixing = np.linalg.lstsq(data.sources, shared)[0].T
    assert error_of(isa, mixing, [2, 2]) < 0.02


def beat(signal, rate=250):
    """Beats a minute, from 70 to 180, and the autocorrelation of the power at that period."""
    power = signal**2 - np.mean(signal**2)
    echoes = np.correlate(power, power, "full")[len(power) - 1 :] / (power @ power)
    lags = np.arange(rate * 60 // 180, rate * 60 // 70)
    period = lags[echoes[lags].argmax()]
    return 60 * rate / period, echoes[period]


@pytest.mark.parametrize("n_subspaces", [None, 2, 3])
def test_mother_and_foetus_fall_in_different_groups(real_data, n_subspaces):
    data = np.loadtxt(real_data / "foetal_ecg" / "foetal_ecg.dat")[:, 1:]
    isa = ISA(n_subspaces=n_subspaces, random_state=0).fit(data)
    rates, echoes = np.transpose([beat(signal) for signal in isa.transform(data).T])
    mother, foetus = ((abs(rates - rate) < 5) & (echoes > 0.25) for rate in (81, 134))
    assert mother.sum() >= 2 and foetus.sum() == 2
    assert not any(mother[group].any() and foetus[group].any() for group in isa.groups_)
    assert any(mother[group].sum() == mother.sum() for group in isa.groups_)


@pytest.mark.parametrize("shown", [True, False])
def test_a_slow_fit_shows_progress_unless_told_not_to(screen, monkeypatch, shown):
    stderr, separate = screen(), estimator.separate

    def slow(*arguments):
        assert bool(progress._open) == shown
        if shown:
            stderr.wait_for("Unmixing")
        return separate(*arguments)

    monkeypatch.setattr(estimator, "separate", slow)
    data = np.random.default_rng(0).random((5000, 2))
    isa = ISA(refine=False, progress=shown).fit(data)
    assert_allclose(isa.transform(data), np.linalg.solve(isa.mixing_, (data - data.mean(0)).T).T)
    assert bool(stderr.getvalue()) == shown


@pytest.mark.filterwarnings("error", "ignore::nmca_lightning.errors.DataWarning")
@settings(max_examples=25)
@given(st.integers(0, 10_000), st.integers(15, 300), st.integers(1, 5), st.booleans())
def test_odd_columns_give_a_finite_and_invertible_fit(seed, n_rows, width, counted):
    rng, steps = np.random.default_rng(seed), np.arange(n_rows)
    kinds = [
        steps,
        steps % 2,
        steps == 3,
        steps > n_rows // 2,
        np.sin(steps),
        rng.standard_cauchy(n_rows),
        rng.normal(size=n_rows).cumsum(),
        rng.random(n_rows),
    ]
    data = rng.permutation(kinds)[:width].T
    isa = ISA(n_subspaces=min(width, 2) if counted else None, random_state=0).fit(data)
    assert_allclose(isa.inverse_transform(isa.transform(data)), data, atol=1e-4)
    assert ((isa.stability_ >= 0) & (isa.stability_ <= 1)).all()
