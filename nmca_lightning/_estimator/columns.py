"""One table, whose columns are dealt out to the views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, validate_data

from nmca_lightning._notices import some
from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import titles_in
from nmca_lightning.views.covariates import covariate_columns
from nmca_lightning.views.frames import as_frame
from nmca_lightning.views.gather import per_row_view
from nmca_lightning.views.tables import Table
from nmca_lightning.views.view import View

_NUMBERS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}


def _positions(key: Any, titles: pd.Index) -> np.ndarray:
    """Of a view's columns, given as names, positions, a slice of either, or a mask."""
    places, key = pd.Series(np.arange(len(titles)), titles), [key] if np.isscalar(key) else key
    ends = [key.start, key.stop] if isinstance(key, slice) else list(key)
    try:
        found = (places.loc if any(isinstance(end, str) for end in ends) else places.iloc)[key]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"columns does not suit the table ({some(titles)}): {cause}") from error
    if found.empty:
        raise InputError(f"columns leaves a view empty, as the table has {len(titles)} feature(s)")
    return found.to_numpy()


def _views(estimator: Any, table: Any, is_fit: bool, keys: dict[str, Any]) -> list[View | None]:
    """The views in a table. A fit sets scikit-learn's ``n_features_in_`` and ``feature_names_in_``.

    Later tables are matched by name where both have names. A view with no column left is None.
    """
    if isinstance(table, list) and len(table) and np.ndim(table[0]) > 1:
        raise InputError("With columns, give one table and not a list of views")
    frame = as_frame(table)
    if frame is None or not all(isinstance(title, str) for title in frame.columns):
        least = 2 if is_fit else 1
        frame = None
        table = validate_data(estimator, table, reset=is_fit, ensure_min_samples=least, **_NUMBERS)
    elif is_fit or not hasattr(estimator, "feature_names_in_"):
        validate_data(estimator, frame, reset=is_fit, skip_check_array=True)
    names = getattr(estimator, "feature_names_in_", None)
    if is_fit:
        if not isinstance(estimator.columns, Sequence) or isinstance(estimator.columns, str):
            raise InputError("columns must be a list, with the columns of each view")
        titles = pd.Index(range(estimator.n_features_in_) if names is None else names)
        estimator.columns_ = [_positions(key, titles) for key in estimator.columns]
    views: list[View | None] = []
    for number, places in enumerate(estimator.columns_):
        name, channels = f"view{number}", None if names is None else list(names[places])
        if frame is None:
            values = table[:, places]
        elif channels is None:
            values = frame.iloc[:, places]
        elif channels := [title for title in channels if title in frame]:
            values = frame[channels]
        else:
            views.append(None)
            continue
        views.append(View(check_array(values, **_NUMBERS), name, name, channels, keys))
    return views


def _named_columns(frame: pd.DataFrame, given: Any) -> pd.DataFrame | None:
    """The columns of the table that ``given`` names, unless it holds values of its own."""
    titles = titles_in(given)
    lacking = [title for title in titles if title not in frame]
    # A list of words as long as the table holds each row's value.
    if lacking and len(titles) != len(frame):
        raise InputError(f"The table has no column {some(lacking)}")
    return frame[titles] if titles and not lacking else None


def split_table(
    estimator: Any, table: Any, groups: Any, covariates: Any, is_fit: bool
) -> tuple[list[View | None], Any, Any]:
    """The views, groups and covariates. Whatever comes from the table has its rows' ids."""
    if (frame := as_frame(table)) is None:
        return _views(estimator, table, is_fit, {}), groups, covariates
    titles = [*map(str, frame.columns)]
    ids = Table(frame, titles, "The table", indexed=True, channels=titles)
    if (own := _named_columns(frame, groups)) is not None:
        groups = replace(per_row_view(own, "groups"), keys=ids.keys)
    if (own := _named_columns(frame, covariates)) is not None:
        covariates = {n: replace(v, keys=ids.keys) for n, v in covariate_columns(own).items()}
    elif as_frame(covariates) is not None:
        # A column that identifies the covariates' rows identifies the table's too.
        for key in {key for view in covariate_columns(covariates).values() for key in view.keys}:
            if ids.has(key):
                ids.take(key)
    return _views(estimator, table, is_fit, ids.keys), groups, covariates
