"""Whether each file's samples are its rows or its columns."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nmca_lightning.errors import InputError
from nmca_lightning.notices import notify
from nmca_lightning.readers.files import Found
from nmca_lightning.views.pairing import comparable, named_keys
from nmca_lightning.views.view import View


def _overlap(ids: Sequence[np.ndarray | None]) -> bool:
    """Whether each set of ids shares most of its members with the first, or the first with it."""
    if any(values is None for values in ids):
        return False
    first, *others = (comparable(values).unique() for values in ids if values is not None)
    return all(
        np.sum(first.get_indexer(other) >= 0) > min(len(first), len(other)) / 2 for other in others
    )


def _ambiguous(found: Sequence[Found]) -> InputError:
    sizes = ", ".join(f"{item.view.origin} is {item.view.shape}" for item in found)
    return InputError(
        f"Samples could be rows or columns: {sizes}. Set samples_in to 'rows' or 'columns'"
    )


def _flips_by_ids(found: Sequence[Found]) -> list[bool] | None:
    """Which views to turn so that their ids meet; None where ids do not settle it."""
    counts, as_stored = [len(item.view) for item in found], [False] * len(found)
    if len(set(counts)) == 1:
        return as_stored if any(named_keys(item.view) for item in found) else None
    if not all(item.view.keys for item in found):
        return None
    rows = [item.view.row_ids if named_keys(item.view) else None for item in found]
    columns = [item.column_keys.get("id") for item in found]
    if _overlap(rows):
        # As when RNA and a few proteins, named after the same genes, are given for many cells.
        if 2 * min(counts) < min(max(counts), found[0].view.shape[1]) and _overlap(columns):
            raise _ambiguous(found)
        return as_stored
    for anchor in (rows[0], columns[0]):
        flips = [not _overlap([anchor, ids]) for ids in rows]
        crossed = [c if flip else r for r, c, flip in zip(rows, columns, flips, strict=True)]
        if _overlap([anchor, *crossed]):
            return flips
    return as_stored


def _could_turn(view: View) -> bool:
    """A header of words over unnamed rows names channels, and images have their samples first."""
    is_worded = not all(map(str.isdigit, view.channels or []))
    return len(view.shape) == 2 and (bool(named_keys(view)) or not is_worded)


def _flips_by_shape(found: Sequence[Found], hints: Collection[int]) -> list[bool]:
    shapes = [item.view.shape for item in found]
    axes = [
        shape if _could_turn(item.view) else shape[:1]
        for item, shape in zip(found, shapes, strict=True)
    ]
    counts = set.intersection(*map(set, axes))
    hinted = counts & (set(hints) or {n for item in found for n in item.vector_lengths})
    if len(hinted) == 1:
        counts = hinted
    elif all(shape[0] == shapes[0][0] for shape in shapes):
        if len(counts) == 1 or shapes[0][0] > shapes[0][1]:
            counts = {shapes[0][0]}
    elif len(counts) == 1 and max(counts) <= min(max(set(s) - counts or counts) for s in shapes):
        # (1000, 5) and (999, 5) is a lost row, not five samples.
        counts = set()
    if len(counts) > 1:
        raise _ambiguous(found)
    if not counts:
        if len({shape[1:] for shape in shapes}) == 1:
            notify("The views agree in columns, not rows; if those are samples, set samples_in")
        return [False] * len(found)
    flips = [shape[0] not in counts for shape in shapes]
    plain = [flip for flip, shape in zip(flips, shapes, strict=True) if shape[0] != shape[1]]
    return [True] * len(found) if plain and all(plain) else flips


def _flip(item: Found) -> View:
    view = item.view
    channels = [str(name) for name in view.row_ids] if named_keys(view) else None
    return replace(view, values=view.values.T, channels=channels, keys=item.column_keys)


def _without_blank_rows(found: Sequence[Found]) -> list[Found]:
    """Tables without ids keep their empty rows, unless only dropping them evens the counts."""
    if len({len(item.view) for item in found}) > 1:
        blank = [
            np.isnan(item.view.values).all(1)
            if item.is_table and not item.view.keys
            else np.zeros(len(item.view), bool)
            for item in found
        ]
        shortest = min(map(len, blank))
        trailing = [is_blank & (np.arange(len(is_blank)) >= shortest) for is_blank in blank]
        for dropped in (trailing, blank):
            if len({int(np.sum(~rows)) for rows in dropped}) == 1:
                return [
                    replace(item, view=replace(item.view, values=item.view.values[~rows]))
                    if rows.any()
                    else item
                    for item, rows in zip(found, dropped, strict=True)
                ]
    return list(found)


def orient(
    found: Sequence[Found], samples_in: str | Sequence[str], hints: Collection[int]
) -> list[View]:
    """The views with samples first. ``hints`` are the lengths of the labels and groups."""
    asked = [samples_in] * len(found) if isinstance(samples_in, str) else list(samples_in)
    if samples_in != "auto" and (len(asked) != len(found) or set(asked) - {"rows", "columns"}):
        raise InputError(
            f"samples_in must be 'auto', 'rows', 'columns', or one of the last two for each of "
            f"the {len(found)} views, not {samples_in!r}"
        )
    found = _without_blank_rows(found)
    if samples_in != "auto":
        flips = [axis == "columns" for axis in asked]
    else:
        flips = _flips_by_ids(found) or _flips_by_shape(found, hints)
        if turned := [item.view.origin for item, flip in zip(found, flips, strict=True) if flip]:
            notify(f"Took the columns of {', '.join(turned)} for samples; set samples_in if not")
    return [_flip(item) if flip else item.view for item, flip in zip(found, flips, strict=True)]
