"""The theorem's second step: the finest partition of components into independent groups."""

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform

from nmca_lightning.isa.dependence import dependence_matrix, pairwise
from nmca_lightning.isa.signals import Groups, from_labels, to_labels

_STARTS, _LEAST_INNER = 20, 0.06


def merge_linked(signals: np.ndarray, groups: Groups, share: float) -> Groups:
    """Merge dependent groups, the strongest links first, by a pair of components or by radius.

    A link must reach ``share`` of the strongest inside each of its groups, or of a least value.
    """
    wide = [group for group in groups if len(group) > 1]
    radii = [np.linalg.norm(signals[group], axis=0) for group in wide]
    stands_for = np.array([*range(len(signals)), *(group[0] for group in wide)])
    strength, dependent = pairwise(np.vstack([signals, *radii]))
    inner, labels = np.full(len(signals), _LEAST_INNER), to_labels(groups)
    for group in wide:
        inner[group] = np.triu(strength[np.ix_(group, group)], 1).max(initial=_LEAST_INNER)
    pairs = np.argwhere(np.triu(dependent, 1))
    for pair in pairs[np.argsort(-strength[*pairs.T])]:
        link, (i, j) = strength[*pair], stands_for[pair]
        if labels[i] != labels[j] and link > share * max(inner[i], inner[j]):
            both = (labels == labels[i]) | (labels == labels[j])
            labels[both], inner[both] = labels[i], max(link, inner[i], inner[j])
    merged = from_labels(labels)
    return merged if len(merged) == len(groups) else merge_linked(signals, merged, share)


def _swapped(affinity: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(D,) labels after each swap of two that raises the affinity within groups."""
    while True:
        pull = affinity @ (labels[:, None] == labels)
        moves = pull - pull.diagonal()[:, None] - affinity
        i, j = np.unravel_index((moves + moves.T).argmax(), moves.shape)
        if moves[i, j] + moves[j, i] < 1e-9:
            return labels
        labels[[i, j]] = labels[[j, i]]


def regroup(signals: np.ndarray, blocks: Groups, wanted: list[int] | int, seed: int) -> Groups:
    """Groups of the ``wanted`` sizes or number that cut the independent ``blocks`` least."""
    labels = to_labels(blocks)
    affinity = dependence_matrix(signals) ** 2 + (labels == labels[:, None])
    np.fill_diagonal(affinity, 0)
    if isinstance(wanted, int):
        tree = linkage(squareform(affinity.max() - affinity, checks=False), "average")
        return from_labels(cut_tree(tree, wanted).ravel())
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(wanted)), wanted)
    results = (_swapped(affinity, rng.permutation(labels)) for _ in range(_STARTS))
    return from_labels(max(results, key=lambda found: affinity[found[:, None] == found].sum()))
