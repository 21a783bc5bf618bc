"""The gate that all data passes: ids, gaps, and the kinds of array."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views
from nmca_lightning.views.alignment import align_views
from nmca_lightning.views.gather import check_view

X = np.random.default_rng(0).normal(size=(12, 3))
IDS = [f"s{number}" for number in range(12)]


def frame(index=IDS, values=X):
    return pd.DataFrame(values, index, ["a", "b", "c"])


@given(st.lists(st.lists(st.integers(3, 11), unique=True), min_size=2, max_size=4), st.randoms())
def test_every_id_in_two_views_is_kept_with_its_own_values(subsets, random):
    subsets = [random.sample([0, 1, 2, *rows], len(rows) + 3) for rows in subsets]
    labels = pd.Series(range(12), IDS).iloc[::-1]
    data = pair_views([frame().iloc[rows] for rows in subsets], labels=labels)
    expected = {row for row in range(12) if sum(row in rows for rows in subsets) >= 2}
    assert sorted(data.labels) == sorted(expected)
    assert list(data.row_ids) == [IDS[row] for row in data.labels]
    for view, rows in zip(data.views, subsets, strict=True):
        wanted = np.where(np.isin(data.labels, rows)[:, None], X[data.labels], np.nan)
        np.testing.assert_array_equal(view, wanted)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (IDS, [f" {name.upper()}" for name in IDS]),
        ([f"Straße {n}" for n in range(12)], [f"STRASSE {n}" for n in range(12)]),
        ([f"{n:03}" for n in range(12)], pd.Index(range(12), name="id")),
        (pd.date_range("2024-01-08", periods=12), [f"{day}/01/2024" for day in range(8, 20)]),
        (range(100, 112), range(100, 112)),
        (pd.MultiIndex.from_product([range(3), range(4)]),) * 2,
    ],
)
def test_ids_match_however_they_were_saved(ours, theirs):
    np.testing.assert_array_equal(*pair_views([frame(ours), frame(theirs).iloc[::-1]]).views)


@pytest.mark.parametrize("name", ["id", "SampleID", "mouse", "Unnamed: 0"])
@pytest.mark.parametrize("ids", [IDS, np.arange(5, 17), np.arange(12) ** 3 + 7])
def test_an_id_column_is_joined_on_and_is_no_channel(name, ids):
    table = frame(pd.Index(ids, name=name)).reset_index()
    data = pair_views([table, table.iloc[::-1].reset_index(drop=True)])
    assert data.channels == [["a", "b", "c"]] * 2
    np.testing.assert_array_equal(data.views, [X, X])


def test_columns_named_like_ids_may_be_measurements():
    table = pd.DataFrame({"x": X[:, 0], "ID": X[:, 1], "time": X[:, 2], "NO": np.arange(12) ** 2})
    assert pair_views([table, X]).channels[0] == ["x", "ID", "time", "NO"]


@pytest.mark.parametrize(
    ("views", "options", "cause"),
    [
        ([frame(), frame([*IDS[:11], "s0"])], {}, "view1 has duplicate ids .'s0'"),
        ([frame([*IDS[:11], "s0"])] * 2, {}, "duplicate ids"),
        ([frame(), frame([*IDS[:11], None])], {}, "view1 has no id in data row 12"),
        ([frame(), frame([f"t{n}" for n in range(12)])], {}, "no ids in common"),
        ([frame(), frame().iloc[::-1], X], {}, "view2 has no ids"),
        ([frame(), frame().iloc[::-1]], {"groups": range(12)}, "groups has no ids"),
        ([frame(None), frame(None).iloc[::-1]], {}, "unnamed row numbers"),
        ([frame(None), frame(None).iloc[:9]], {}, "view0 has 12, view1 has 9"),
        ([X, X], {"labels": [0, 1]}, "labels has 2"),
        ([X, np.where(X > 1, np.inf, X)], {}, "view1 holds infinite"),
        ([X, X * np.nan], {}, "view1 holds no values"),
        ([X, X * 1j], {}, "complex"),
        ([X, X[:, :0]], {}, "shape"),
        (
            [X, frame().astype(object).replace(X[4, 1], "oops")],
            {},
            "'b' holds 'oops' in data row 5",
        ),
        ([X, scipy.sparse.csr_array((12, 10**9))], {}, "too large"),
        ([X], {}, "two or more"),
    ],
)
def test_refusals_name_the_cause(views, options, cause):
    with pytest.raises(InputError, match=cause):
        pair_views(views, **options)


def test_position_decides_when_asked_or_when_ids_say_no_more():
    shuffled = frame(None).sample(frac=1, random_state=0)
    subjects = frame(np.repeat(["ann", "bob"], 6))
    for views, options in [
        ([frame(), frame(IDS[::-1])], {"by_position": True}),
        ([frame(range(12)), frame(range(1, 13))], {}),
        ([shuffled, shuffled.to_numpy()], {}),
        ([subjects, subjects], {}),
    ]:
        np.testing.assert_array_equal(*pair_views(views, **options).views)


def test_gaps_pass_on_and_are_counted(told):
    a, b, c = X**3, X.copy(), np.exp(X)
    a[[0, 1]], b[1], c[5, 2] = np.nan, -200, -200
    data = pair_views([a, b, c], groups=range(12), sources=X, missing=[-200])
    assert list(data.row_ids) == list(data.groups) == [0, *range(2, 12)]
    assert [np.isnan(view).sum() for view in data.views] == [3, 0, 1]
    np.testing.assert_array_equal(data.sources, data.views[1])
    assert c[5, 2] == -200
    for phrase in ("view0 is missing in 2", "view2 has 1 gaps", "Left out 1 of 12"):
        assert phrase in told.text


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csr_matrix,
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16).to_sparse(),
        lambda x: pd.DataFrame(x).convert_dtypes(),
        np.ndarray.tolist,
    ],
)
def test_kinds_of_array(convert):
    np.testing.assert_allclose(pair_views([convert(X), X]).views[0], X, rtol=0.01)


def test_masks_and_pandas_gaps_become_nan():
    holed = np.where(X > 1, np.nan, X)
    data = pair_views([np.ma.masked_greater(X, 1), frame(values=holed).convert_dtypes()])
    np.testing.assert_array_equal(data.views, [holed, holed])
    with pytest.raises(InputError, match="NaN"):
        check_view(holed, "x")


def test_aligning_keeps_every_row_and_each_none():
    data = align_views([frame().iloc[:8], None, frame().iloc[:3:-1]], "abc", [None] * 3)
    order = [IDS.index(name) for name in data.row_ids]
    assert sorted(order) == list(range(12))
    assert data.views[1] is None
    np.testing.assert_array_equal(np.fmax(data.views[0], data.views[2]), X[order])
    assert align_views([None, X[:1] * np.nan], "ab", [None] * 2).views[1].shape == (1, 3)
