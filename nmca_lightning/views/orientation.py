"""Whether the names of a table's rows and columns say that its samples are the columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.names import identifies, role_of
from nmca_lightning.views.pairing import named_keys, overlap
from nmca_lightning.views.tables import MIN_TELLING_ROWS
from nmca_lightning.views.view import View


def ambiguous(views: Sequence[View]) -> InputError:
    sizes = ", ".join(f"{view.origin} is {view.shape}" for view in views)
    return InputError(
        f"Samples could be rows or columns: {sizes}. Set samples_in to 'rows' or 'columns'"
    )


def _rows(view: View) -> np.ndarray | None:
    return view.row_ids if named_keys(view) else None


def _across(view: View, other: View) -> float:
    """The overlap of one view's rows with another's columns, if they are at all alike in number."""
    is_alike = 0.01 < len(view) / other.shape[1] < 100
    return overlap(_rows(view), other.column_ids) if is_alike else 0.0


def _best_flips(views: Sequence[View], flip_first: bool) -> tuple[float, list[bool]]:
    """The least share of ids that meet the first view's, and which views to turn for it."""
    first = views[0]
    shares = [
        (_across(view, first), overlap(first.column_ids, view.column_ids))
        if flip_first
        else (overlap(_rows(first), _rows(view)), _across(first, view))
        for view in views[1:]
    ]
    flips = [columns > rows or (columns == rows and flip_first) for rows, columns in shares]
    return min(map(max, shares)), [flip_first, *flips]


def flips_by_names(views: Sequence[View]) -> list[bool] | None:
    """Which views to turn so that their ids meet; None where ids do not settle it."""
    counts, as_stored = {len(view) for view in views}, [False] * len(views)
    features = [role_of(view.corner) == "feature" for view in views]
    if len(counts) == 1 and not all(map(named_keys, views)):
        if any(features) and len({view.shape for view in views}) == 1:
            raise ambiguous(views)
        is_square = [view.shape[1] in counts for view in views]
        flips = [bool(flip) for flip in np.logical_and(features, is_square)]
        return flips if any(map(named_keys, views)) else None
    if len(views) == 1:
        # It has no other ids to meet. A fit that knows its channels may still turn it.
        return features
    if not all(view.keys for view in views):
        return None
    by_columns, turned = _best_flips(views, True)
    if not by_columns and not any(_across(views[0], view) for view in views[1:]):
        return as_stored
    by_rows, kept = _best_flips(views, False)
    for share, flips in ((by_rows, kept), (by_columns, turned)):
        if share and any(features) and all(f for f, c in zip(flips, features, strict=True) if c):
            return flips
    width = views[0].shape[1]
    if not by_rows:
        # The same few names are more likely the channels of tables whose ids are spelled apart.
        is_long = width > min(counts) or (len(counts) > 1 and width >= MIN_TELLING_ROWS)
        return turned if by_columns > 0.25 and (is_long or by_columns < 1) else as_stored
    if by_columns <= 0.5 or len(counts) == 1 or any(identifies(view.corner) for view in views):
        return kept
    # As when RNA and a few proteins, named after the same genes, are given for many cells.
    is_lopsided = 2 * min(counts) < min(max(counts), width)
    if by_rows > 0.5 and not is_lopsided:
        return kept
    if by_rows <= 0.5 and width > min(counts):
        return turned
    raise ambiguous(views)


def asked_flips(samples_in: str | Sequence[str], n_views: int) -> list[bool] | None:
    """Which views the user wants turned; None for ``"auto"``."""
    if samples_in == "auto":
        return None
    asked = [samples_in] * n_views if isinstance(samples_in, str) else list(samples_in)
    if len(asked) != n_views or set(asked) - {"rows", "columns"}:
        raise InputError(
            f"samples_in must be 'auto', 'rows', 'columns', or one of the last two for each of "
            f"the {n_views} views, not {samples_in!r}"
        )
    return [axis == "columns" for axis in asked]


def transposed(view: View) -> View:
    channels = [str(name) for name in view.row_ids] if named_keys(view) else None
    keys = {} if view.column_ids is None else {"id": view.column_ids}
    return replace(
        view, values=view.values.T, channels=channels, keys=keys, column_ids=_rows(view), groups={}
    )


def turn(views: Sequence[View], flips: Sequence[bool], asked: bool) -> tuple[list[View], list[str]]:
    """The views with samples first, and what a verdict on them must say about that."""
    origins = [view.origin for view, flip in zip(views, flips, strict=True) if flip]
    views = [transposed(view) if flip else view for view, flip in zip(views, flips, strict=True)]
    if asked:
        return views, []
    if origins:
        notify(f"Took the columns of {', '.join(origins)} for samples; set samples_in if not")
    first, *others = views
    both_match = all(overlap(first.column_ids, view.column_ids) > 0.5 for view in others)
    is_plain = not origins and any(identifies(view.corner) for view in views)
    if not others or not both_match or is_plain or not all(map(named_keys, views)):
        return views, []
    caveat = (
        f"The views name the same rows and the same columns. Took {some(first.row_ids, 2)} for "
        "the samples; if those are features, set samples_in."
    )
    notify(caveat)
    return views, [caveat]
