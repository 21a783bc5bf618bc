"""One table, whose columns are dealt out to the views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, validate_data

from nmca_lightning._notices import some
from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import titles_in
from nmca_lightning.views.frames import as_frame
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


def split_table(estimator: Any, table: Any, is_fit: bool) -> list[View | None]:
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
        views.append(View(check_array(values, **_NUMBERS), name, name, channels))
    return views


def named_columns(table: Any, given: Any) -> Any:
    """The columns of the table that ``given`` names, or else ``given`` itself."""
    if (frame := as_frame(table)) is None or not (titles := titles_in(given)):
        return given
    # A list of words as long as the table holds each row's value.
    if len(titles) == len(frame) or not (lacking := [t for t in titles if t not in frame]):
        return frame[titles].reset_index(drop=True) if {*titles} <= {*frame} else given
    raise InputError(f"The table has no column {some(lacking)}")
