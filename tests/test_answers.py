"""An outcome, completed tables, a new cohort, and recordings in and out."""

import json
from pathlib import Path

import mne
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import balanced_accuracy_score, r2_score

from nmca_lightning import SharedComponents
from nmca_lightning.datamodules import MNEViews
from nmca_lightning.errors import InputError
from nmca_lightning.report import Analysis, report_figures


def study(n_rows=600, seed=0, width=12):
    """Two views, and their sources: one shared, and one of the second view alone."""
    rng = np.random.default_rng(seed)
    sources, loadings = rng.normal(size=(n_rows, 2)), rng.choice([-1, 1], (2, 2, width))
    loadings[0, 1] = 0
    return list(sources @ loadings + 0.5 * rng.normal(size=(2, n_rows, width))), sources


def rows(views, part):
    return [view[part] for view in views]


TRAIN, TEST = slice(200), slice(200, None)


def test_classes_are_predicted_from_what_a_view_has_alone_and_scored_honestly():
    views, sources = study()
    labels = np.where(sources[:, 1] > 0.7, "case", "control")
    fit = SharedComponents(1).fit(rows(views, TRAIN), outcome=labels[TRAIN])
    score = balanced_accuracy_score(labels[TEST], fit.predict_outcome(rows(views, TEST)))
    assert score > 0.85 and fit.outcome_score_ == pytest.approx(score, abs=0.07)
    blind = fit.predict_outcome([views[0][TEST], None])
    assert balanced_accuracy_score(labels[TEST], blind) < 0.6
    plain = SharedComponents(1).fit(rows(views, TRAIN))
    assert_array_equal(plain.p_values_, fit.p_values_)
    assert not hasattr(plain, "outcome_score_")
    with pytest.raises(InputError, match="needs a fit with an outcome"):
        plain.predict_outcome(views)


