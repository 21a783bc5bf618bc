"""Any data frame as a pandas frame with one row a sample and one value a cell."""

import re
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.names import identifies, role_of, words

Names = list[str] | None


def as_frame(view: Any) -> pd.DataFrame | None:
    """A pandas, Polars or Arrow table, or a record array, in pandas; None for anything else."""
    if isinstance(view, pd.Series | pd.DataFrame):
        return view.to_frame() if isinstance(view, pd.Series) else view
    if isinstance(view, np.ndarray) and view.dtype.names:
        return pd.DataFrame(view)
    if hasattr(view, "__arrow_c_stream__") and hasattr(view, "columns"):
        import pyarrow

        return pyarrow.table(view).to_pandas()
    return None


def spread_lists(frame: pd.DataFrame, names: Names, origin: str) -> tuple[pd.DataFrame, Names]:
    """Turn each column of lists, such as an embedding, into a column for each entry."""
    spread = {}
    for column in (c for c, dtype in enumerate(frame.dtypes) if dtype.kind == "O"):
        cells = frame.iloc[:, column]
        filled = cells.notna().to_numpy()
        if not filled.any() or not pd.api.types.is_list_like(cells.iloc[filled.argmax()]):
            continue
        try:
            values = np.stack([np.asarray(cell, float).ravel() for cell in cells[filled]])
        except (TypeError, ValueError):
            title = names[column] if names else f"column {column + 1}"
            notify(f"{origin}: left out {title!r}, as it is not lists of numbers of one length")
            values = np.empty((filled.sum(), 0))
        spread[column] = np.full((len(frame), values.shape[1]), np.nan)
        spread[column][filled] = values
    if not spread:
        return frame, names
    parts, titles = [], []
    for column in range(frame.shape[1]):
        name = names[column] if names else ""
        if column in spread:
            parts.append(pd.DataFrame(spread[column], frame.index))
            titles += [f"{name}_{k + 1}" for k in range(spread[column].shape[1])]
        else:
            parts.append(frame.iloc[:, [column]])
            titles.append(name)
    return pd.concat(parts, axis=1), names and titles


def _natural_order(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


def _long_columns(table: pd.DataFrame) -> tuple[list[str], str, str] | None:
    """The columns of samples, features and values, if names say that the table is long."""
    numeric = [c for c in table if table[c].dtype.kind in "fiub" and not identifies(c)]
    text = [c for c in table if table[c].dtype.kind == "O" and role_of(c) is None]
    features = [c for c in table if role_of(c) == "feature" and table[c].dtype.kind != "f"]
    values = [c for c in table if role_of(c) == "value"]
    if values and not features:
        # 'name' and 'key' are what R's pivot_longer and gather call the features.
        features = [c for c in table if c.casefold() in ("name", "key")] or text[-1:] * (
            words(values[0]) == "value"
        )
    values = values or [c for c in numeric if c not in features]
    if not features or len(values) != 1:
        return None
    rest = [c for c in table if c not in (*features, *values)]
    samples = [c for c in rest if identifies(c)] or rest[:1]
    repeats = samples and table.duplicated(samples).any() and table.duplicated(features[0]).any()
    if not repeats or table.groupby(samples, observed=True)[features[0]].nunique().max() < 2:
        return None
    return samples, features[0], values[0]


def widen(frame: pd.DataFrame, names: Names, origin: str) -> tuple[pd.DataFrame, Names]:
    """Turn a long table (sample, feature, value) into one with a column for each feature."""
    levels = [str(name) for name in frame.index.names if name is not None]
    # What Series.stack gives has its samples and features in the index.
    titles = names or ["value"] * (frame.shape[1] == 1 and len(levels) > 1)
    every = [*levels, *titles]
    has_telling_name = bool({"feature", "value"} & {*map(role_of, every)})
    if not titles or not has_telling_name or len({*every}) < len(every):
        return frame, names
    table = frame.set_axis(titles, axis=1)
    if len(levels) == frame.index.nlevels:
        table = table.reset_index()
    elif not any(map(identifies, titles)) and len(titles) == 2 and frame.index.nlevels == 1:
        table = table.reset_index(names="id")
    # A column that numbers the lines of the long table says nothing about a sample.
    counters = [c for c in table if role_of(c) in ("row number", "id") and table[c].is_unique]
    table = table.drop(columns=counters).dropna(how="all")
    if (found := _long_columns(table)) is None:
        return frame, names
    samples, feature, value = found
    if (twice := table.duplicated([*samples, feature]) | table[feature].isna()).any():
        cells = some(table.loc[twice, [*samples, feature]].iloc[0].tolist())
        raise InputError(
            f"{origin} is a long table, but has two values or no {feature!r} for {cells}. Keep "
            "one, or add a column such as 'visit' that tells them apart"
        )
    groups = table.groupby(samples, sort=False, dropna=False, observed=True)
    others = [c for c in table if c not in (*samples, feature, value)]
    varying = [c for c in others if groups[c].nunique().max() > 1]
    cells = pd.DataFrame({"row": groups.ngroup(), "name": table[feature].astype(str)})
    wide = cells.assign(value=table[value]).pivot(index="row", columns="name", values="value")
    # Sorted, so that the channels do not depend on the order of the lines.
    wide = wide[sorted(wide.columns, key=_natural_order)]
    front = table.drop_duplicates(samples)[[*samples, *(c for c in others if c not in varying)]]
    notify(
        f"{origin} is a long table: made a row of each {some(samples)} and a channel of each "
        f"{feature!r}"
        + (f", and left out {some(unused)}" if (unused := counters + varying) else "")
    )
    # Whatever the samples' column was called, it is now known to hold ids.
    titles = [f"{c} id" if c in samples and not identifies(c) else c for c in front]
    return pd.concat([front.reset_index(drop=True), wide], axis=1), [*titles, *wide.columns]
