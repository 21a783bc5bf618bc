"""Views that are given as lists of trials of unequal length."""

from typing import Any

import numpy as np

from nmca_lightning.errors import InputError


def _lengths(view: Any) -> list[int] | None:
    is_list = isinstance(view, list | tuple) or getattr(view, "dtype", None) == np.dtype(object)
    if not is_list or not all(getattr(trial, "ndim", 0) == 2 for trial in view):
        return None
    return lengths if len(set(lengths := [len(trial) for trial in view])) > 1 else None


def joined_trials(views: Any, groups: Any) -> tuple[Any, Any]:
    """Each view's (times, channels) trials end to end, and the trials as groups. Other views are
    returned as they are."""
    if type(views) not in (list, tuple):
        return views, groups
    found = [_lengths(view) for view in views if view is not None]
    if not any(found):
        return views, groups
    if any(lengths != found[0] for lengths in found):
        raise InputError("Every view must have the same trials, of the same lengths")
    if groups is not None:
        raise InputError("The trials are the groups, so give no others")
    joined = [None if view is None else np.concatenate(list(view)) for view in views]
    return joined, np.concatenate([[trial] * n for trial, n in enumerate(found[0] or [])])