def test_an_outcome_that_only_goes_with_the_subject_scores_at_chance():
    rng, subjects = np.random.default_rng(0), np.arange(300) // 5
    views = list(rng.normal(size=(2, 60, 80))[:, subjects] + 0.3 * rng.normal(size=(2, 300, 80)))
    fit = SharedComponents(1, "cca", assess=False, predictor=False)
    assert fit.fit(views, groups=subjects, outcome=subjects % 2).outcome_score_ < 0.65
    assert (
        fit.fit(views, groups=subjects, outcome=rng.normal(size=60)[subjects]).outcome_score_ < 0.1
    )


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(["cca", "spline", "kcca"]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_numbers_are_joined_by_id_beside_gaps_and_covariates(model, has_gaps, adjusts, seed):
    views, sources = study(200, seed, width=6)
    ids, rng = pd.Index([f"s{n}" for n in range(200)], name="id"), np.random.default_rng(seed)
    frames = [pd.DataFrame(v, ids).add_prefix(n) for v, n in zip(views, "ab", strict=True)]
    frames = [frame.mask(has_gaps & (rng.random(frame.shape) < 0.05)) for frame in frames]
    extra = {"covariates": pd.DataFrame({"age": rng.normal(size=200)}, ids)} if adjusts else {}
    truth = pd.Series(50 + 10 * sources[:, 0], ids)
    fit = SharedComponents(1, model, assess=False).fit(frames, outcome=truth[:20:-1], **extra)
    fit.save("fit.ckpt")
    loaded = SharedComponents.load("fit.ckpt")
    assert r2_score(truth[:20], loaded.predict_outcome(frames, **extra)[:20]) > 0.7
    assert loaded.outcome_score_ == fit.outcome_score_ > 0.7
    for filled, frame in zip(loaded.impute(frames, **extra), frames, strict=True):
        assert np.isfinite(np.asarray(filled)).all()
        assert_array_equal(np.asarray(filled)[frame.notna()], frame.to_numpy()[frame.notna()])


def test_analyze_reports_the_outcome_and_the_channels_that_carry_it(nmca):
    views, sources = study(120, width=4)
    for name, view in zip("ab", views, strict=True):
        pd.DataFrame(view).add_prefix(name).assign(**{f"{name}_noise": view[::-1, 0]}).to_csv(
            f"{name}.csv", index=False
        )
    pd.DataFrame({"dose": sources[:, 1]}).to_csv("y.csv", index=False)
    assert "held-out R² is 0." in nmca("analyze a.csv b.csv --outcome y.csv:dose --out out")
    found = json.loads(Path("out/summary.json").read_text())["outcome"]["views"]
    assert found["a"]["score"] < 0.1 < 0.8 < found["b"]["score"]
    assert found["b"]["channels"][-1][0] == "b_noise"
    assert "The outcome" in Path("out/report.html").read_text()


def test_skewed_amounts_are_predicted_and_imputed_on_the_log_scale():
    views, _ = study()
    logs = 8 + 2 * np.c_[views[1], np.random.default_rng(1).normal(size=600)]
    train, (first, second) = (rows([views[0], np.exp(logs)], part) for part in (TRAIN, TEST))
    fit, logs = SharedComponents(1, assess=False).fit(train), logs[TEST, :-1]
    # The shared source is 1 of a channel's variance of 2.25, and the private one another.
    assert r2_score(logs, np.log(fit.predict_view([first, None], 1))[:, :-1]) > 0.38
    assert_allclose(fit.prediction_scores_[1], [0.44] * 12 + [0], atol=0.17)
    assert_allclose(fit.impute([first, None])[1], fit.predict_view([first, None], 1))
    second[:, 0] = np.nan
    assert r2_score(logs[:, 0], np.log(fit.impute([first, second])[1][:, 0])) > 0.8


def test_deeper_samples_land_where_they_belong():
    rng = np.random.default_rng(0)
    sources, depths = rng.normal(size=(500, 2)), rng.lognormal(0, 0.3, (500, 1))
    means = np.exp(sources @ rng.normal(0, 0.5, (2, 2, 80)) + rng.normal(size=(2, 1, 80))) * depths
    fit = SharedComponents(2, depth=True, assess=False).fit(list(rng.poisson(means[:, TRAIN])))
    usual, deep = (fit.shared(list(rng.poisson(times * means[:, TEST]))) for times in (1, 15))
    assert np.abs((deep - usual).mean(axis=0)).max() < 0.2


def test_a_shifted_cohort_is_said_to_be(told):
    views, sources = study()
    fit = SharedComponents(1, assess=False).fit(rows(views, TRAIN))
    fit.shared(rows(views, TEST))
    assert "shifted" not in told.text
    fit.shared([view[TEST] + 2 * np.linalg.lstsq(sources, view)[0][0] for view in views])
    assert "shifted as a whole" in told.text and "covariate" in told.text


@pytest.fixture
def raw():
    """EEG with blinks that the EOG sees too, a rhythm in both, and a response to each tone."""
    rng, times = np.random.default_rng(0), np.arange(3000)
    blinks = 30 * np.exp(-(((times % 400 - 200) / 6) ** 2))
    onsets, rhythm = (times % 100 == 30).astype(float), np.sin(times / 2)
    sources = np.c_[blinks, rhythm, 5 * np.roll(onsets, 2)]
    mixing = rng.normal(size=(3, 8)) * [[1] * 8, [1] * 8, [1] * 6 + [0] * 2]
    values = np.c_[1e-6 * (sources @ mixing + 0.3 * rng.normal(size=(3000, 8))), onsets]
    names = ["Fz", "Cz", "Pz", "C3", "C4", "Oz", "V", "H", "STI"]
    info = mne.create_info(names, 100, ["eeg"] * 6 + ["eog"] * 2 + ["stim"])
    with mne.use_log_level("error"):
        found = mne.io.RawArray(values.T, info, first_samp=50).set_montage("easycap-M1")
        yield found.set_annotations(mne.Annotations(times[onsets > 0] / 100, 0, "tone"))


def test_recordings_go_wherever_views_do(raw):
    data, fit = MNEViews(raw, ["eeg", "eog"]), SharedComponents(2, "cca", assess=False)
    expected = fit.fit(data.data).shared(data.data)
    assert_allclose(fit.fit(data).shared(data), expected)
    assert_allclose(fit.shared(raw), expected)
    assert_allclose(fit.shared(raw.copy().pick("eeg")), fit.shared([data.data.views[0], None]))
    both = raw.copy().set_channel_types({"V": "mag", "H": "mag"}, on_unit_change="ignore")
    assert_allclose(np.abs(fit.fit(both).shared(both)), np.abs(expected), atol=0.05)


def test_annotations_are_a_stimulus_like_the_trigger_channel(raw):
    noted, triggered = (MNEViews(raw, ["eeg", name]).data for name in ("annotations", "STI"))
    assert noted.channels[1] == ["tone"]
    assert_array_equal(noted.views[1], triggered.views[1])


def test_components_come_back_as_data_channels_with_their_events(raw):
    data = MNEViews(raw, ["eeg", "eog"])
    found = data.to_mne(data.data.views[0][:, :2]).filter(1, 30)
    assert_array_equal(events := mne.find_events(found), mne.find_events(raw))
    assert (
        mne.Epochs(found, events).average().data.shape[0] == len(found.compute_psd().ch_names) == 2
    )
    figure = data.patterns(data.data.views[1])["eeg"].plot_topomap([1, 2], show=False)
    assert [axis.get_title() for axis in figure.axes[:2]] == ["Component 1", "Component 2"]


def test_only_bursts_are_offered_for_removal_and_the_rest_stays(raw):
    data = MNEViews(raw, ["eeg", "eog"])
    fit = SharedComponents(2, isa=True, random_state=0).fit(data)
    analysis, eeg = Analysis(fit, data), data.data.views[0]
    blink = int(np.abs(analysis.components).max(axis=0).argmax())
    (offer,) = (line for line in analysis.summary["verdict"] if "fit.remove" in line)
    assert f"[{blink}]" in offer
    cleaned, is_calm = (
        fit.remove(data, [blink], above=3)[0],
        np.abs(np.arange(3000) % 400 - 200) > 30,
    )
    assert np.median(np.abs(cleaned - eeg)[is_calm]) < 0.01 * eeg[is_calm].std()
    assert np.abs(cleaned[200::400].mean(axis=0)).max() < 0.1 * np.abs(eeg[200]).max()


def test_a_report_of_epochs_has_spectra_and_averages(raw):
    data = MNEViews(mne.Epochs(raw, mne.find_events(raw), preload=True), ["eeg", "eog"])
    analysis = Analysis(SharedComponents(1, "cca").fit(data), data)
    figures = report_figures(analysis)
    expected = data.to_mne(analysis.components).average().data[0]
    assert_allclose(figures["averages"].axes[0].lines[0].get_ydata(), expected, atol=1e-9)
    assert figures["spectra"].axes[0].lines[0].get_xdata().max() == pytest.approx(50, abs=1)
