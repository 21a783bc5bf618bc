"""ICA, grouping and refinement, taken in turns until the groups are independent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nmca_lightning.isa.dependence import dependence_matrix, looks_gaussian, suspect_sets
from nmca_lightning.isa.grouping import merge_joint, merge_linked, regroup
from nmca_lightning.isa.ica import fast_ica, turn_pairs
from nmca_lightning.isa.refinement import FINE, ROUGH, refine, whiten_groups
from nmca_lightning.isa.signals import Groups, consecutive, join, subsample

# Groups are settled on this many rows. The last refinement sees them all.
_SEARCH_ROWS = 20_000
_MAX_PASSES = 3


@dataclass(frozen=True)
class Separation:
    """A (D, D) unmixing of white signals, with its rows' groups, dependence and normality."""

    unmixing: np.ndarray
    groups: Groups
    dependence: np.ndarray
    gaussian: np.ndarray


def _merge_until_independent(
    white: np.ndarray, unmixing: np.ndarray, groups: Groups, refined: bool
) -> tuple[np.ndarray, Groups]:
    while True:
        if refined:
            unmixing = refine(white, unmixing, groups, ROUGH)
        signals = unmixing @ white
        merged = merge_linked(signals, groups, ignore_leaks=not refined)
        if merged == groups:
            merged = merge_joint(signals, groups, suspect_sets(signals))
        if merged == groups:
            return unmixing, groups
        groups = merged


def _independent_groups(
    white: np.ndarray, unmixing: np.ndarray, refined: bool
) -> tuple[np.ndarray, Groups]:
    """The finest independent groups. Each further pass tries to split those of the last."""
    singles, groups = consecutive([1] * len(white)), consecutive([len(white)])
    for attempt in range(_MAX_PASSES if refined else 1):
        turned = turn_pairs(unmixing @ white, groups) @ unmixing
        start = merge_linked(turned @ white, singles, ignore_leaks=True)
        if attempt and start == groups:
            break
        turned, found = _merge_until_independent(white, turned, start, refined)
        if attempt:
            found = merge_joint(turned @ white, found, suspects=groups)
            if len(found) <= len(groups):
                break
        unmixing, groups = turned, found
    return unmixing, groups


def separate(
    white: np.ndarray, wanted: Sequence[int] | int | None, refined: bool, seed: int
) -> Separation:
    """Unmix (D, rows) white signals into groups of the ``wanted`` sizes or number, if any."""
    sample = subsample(white, _SEARCH_ROWS)
    unmixing = fast_ica(sample, seed, whiten=False, max_iter=100, tol=1e-6)
    unmixing, groups = _independent_groups(sample, unmixing, refined)
    gaussian = looks_gaussian(unmixing @ sample)
    gaussian[[i for group in groups if len(group) > 1 for i in group]] = False
    # Any rotation of the Gaussian directions is as good, so a split among them would be arbitrary.
    pooled = join(groups, [np.flatnonzero(gaussian).tolist()] if gaussian.any() else [])
    sizes = sorted(map(len, pooled))
    if wanted is None or (
        len(sizes) == wanted if isinstance(wanted, int) else sizes == sorted(wanted)
    ):
        groups = pooled
    else:
        blocks = groups
        groups = regroup(unmixing @ sample, blocks, wanted, seed)
        if refined:
            unmixing = refine(sample, unmixing, groups, ROUGH)
            groups = regroup(unmixing @ sample, blocks, wanted, seed)
    unmixing = refine(white, unmixing, groups, FINE) if refined else whiten_groups(unmixing, groups)
    signals = unmixing @ sample
    gaussian &= looks_gaussian(signals)
    return Separation(unmixing, groups, dependence_matrix(signals), gaussian)
