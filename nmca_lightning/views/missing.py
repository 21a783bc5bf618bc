"""Finding missing values, and telling the user of them."""

import numpy as np

from nmca_lightning.data.streams import blocks
from nmca_lightning.errors import InputError
from nmca_lightning.notices import notify, some
from nmca_lightning.views.view import View


def _channel(view: View, column: int) -> str:
    return view.channels[column] if view.channels else str(column)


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
            row, column = np.argwhere(wrong)[0]
            raise InputError(
                f"{view.origin} holds {'' if allow_missing else 'NaN or '}infinite values, the "
                f"first in row {view.row_ids[start + row]}, column {_channel(view, column)!r}"
            )
        missing = np.isnan(flat)
        present[start : start + len(flat)] = has_values = ~missing.all(1)
        gaps += missing[has_values].sum(0)
    n_present = int(present.sum())
    if n_present < len(view):
        notify(f"{view.origin} is missing in {len(view) - n_present} of its {len(view)} rows")
    if gaps.any():
        worst = np.argsort(-gaps, kind="stable")[: min(3, np.count_nonzero(gaps))]
        counts = ", ".join(f"{some([_channel(view, c)])} ({gaps[c]})" for c in worst)
        notify(
            f"{view.origin} has {gaps.sum()} gaps in {n_present * len(gaps)} values, most in "
            f"{counts}; each counts as a typical value of its channel"
        )
    return present
