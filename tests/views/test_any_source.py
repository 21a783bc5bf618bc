"""What tables mean, whether they come as files, pandas frames or Polars frames."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmca_lightning import SharedComponents, read_views
from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views
from nmca_lightning.views.alignment import align_views

RNG = np.random.default_rng(0)
N = 60
A, B = RNG.normal(size=(2, N, 3)).round(5)
ORDER = RNG.permutation(N)
LEFT, RIGHT = pd.DataFrame(A, columns=[*"abc"]), pd.DataFrame(B, columns=[*"xyz"])
SAMPLES = [f"s{n}" for n in range(N)]
SUBJECTS = np.repeat(np.arange(101, 121), 3)
AGE = RNG.integers(20, 80, N)


def with_columns(table, **columns):
    return pd.concat([pd.DataFrame(columns), table], axis=1)


def shuffled(table):
    return table.iloc[ORDER].reset_index(drop=True)


@pytest.fixture(params=["csv", "parquet", "pandas", "polars"])
def pair(request):
    """Pairs tables that reach the package in one of its ways."""

    def run(*tables, **options):
        if request.param == "pandas":
            return pair_views(tables, **options)
        if request.param == "polars":
            polars = pytest.importorskip("polars")
            return pair_views([polars.from_pandas(table) for table in tables], **options)
        paths = [f"view{n}.{request.param}" for n in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            getattr(table, f"to_{request.param}")(path, index=False)
        return pair_views(read_views(paths, **options))

    return run


def assert_paired(data):
    assert data.channels == [[*"abc"], [*"xyz"]]
    np.testing.assert_array_equal(data.views, [A, B])


IDS = {
    "decimal": {"sample_id": 101.1 + np.arange(N) / 10},
    "decimal, under a bare name": {"ID": 7.25 + np.arange(N) ** 2},
    "decimal, told apart by a last zero": {"SampleNo": [f"101.{n + 1}" for n in range(N)]},
    "twenty digits": {"id": np.uint64(10**19) + np.arange(N, dtype=np.uint64)},
    "beyond 64 bits": {"accession": [str(9 * 10**21 + n) for n in range(N)]},
    "whole numbers": {"eid": 1000 + np.arange(N) ** 2},
    "counted": {"plot": np.arange(1, N + 1)},
    "subject and visit": {"subject": SUBJECTS, "visit": ["pre", "mid", "post"] * 20},
    "mouse and day": {"mouse": SUBJECTS, "day": [0, 7, 30] * 20},
    "subject and any word": {"subject": SUBJECTS, "phase": ["pre", "mid", "post"] * 20},
    "subject and time": {"subject": SUBJECTS, "time": [0, 0.5, 4] * 20},
}


@pytest.mark.parametrize("kind", IDS)
def test_rows_are_joined_by_their_ids(pair, kind, told):
    ids = IDS[kind]
    data = pair(with_columns(LEFT, **ids), shuffled(with_columns(RIGHT, **ids)))
    assert_paired(data)
    assert all(repr(name) in told.text for name in ids)
    if len(ids) == 2:
        np.testing.assert_array_equal(data.groups, SUBJECTS)
    else:
        assert data.groups is None
        assert [*map(str, data.row_ids)] == [*map(str, *ids.values())]


def test_visits_in_another_order_within_each_subject_and_some_lost(pair):
    left, right = (with_columns(table, **IDS["subject and visit"]) for table in (LEFT, RIGHT))
    right = right.sort_values(["subject", "visit"], ignore_index=True)
    assert_paired(pair(left, right))
    data = pair(left[1:], right[:-2])
    np.testing.assert_array_equal(data.views, [[*A[1:-3], A[-2]], [*B[1:-3], B[-2]]])
    np.testing.assert_array_equal(data.groups, [*SUBJECTS[1:-3], 120])


@pytest.mark.parametrize("name", ["id", "line"])
def test_ids_that_only_count_rows_yield_to_those_that_disagree(pair, name):
    left, right = (with_columns(table, **IDS["subject and visit"]) for table in (LEFT, RIGHT))
    tables = left, right.sort_values(["subject", "visit"], ignore_index=True)
    assert_paired(pair(*(with_columns(table, **{name: range(N)}) for table in tables)))


def test_ids_under_two_names_outrank_a_common_visit(pair):
    visit = [1, 2, 3] * 20
    right = with_columns(RIGHT, specimen_id=SAMPLES, visit=visit)
    assert_paired(pair(with_columns(LEFT, sample=SAMPLES, visit=visit), shuffled(right)))


@pytest.mark.parametrize(
    "columns", [{"age": AGE}, {"subject": SUBJECTS, "dose": [1, 5, 9] * 20}, {"diet": [*"ab"] * 30}]
)
def test_position_is_not_trusted_against_a_common_column(pair, columns):
    right = with_columns(RIGHT, **columns)
    right = right.iloc[np.arange(N).reshape(-1, 3)[:, [1, 0, 2]].ravel()].reset_index(drop=True)
    with pytest.raises(InputError, match=r"different orders.*id_column"):
        pair(with_columns(LEFT, **columns), right)
    assert len(pair(with_columns(LEFT, **columns), right, by_position=True)) == N


@pytest.mark.parametrize("name", ["subject", "mouse", "Patient ID"])
def test_a_repeating_id_is_a_group_unless_groups_are_given(pair, name, told):
    uneven = np.repeat(np.arange(40) + 7, [1, 2] * 20)
    tables = [with_columns(table, **{name: uneven}) for table in (LEFT, RIGHT)]
    data = pair(*tables)
    assert_paired(data)
    np.testing.assert_array_equal(data.groups, uneven)
    assert f"{name!r} repeats" in told.text
    assert list(pair(*tables, groups=range(N)).groups) == list(range(N))


def test_subjects_that_one_view_carries_follow_the_join(pair):
    right = with_columns(RIGHT, sample=SAMPLES, subject=SUBJECTS)
    data = pair(with_columns(LEFT, sample=SAMPLES), shuffled(right))
    np.testing.assert_array_equal(data.groups, SUBJECTS)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"age": AGE}, {"age": AGE}),
        ({"age": AGE}, {"months": 12 * AGE + 6}),
        ({"age": np.where(ORDER < 5, np.nan, AGE)}, {"years": AGE}),
        ({"sex": AGE % 2}, {"sex": AGE % 2}),
    ],
)
def test_a_repeated_column_is_blanked_and_named(pair, ours, theirs, told):
    data = pair(LEFT.assign(**ours), RIGHT.assign(**theirs))
    for view, values, (name,) in zip(data.views, (A, B), (ours, theirs), strict=True):
        np.testing.assert_array_equal(np.nan_to_num(view), np.c_[values, np.zeros(N)])
        assert f"left out {name!r}" in told.text


@pytest.mark.parametrize("model", ["cca", "spline"])
def test_a_repeated_column_of_arrays_is_no_finding_and_never_counts(model):
    views = [np.c_[A, AGE], np.c_[AGE, B]]
    assert SharedComponents("auto", model).fit(views).n_components_ == 0
    fit = SharedComponents(1, model, assess=False).fit(views)
    alone = fit.transform([np.c_[A, AGE[ORDER]], None])[0]
    np.testing.assert_allclose(alone, fit.transform(views)[0], atol=1e-9)


@given(st.integers(0, 999), st.sampled_from([0.02, 0.3, 3]), st.integers(5, 80))
def test_unrelated_counts_are_never_taken_for_repeats_or_ids(seed, rate, n_rows):
    counts = np.random.default_rng(seed).poisson(rate, (2, n_rows, 100))
    data = pair_views([pd.DataFrame(values).add_prefix("gene") for values in counts])
    np.testing.assert_array_equal(data.views, counts)


def test_channels_that_share_a_huge_artefact_are_no_repeats():
    views = [values + np.outer(ORDER < 30, [1e5, 2e5, 0]) for values in (A, B)]
    np.testing.assert_array_equal(pair_views(views).views, views)


def test_views_that_are_copies_carry_a_caveat():
    assert "no finding" in pair_views([A, A[:, ::-1]]).caveats[0]


def test_one_view_alone_loses_the_ids_that_the_other_revealed():
    left, right = (with_columns(table, **IDS["whole numbers"]) for table in (LEFT, RIGHT))
    channels = pair_views([left, right]).channels
    np.testing.assert_array_equal(align_views([left, None], "ab", channels).views[0], A)
    few = align_views([left[:3], right[2::-1].reset_index(drop=True)], "ab", channels)
    np.testing.assert_array_equal(few.views, [A[:3], B[:3]])


RANKS = [table.rank().astype(int) for table in (LEFT, RIGHT)]
MEASURED = {
    "ranks": [LEFT.rank(), RIGHT.rank()],
    "whole ranks, under the same names": [RANKS[0], RANKS[1].set_axis([*"abc"], axis=1)],
    "sorted ranks": [RANKS[0].sort_values("a", ignore_index=True), RANKS[1]],
    "named ranks": [
        with_columns(LEFT, rank_math=np.arange(1, N + 1)),
        with_columns(RIGHT, rank_sport=RANKS[1]["x"]),
    ],
    "a gene": [with_columns(LEFT, IDS=AGE), RIGHT.assign(IDS=RNG.integers(0, 10**5, N))],
    "counts of cells": [with_columns(LEFT, cells=AGE), with_columns(RIGHT, mouse=AGE[ORDER] // 3)],
    "durations": [with_columns(LEFT, time=AGE / 7), with_columns(RIGHT, time=RNG.poisson(9, N))],
    "diameters": [with_columns(LEFT, ID=AGE / 7), with_columns(RIGHT, pipe_id=RNG.random(N))],
}


@pytest.mark.parametrize("kind", MEASURED)
def test_measured_values_are_never_ids(pair, kind):
    data = pair(*MEASURED[kind])
    for view, table in zip(data.views, MEASURED[kind], strict=True):
        np.testing.assert_array_equal(view, table)


def test_numbers_that_may_be_ranks_or_ids_need_an_option(pair):
    tables = with_columns(LEFT, math=RANKS[1]["y"]), with_columns(RIGHT, sport=RANKS[0]["a"])
    with pytest.raises(InputError, match="could be ranks"):
        pair(*tables)
    np.testing.assert_array_equal(pair(*tables, by_position=True).views, tables)
    assert pair(*tables, id_column=["math", "sport"]).channels == [[*"abc"], [*"xyz"]]


def test_steps_under_different_names_are_not_joined_where_they_happen_to_meet(pair):
    with pytest.raises(InputError, match="few ids in common"):
        pair(with_columns(LEFT, dose=5 * np.arange(N)), with_columns(RIGHT, heat=20 + np.arange(N)))


@pytest.mark.parametrize(
    "names",
    [
        ("sample", "feature", "value"),
        ("plot", "gene_id", "tpm"),
        ("id", "name", "value"),
        ("mouse", "assay", "Value"),
    ],
)
def test_long_tables_are_widened(pair, names):
    sample, feature, value = names
    left, right = (
        with_columns(table, **{sample: SAMPLES}).melt(sample, var_name=feature, value_name=value)
        for table in (LEFT, RIGHT)
    )
    assert_paired(pair(left, right.sample(frac=1, random_state=0, ignore_index=True)))
    assert_paired(pair(left, shuffled(with_columns(RIGHT, **{sample: SAMPLES}))))
    assert np.isnan(pair(left[:-1], right).views[0]).sum() == 1
    with pytest.raises(InputError, match="two values"):
        pair(pd.concat([left, left[:1]], ignore_index=True), right)


def test_long_tables_with_visits_or_with_names_that_settle_nothing(pair):
    ids = IDS["subject and visit"]
    left, right = with_columns(LEFT, **ids).melt([*ids]), with_columns(RIGHT, **ids)
    assert_paired(pair(left, shuffled(right)))
    with pytest.raises(InputError, match="may be a long table"):
        pair(left.set_axis([*ids, "item", "answer"], axis=1), right)


def test_long_tables_in_a_pandas_index():
    left, right = (table.set_axis(SAMPLES) for table in (LEFT, RIGHT))
    stacked = right.rename_axis(index="sample", columns="gene").stack()
    assert_paired(pair_views([left.melt(ignore_index=False), stacked]))


def by_features(table, corner, samples=SAMPLES):
    return table.set_axis(samples).T.rename_axis(corner).reset_index()


@pytest.mark.parametrize("corner", ["gene", "Probe ID"])
def test_a_corner_cell_says_which_of_two_matching_axes_is_samples(pair, corner):
    same_genes = RIGHT.set_axis([*"abc"], axis=1)
    data = pair(by_features(LEFT, corner), by_features(same_genes, corner))
    np.testing.assert_array_equal(data.views, [A, B])
    assert "Took 's0', 's1'" in data.caveats[0]
    unsaid = by_features(LEFT, "thing"), by_features(same_genes, "thing")
    assert "Took 'a', 'b'" in pair(*unsaid).caveats[0]
    assert pair(*unsaid, samples_in="columns").caveats == ()


@pytest.mark.parametrize(("corner", "lost"), [("gene", 25), ("thing", 10)])
def test_features_by_partly_the_same_samples(pair, corner, lost):
    left = by_features(LEFT[:-lost], corner, SAMPLES[:-lost])
    data = pair(left, by_features(RIGHT[lost:], corner, SAMPLES[lost:]))
    np.testing.assert_array_equal(data.views, [A[lost:-lost], B[lost:-lost]])


@pytest.mark.parametrize(("code", "cells"), [(-999, np.s_[:2]), (9999, np.s_[::9, 1])])
def test_a_likely_code_stops_the_fit_until_the_user_decides(pair, code, cells):
    tables = [table.copy() for table in (LEFT, RIGHT)]
    for table in tables:
        table.iloc[cells] = code
    with pytest.raises(InputError, match=f"set missing to {code};"):
        pair(*tables)
    assert np.nanmax(np.abs(pair(*tables, missing=code).views)) < 9
    np.testing.assert_array_equal(pair(*tables, missing=[]).views, tables)


def test_the_option_that_an_error_names_can_be_reached_from_arrays():
    views = [np.r_[values, [[-999] * 3] * 3] for values in (A, B)]
    fit = SharedComponents("auto", "cca")
    with pytest.raises(InputError, match=r"pair_views\(views, missing="):
        fit.fit(views)
    assert fit.fit(pair_views(views, missing=-999)).n_components_ == 0
    assert fit.fit(pair_views(views, missing=[]), groups=np.arange(N + 3) // 2).evidence_


def test_a_vector_is_one_channel():
    series = pd.Series(B[:, 0], SAMPLES).iloc[ORDER]
    for views in ([A, B[:, 0]], [A, B[:, 0].tolist()], [LEFT.set_axis(SAMPLES), series]):
        np.testing.assert_array_equal(pair_views(views).views[1], B[:, :1])


@pytest.mark.parametrize("pair", ["parquet", "pandas", "polars"], indirect=True)
def test_lists_of_one_length_are_channels_and_others_are_named(pair, told):
    nested = pd.DataFrame({"z": list(A), "tags": [[1.0] * (n % 3) for n in range(N)]})
    data = pair(nested, RIGHT)
    np.testing.assert_array_equal(data.views[0], A)
    assert data.channels[0] == ["z_1", "z_2", "z_3"]
    assert "left out 'tags'" in told.text
