"""Covariates, from whatever holds them to named columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._data.viewset import value_codes
from nmca_lightning._notices import some
from nmca_lightning.errors import InputError
from nmca_lightning.views.frames import as_frame
from nmca_lightning.views.names import role_of
from nmca_lightning.views.tables import Table
from nmca_lightning.views.view import View

_DATE = r"\d{4}-[01]\d-[0-3]\d($|[ T]\d\d:)"


def covariate_values(column: pd.Series, name: str) -> np.ndarray:
    """(rows,) floats, or objects if the column is categorical."""
    held = "category" if column.dtype == "category" else pd.api.types.infer_dtype(column)
    if held == "period":
        column = pd.Series(pd.PeriodIndex(column).to_timestamp())
    elif held in ("floating", "integer", "mixed-integer-float", "decimal"):
        column = pd.to_numeric(column)
    elif held.startswith("date") or (held == "string" and column.dropna().str.match(_DATE).all()):
        column = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    if column.dtype.kind in "mM":
        column = (
            column
            - (pd.Timestamp(0, tz=column.dt.tz) if column.dtype.kind == "M" else pd.Timedelta(0))
        ).dt.total_seconds()
    if column.dtype.kind not in "biuf":
        return column.to_numpy(object)
    values = column.to_numpy(float, na_value=np.nan)
    if np.isinf(values).any():
        raise InputError(f"The covariate {name!r} holds infinite values")
    return values


def covariate_columns(given: Any, wanted: Sequence[str] = ()) -> dict[str, View]:
    """Each column of a data frame, series, dict or array, with the ids that its rows have.

    Args:
        wanted: The names that a fitted model knows. Other columns are then left out.
    """
    if isinstance(given, Mapping) and all(isinstance(own, View) for own in given.values()):
        return {name: own for name, own in given.items() if name in wanted or not wanted}
    frame = as_frame(given)
    try:
        frame = pd.DataFrame(given).infer_objects() if frame is None else frame
    except ValueError as error:
        raise InputError(f"covariates must have one row for each sample: {error}") from error
    is_plain = all(isinstance(name, int) for name in frame.columns)
    names = [f"covariate {name + 1}" if is_plain else str(name) for name in frame.columns]
    if len(set(names)) < len(names) or not frame.size:
        raise InputError(
            f"covariates needs columns with distinct names; it has {some(names) or 'none'}"
        )
    # Only a column that is named as an id is one; ages and dates are distinct too.
    measured = [name for name in names if role_of(name) not in ("id", "subject")]
    table = Table(frame, names, "covariates", indexed=True, channels=[*measured, *wanted])
    return {
        name: View(
            covariate_values(frame.iloc[:, place], name), name, "covariates", keys=table.keys
        )
        for place, name in enumerate(names)
        if (
            name in wanted
            if wanted
            else place not in table.id_columns or not table.tells_rows_apart()
        )
    }


def covariate_codes(covariates: Any) -> np.ndarray:
    """(rows, covariates) in the order of their names, as an exported model takes them. Numbers
    stay as they are, and a word has the same code in any table."""
    columns = covariate_columns(covariates)
    return np.column_stack([value_codes(columns[name].values) for name in sorted(columns)])
