"""Finding missing values, and telling the user of them."""

from collections import Counter

import numpy as np

from nmca_lightning._data.streams import Stream, blocks, sample_rows
from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.view import View

_NINES = [99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 99999, 999999]
_OTHER_CODES = [-200, -888, -999.25, -32767, -32768, -(2**31)]
_USUAL_CODES = np.array([*_NINES, *np.negative(_NINES), *_OTHER_CODES], np.float32)
# Fill values such as 1e20 and netCDF's 9.97e36 lie beyond this.
_HUGE = 1e19


def _extremes(values: np.ndarray, pick: np.ufunc) -> np.ndarray:
    """(channels,) the least or greatest of (rows, channels) values."""
    if values.flags.c_contiguous and (whole := len(values) // 64 * 64):
        # NumPy reduces long rows far faster than short ones.
        folded = pick.reduce(values[:whole].reshape(-1, 64 * values.shape[1]))
        values = np.vstack([folded.reshape(64, -1), values[whole:]])
    return pick.reduce(values)


def likely_code(view: View) -> str | None:
    """A message about a usual code for a missing value that recurs far from the other values."""
    values = view.values
    if isinstance(values, Stream):
        values = values[sample_rows(values, 20_000)]
    values = values.reshape(len(values), -1)
    found: Counter[float] = Counter()
    for extremes in (_extremes(values, np.fmin), _extremes(values, np.fmax)):
        is_code = np.isin(
            extremes.astype(float).clip(-_HUGE, _HUGE).astype(np.float32), _USUAL_CODES
        )
        for column in np.flatnonzero(is_code | (np.abs(extremes.astype(float)) > _HUGE)):
            cells, code = values[:, column].astype(float), float(extremes[column])
            rest, count = cells[(cells != code) & ~np.isnan(cells)], np.sum(cells == code)
            if not len(rest):
                continue
            is_far = np.abs(rest - code).min() > np.ptp(rest)
            # A count can reach 99 or 999 by itself, but hardly three times and with nothing near.
            is_telling = code < 0 or code > _HUGE or (count > 2 and np.ptp(rest) > 0)
            if is_telling and (is_far or code < 0 <= rest.min()):
                found[float(str(extremes[column]))] += count
    if max(found.values(), default=0) < 2:
        return None
    code, count = found.most_common(1)[0]
    shown = repr(code).removesuffix(".0")
    return (
        f"{view.origin} holds {shown} {count} times, far from its other values. If that marks "
        f"a gap, set missing to {shown}; if it is data, set missing to []"
    )


def rows_present(view: View, allow_missing: bool = True) -> np.ndarray:
    """(rows,) whether a row holds any value. One pass, which also refuses infinite values."""
    present = np.ones(len(view), bool)
    if view.values.dtype.kind != "f":
        return present
    gaps = np.zeros(np.prod(view.shape[1:]), int)
    for start, block in blocks(view.values):
        if np.isfinite(block).all():
            continue
        flat = block.reshape(len(block), -1)
        wrong = np.isinf(flat) if allow_missing else ~np.isfinite(flat)
        if wrong.any():
            row, column = np.argwhere(wrong)[0].tolist()
            raise InputError(
                f"{view.origin} holds {'' if allow_missing else 'NaN or '}infinite values, the "
                f"first in row {view.row_ids[start + row]}, column {view.channel(column)!r}"
            )
        missing = np.isnan(flat)
        present[start : start + len(flat)] = has_values = ~missing.all(1)
        gaps += missing[has_values].sum(0)
    n_present = int(present.sum())
    if n_present < len(view):
        notify(f"{view.origin} is missing in {len(view) - n_present} of its {len(view)} rows")
    if gaps.any():
        worst = np.argsort(-gaps, kind="stable")[: min(3, np.count_nonzero(gaps))].tolist()
        counts = ", ".join(f"{some([view.channel(c)])} ({gaps[c]})" for c in worst)
        notify(
            f"{view.origin} has {gaps.sum()} gaps in {n_present * len(gaps)} values, most in "
            f"{counts}; each is estimated from the rest of its row"
        )
    return present
