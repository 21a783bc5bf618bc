"""Whether each file's samples are its rows or its columns."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nmca_lightning._notices import notify
from nmca_lightning._readers.files import Found
from nmca_lightning.views.orientation import ambiguous, asked_flips, flips_by_names, turn
from nmca_lightning.views.pairing import named_keys
from nmca_lightning.views.view import View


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
        raise ambiguous([item.view for item in found])
    if not counts:
        if len({shape[1:] for shape in shapes}) == 1:
            notify("The views agree in columns, not rows; if those are samples, set samples_in")
        return [False] * len(found)
    flips = [shape[0] not in counts for shape in shapes]
    plain = [flip for flip, shape in zip(flips, shapes, strict=True) if shape[0] != shape[1]]
    return [True] * len(found) if plain and all(plain) else flips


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
) -> tuple[list[View], list[str]]:
    """The views with samples first, and caveats. ``hints`` are the lengths of labels and groups."""
    found, asked = _without_blank_rows(found), asked_flips(samples_in, len(found))
    views = [item.view for item in found]
    return turn(views, asked or flips_by_names(views) or _flips_by_shape(found, hints), bool(asked))
