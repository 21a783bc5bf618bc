"""The estimator among scikit-learn's settings and tools, and the ids of a single table."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import make_pipeline

from nmca_lightning import SharedComponents
from nmca_lightning.errors import InputError

rng = np.random.default_rng(0)
AGE, SOURCE = rng.normal(size=(2, 120, 1))
VALUES = 3 * AGE + SOURCE * rng.normal(size=6) + 0.5 * rng.normal(size=(120, 6))
VIEWS, COLUMNS = [VALUES[:, :3], VALUES[:, 3:]], [[*"abc"], [*"xyz"]]
IDS = [f"s{row}" for row in range(120)]
TABLE, PEOPLE = pd.DataFrame(VALUES, IDS, [*"abcxyz"]), pd.DataFrame(AGE, IDS, ["age"])


def cca(columns=COLUMNS):
    return SharedComponents(1, "cca", assess=False, columns=columns)


@pytest.mark.parametrize("ids", ["index", "index of numbers", "column", "unnamed columns"])
def test_a_table_is_joined_to_its_covariates_by_id(ids):
    table, people, fit = TABLE, PEOPLE, cca()
    if ids == "index of numbers":
        table, people = (own.set_axis(7 * np.arange(120)) for own in (table, people))
    elif ids == "column":
        table, people = (own.reset_index(names="sample_id") for own in (table, people))
    elif ids == "unnamed columns":
        table, fit = table.set_axis(range(6), axis=1), cca([slice(3), slice(3, 6)])
    people = people.sample(frac=1, random_state=0, ignore_index=ids == "column")
    expected = cca(None).fit(VIEWS, covariates=AGE).shared(VIEWS, AGE)
    assert_allclose(fit.fit_transform(table, covariates=people), expected, atol=1e-8)


def test_a_table_is_joined_to_its_groups_by_id():
    groups = pd.Series(np.arange(120) // 10, IDS)
    data = cca().paired(TABLE.join(PEOPLE), groups[::-1], ["age"], is_fit=True)
    assert_allclose(np.c_[data.groups, data.covariates["age"]], np.c_[groups, AGE])


def test_a_tables_own_columns_stay_in_step_whatever_its_index():
    table = TABLE.join(PEOPLE).assign(site=np.arange(120) // 10).set_axis([*IDS[:-1], "s0"])
    data = cca().paired(table, "site", ["age"], is_fit=True)
    assert_allclose(np.c_[data.groups, data.covariates["age"]], table[["site", "age"]])


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_the_global_choice_of_output_changes_no_value(output):
    expected = cca(None).fit(VIEWS, covariates=AGE)
    expected.save("fit.ckpt")
    with sklearn.config_context(transform_output=output):
        for fit in (cca(None).fit(VIEWS, covariates=AGE), SharedComponents.load("fit.ckpt")):
            assert_allclose(fit.transform(VIEWS, AGE), expected.transform(VIEWS, AGE))
            assert_allclose(fit.predict_view(VIEWS, 1, AGE), expected.predict_view(VIEWS, 1, AGE))
        for people in (PEOPLE, PEOPLE[::-1]):
            found = cca().fit(TABLE, covariates=people).transform(TABLE, people)
            assert (type(found).__module__[:6], [*found.columns]) == (output, ["shared_1"])
            assert_allclose(found.to_numpy(), expected.shared(VIEWS, AGE), atol=1e-8)


def test_only_groups_and_covariates_are_metadata():
    routing = cca().get_metadata_routing()
    for method in ("fit", "transform", "score"):
        assert {*getattr(routing, method).requests} - {"outcome"} == {"groups", "covariates"}


def test_covariates_are_routed_through_a_pipeline():
    folds = KFold(2)
    with sklearn.config_context(enable_metadata_routing=True):
        step = cca().set_fit_request(covariates=True).set_transform_request(covariates=True)
        pipeline = make_pipeline(step, LinearRegression())
        options = {"cv": folds, "params": {"covariates": PEOPLE}, "error_score": "raise"}
        found = cross_validate(pipeline, TABLE, SOURCE[:, 0], **options)["test_score"]
    for score, (train, test) in zip(found, folds.split(VALUES), strict=True):
        fit = cca(None).fit([view[train] for view in VIEWS], covariates=AGE[train])
        z = fit.shared(VIEWS, AGE)
        line = LinearRegression().fit(z[train], SOURCE[train])
        assert score == pytest.approx(line.score(z[test], SOURCE[test]))


@pytest.mark.parametrize("kind", [list, lambda trials: np.array(trials, object)])
def test_trials_of_unequal_length_are_joined_as_groups(kind):
    views = [kind(np.split(view, [50, 90])) for view in VIEWS]
    groups, lagged = np.repeat(range(3), [50, 40, 30]), cca(None).set_params(lags=[range(3), None])
    expected = lagged.fit(VIEWS, groups=groups).transform([VIEWS[0], None], groups=groups)
    assert_allclose(lagged.fit(views).transform([views[0], None])[0], expected[0])
    with pytest.raises(InputError, match="same trials"):
        lagged.fit([views[0], kind(np.split(VIEWS[1], [40, 90]))])


def test_a_prediction_of_a_view_keeps_lags_within_groups():
    groups, fit = np.arange(120) // 60, cca(None).set_params(lags=[range(3), None])
    found = fit.fit(VIEWS, groups=groups).predict_view([VIEWS[0], None], 1, groups=groups)
    trials = [fit.predict_view([own, None], 1) for own in np.split(VIEWS[0], 2)]
    assert_allclose(found, np.vstack(trials))
    assert not np.allclose(found[60], fit.predict_view([VIEWS[0], None], 1)[60])
