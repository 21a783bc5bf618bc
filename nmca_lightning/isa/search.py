"""ICA, grouping and refinement, taken in turns until the groups are independent."""

from functools import partial

import numpy as np

from nmca_lightning.isa.dependence import merge_joint, non_gaussianity
from nmca_lightning.isa.grouping import merge_linked, regroup
from nmca_lightning.isa.ica import fast_ica, turn_pairs
from nmca_lightning.isa.preparation import whiten
from nmca_lightning.isa.refinement import refine, whiten_groups
from nmca_lightning.isa.signals import SEARCH_ROWS, Groups, consecutive, dithered, join, subsample

# The sorted sizes of the groups, or their number.
Wanted = list[int] | int | None
# A (D, D) unmixing, its groups, and (D,) which components are Gaussian and stand alone.
Found = tuple[np.ndarray, Groups, np.ndarray]

_MAX_PASSES = 3
# Before refinement, a link below this share of a group's strongest may be leftover mixing.
_RIVAL = 0.25


def _independent_groups(
    white: np.ndarray, unmixing: np.ndarray, refined: bool
) -> tuple[np.ndarray, Groups]:
    """The finest independent groups. Each further pass tries to split those of the last."""
    groups = [list(range(len(white)))]
    for attempt in range(_MAX_PASSES if refined else 1):
        turned = turn_pairs(unmixing @ white, groups) @ unmixing
        found, merged = None, merge_linked(turned @ white, consecutive([1] * len(white)), _RIVAL)
        if attempt and merged == groups:
            break
        while merged != found:
            found = merged
            if refined:
                turned = refine(white, turned, found, fine=False)
            if (merged := merge_linked(turned @ white, found, 0 if refined else _RIVAL)) == found:
                merged = merge_joint(turned @ white, found)
        if attempt and len(merged) <= len(groups):
            break
        unmixing, groups = turned, merged
    return unmixing, groups


def _group(white: np.ndarray, start: np.ndarray, wanted: Wanted, refined: bool, seed: int) -> Found:
    unmixing, groups = _independent_groups(white, start, refined)
    gaussian = non_gaussianity(unmixing @ white) < 1
    gaussian[[i for group in groups if len(group) > 1 for i in group]] = False
    # Any rotation of the Gaussian directions is as good, so a split among them would be arbitrary.
    pooled = join(groups, np.flatnonzero(gaussian))
    sizes = sorted(map(len, pooled))
    if wanted is None or (len(sizes) if isinstance(wanted, int) else sizes) == wanted:
        return unmixing, pooled, gaussian
    return unmixing, regroup(unmixing @ white, groups, wanted, seed), gaussian


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The summed squared correlations of two white groups, over the size of the larger."""
    return np.square(first @ second.T).sum() / max(len(first), len(second))


def stability(
    white: np.ndarray, unmixing: np.ndarray, groups: Groups, wanted: Wanted, seed: int
) -> np.ndarray:
    """(groups,) the least overlap among each group and its best match in each half of the rows.

    Each half runs ICA from the fit's unmixing, and forms its groups anew.
    """
    spans, matches = [unmixing[group] for group in groups], []
    for half in np.array_split(dithered(unmixing @ white, 1e-3), 2, axis=1):
        half, whitener, _ = whiten(half)
        start = fast_ica(half, seed, whiten=False, max_iter=30, w_init=np.eye(len(half)))
        refit, regrouped, _ = _group(half, start, wanted, False, seed)
        refit = whiten_groups(refit @ whitener @ unmixing, regrouped)
        found = [refit[group] for group in regrouped]
        matches.append([max(found, key=partial(_overlap, span)) for span in spans])
    trios = zip(spans, *matches, strict=True)
    return np.array([min(_overlap(a, b), _overlap(a, c), _overlap(b, c), 1) for a, b, c in trios])


def separate(white: np.ndarray, wanted: Wanted, refined: bool, seed: int) -> Found:
    """Unmix (D, rows) white signals. Only the last refinement sees all rows."""
    sample = subsample(white, SEARCH_ROWS)
    start = fast_ica(sample.astype(np.float32), seed, whiten=False, max_iter=300)
    unmixing, groups, gaussian = _group(sample, start, wanted, refined, seed)
    unmixing = refine(white, unmixing, groups, True) if refined else whiten_groups(unmixing, groups)
    return unmixing, groups, gaussian & (non_gaussianity(unmixing @ sample) < 1)
