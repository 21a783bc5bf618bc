"""The theorem's second step: the grouping that minimises the sum of groups' entropies (11).

That sum is least when the groups are independent, so with nothing given the answer is the finest
partition into independent groups.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform

from nmca_lightning.isa.dependence import dependence_matrix, pairwise, suspect_sets
from nmca_lightning.isa.entropy import joint_entropy, joint_entropy_noise
from nmca_lightning.isa.signals import Groups, consecutive, from_labels, join, to_labels

Members = tuple[int, ...]

# Links weaker than this share of a group's strongest wait, as refinement may yet remove them.
_RIVAL = 0.4
_WHOLE = 0.05
_STARTS = 10


def merge_linked(signals: np.ndarray, groups: Groups, ignore_leaks: bool) -> Groups:
    """Merge the groups that depend most on each other, by a pair of components or by radius."""
    wide = [group for group in groups if len(group) > 1]
    radii = [np.linalg.norm(signals[group], axis=0) for group in wide]
    stands_for = np.array([*range(len(signals)), *(group[0] for group in wide)])
    labels = to_labels(groups)[stands_for]
    strength, significant = pairwise(np.vstack([signals, *radii]), ignore_leaks)
    strength *= significant & (labels != labels[:, None])
    best = np.array([strength[labels == label].max() for label in labels])
    return join(groups, stands_for[np.argwhere(strength > _RIVAL * np.maximum.outer(best, best))])


def merge_joint(signals: np.ndarray, groups: Groups, suspects: Iterable[Sequence[int]]) -> Groups:
    """Merge the groups in each suspect set whose joint entropy is below the sum of its parts'."""
    entropy, noise = joint_entropy(signals), joint_entropy_noise(signals.shape[1])
    for members in suspects:
        parts = [part for group in groups if (part := tuple(i for i in members if i in group))]
        if len(parts) > 1 and entropy(tuple(members)) < sum(map(entropy, parts)) - noise:
            groups = join(groups, [list(members)])
    return groups


def _exchanges(first: Members, second: Members, resize: bool) -> Iterator[tuple[Members, Members]]:
    """Two groups after each swap of two members, and if they may be resized, each move of one."""
    changes = [{i, j} for i in first for j in second]
    if resize:
        changes += [{i} for group in (first, second) if len(group) > 1 for i in group]
    for change in changes:
        yield tuple(sorted(change ^ set(first))), tuple(sorted(change ^ set(second)))


def _descend(
    start: Groups,
    cost: Callable[[Members], float],
    margin: float,
    resize: bool,
    related: Callable[[Members, Members], bool] = lambda first, second: True,
) -> Groups:
    """Exchange members of related groups while that lowers the summed cost by over ``margin``."""
    groups, changed = [tuple(sorted(group)) for group in start], True
    while changed:
        changed = False
        for a, b in combinations(range(len(groups)), 2):
            if related(groups[a], groups[b]):
                best = min(
                    _exchanges(groups[a], groups[b], resize), key=lambda g: sum(map(cost, g))
                )
                if sum(map(cost, best)) < cost(groups[a]) + cost(groups[b]) - margin:
                    (groups[a], groups[b]), changed = best, True
    return sorted(map(list, groups))


def regroup(signals: np.ndarray, blocks: Groups, wanted: Sequence[int] | int, seed: int) -> Groups:
    """The best groups of the ``wanted`` sizes or number, given the independent ``blocks``.

    Pairwise dependence gives the start, and joint entropy settles any block that has to be cut.
    """
    labels = to_labels(blocks)
    wholes = to_labels(merge_joint(signals, consecutive([1] * len(signals)), suspect_sets(signals)))
    # Sets that are dependent only as a whole get the weight that their pairs cannot give them.
    hidden = wholes == wholes[:, None]
    affinity = dependence_matrix(signals) ** 2 + (labels == labels[:, None]) + _WHOLE * hidden
    if isinstance(wanted, int):
        tree = linkage(squareform(affinity.max() - affinity, checks=False), "average")
        start = from_labels(cut_tree(tree, wanted).ravel())
    else:
        cost = cache(lambda members: -affinity[np.ix_(members, members)].sum())
        rng = np.random.default_rng(seed)
        orders = (rng.permutation(len(signals)) for _ in range(_STARTS))
        starts = ([order[group].tolist() for group in consecutive(wanted)] for order in orders)
        start = min(
            (_descend(groups, cost, 1e-9, resize=False) for groups in starts),
            key=lambda groups: sum(cost(tuple(group)) for group in groups),
        )
    return _descend(
        start,
        joint_entropy(signals),
        joint_entropy_noise(signals.shape[1]),
        resize=isinstance(wanted, int),
        related=lambda first, second: not set(labels[[*first]]).isdisjoint(labels[[*second]]),
    )
