import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from nmca_lightning import SharedComponents
from nmca_lightning._data.rows import Rows
from nmca_lightning._inspection.loadings import loadings
from nmca_lightning._inspection.prediction import fit_prediction
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views


def fitted(views, model="cca", n_components=1):
    data = pair_views(views)
    fit = SharedComponents(n_components, model, assess=False).fit(views)
    return fit.model_.predictor, Rows(data, np.arange(len(data))).with_design()


def predicting(views, model="cca"):
    return SharedComponents(1, model, assess=False).fit(views)


def noisy_copies(n_rows, n_views, noise, width=3):
    """One source, and views in which every channel is that source plus its own noise."""
    rng = np.random.default_rng(0)
    source = rng.normal(size=(n_rows, 1))
    return source, [source + noise * rng.normal(size=(n_rows, width)) for _ in range(n_views)]


def test_correlations_are_those_of_pandas_despite_gaps():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 5)) @ rng.normal(size=(5, 5)) * 1e-13
    values[rng.random(values.shape) < 0.2] = np.nan
    values[:, 0] = 7
    expected = pd.DataFrame(values * 1e13).corr().fillna(0).to_numpy()[:3, 3:]
    np.testing.assert_allclose(column_correlations(values[:, :3], values[:, 3:]), expected)


def test_loadings_name_the_channels_that_carry_the_source():
    source, (first, second) = noisy_copies(2000, 2, 0.05)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"idle": rng.normal(size=2000), "up": first[:, 0], "down": -first[:, 1]})
    second[:, 2] = source[:, 0] + rng.normal(size=2000)
    named, unnamed = loadings(*fitted([frame, second]))
    own = named["shared_1"] * np.sign(named["shared_1"]["up"])
    assert own.to_dict() == pytest.approx({"idle": 0, "up": 1, "down": -1}, abs=0.06)
    assert abs(unnamed["shared_1"][2]) == pytest.approx(0.5**0.5, abs=0.03)


def test_predicts_through_distortions_in_the_targets_units():
    _, (first, second) = noisy_copies(2500, 2, 0.05)
    first, second = np.exp(first), 1000 + 50 * np.tanh(second)
    predictor = predicting([first[:2000], second[:2000]], "spline")
    line = LinearRegression().fit(first[:2000], second[:2000]).predict(first[2000:])
    assert r2_score(second[2000:], line) < 0.7
    assert r2_score(second[2000:], predictor.predict_view([first[2000:], None], 1)) > 0.98


def test_rows_use_the_views_they_have_and_never_the_target():
    _, views = noisy_copies(6000, 3, 1.0)
    predictor = predicting([view[:3000] for view in views])
    first, second, truth = (view[3000:] for view in views)
    # From n unit-noise copies, a further one has R² = n / (n + 1) / 2.
    both = predictor.predict_view([first, second, truth], "view2")
    one = predictor.predict_view([first, None, None], 2)
    assert r2_score(truth, both) == pytest.approx(3 / 7, abs=0.025)
    assert r2_score(truth, one) == pytest.approx(3 / 8, abs=0.025)
    second[:2], first[0] = np.nan, np.nan
    mixed = pickle.loads(pickle.dumps(predictor)).predict_view([first, second, None], 2)
    assert np.isnan(mixed[0]).all()
    np.testing.assert_allclose(mixed[1:], np.vstack([one[1:2], both[2:]]))
    with pytest.raises(InputError, match="at least one other"):
        predictor.predict_view([None, None, truth], 2)
    with pytest.raises(InputError, match="'view0', 'view1', 'view2'"):
        predictor.predict_view([first, second, truth], 3)


def test_gaps_in_the_target_do_not_shrink_its_predictions():
    source, (first, second) = noisy_copies(1000, 2, 0.02)
    second[np.random.default_rng(1).random(1000) < 0.4, 0] = np.nan
    second[:, 2] = 5
    predicted = (predicting([first, second])).predict_view([first, None], 1)
    assert r2_score(source, predicted[:, 0]) > 0.995
    assert (predicted[:, 2] == 5).all()


def test_unrelated_wide_views_predict_about_the_mean():
    views = np.random.default_rng(0).normal(size=(2, 1080, 100))
    predicted = (predicting(list(views[:, :80]))).predict_view([views[0, 80:], None], 1)
    assert r2_score(views[1, 80:], predicted) > -0.1


def test_keeps_no_training_rows():
    sizes = [
        len(pickle.dumps(fit_prediction(*fitted(noisy_copies(n_rows, 2, 1.0)[1]))))
        for n_rows in (1000, 8000)
    ]
    assert sizes[1] < 1.05 * sizes[0]
