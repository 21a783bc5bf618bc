"""Cautions from the components alone: one that rests on a few rows, or follows from others."""

import numpy as np
from sklearn.cluster import DBSCAN, KMeans
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import PolynomialFeatures

from nmca_lightning._numerics.groups import within_groups
from nmca_lightning.evidence.matching import consensus

_FEW_SHARE, _FEWEST, _CARRIED = 0.01, 2, 0.5
_ROWS_PER_TERM, _MOST_TERMS, _MOST_INPUTS = 5, 100, 8
# Of the covariance between views, what a polynomial of earlier components must explain.
_EXPLAINED = 0.75
# How much closer than by chance the rows must lie to a curve or surface.
_THINNESS = 0.05
_NEIGHBOURS = _KNOTS = 10


def _agreement(views: np.ndarray) -> np.ndarray:
    """(rows,) products of centred (views, rows) values, summed over pairs of views."""
    return (views.sum(axis=0) ** 2 - (views**2).sum(axis=0)) / 2


def _rests_on_few_rows(views: np.ndarray) -> bool:
    products = np.sort(_agreement(views))
    few = max(_FEWEST, int(_FEW_SHARE * len(products)))
    return len(products) >= 15 * few and products[-few:].sum() > _CARRIED * np.abs(products).sum()


def _polynomial(values: np.ndarray) -> PolynomialFeatures | None:
    """The cubic of (rows, inputs) values or, if the rows cannot carry that, their quadratic."""
    for degree in (3, 2):
        terms = PolynomialFeatures(degree).fit(values)
        if terms.n_output_features_ <= min(_MOST_TERMS, len(values) / _ROWS_PER_TERM):
            return terms
    return None


def _explained(views: np.ndarray, earlier: np.ndarray) -> float:
    """How much of the (views, rows) values' agreement a polynomial of ``earlier`` explains."""
    terms, products = _polynomial(earlier), _agreement(views)
    # A share of an agreement that is near zero would be noise.
    if terms is None or products.sum() <= 3 * np.linalg.norm(products):
        return 0.0
    design = terms.transform(earlier)
    if earlier.shape[1] == 1:
        # What curves leave of their distortions bends more often than a cubic.
        knots = np.quantile(earlier, np.linspace(0, 1, min(_KNOTS, len(earlier) // 20) + 2)[1:-1])
        design = np.c_[design, np.maximum(earlier - knots, 0) ** 2]
    weights, _, rank, _ = np.linalg.lstsq(design, views.T)
    left = _agreement(views - (design @ weights).T).sum() * len(design) / (len(design) - rank)
    return 1 - left / products.sum()


def _thickness(last: np.ndarray, earlier: np.ndarray) -> float:
    """The mean squared distance, along ``last``, from the nearest surface P(earlier, last) = 0.

    Components are found only up to a mixture, and a mixture of s and s² is a function of neither.
    """
    values = np.column_stack([earlier, last])
    if (terms := _polynomial(values)) is None:
        return 1.0
    design, powers = terms.transform(values), terms.powers_
    lowered = (powers - np.eye(values.shape[1], dtype=int)[-1]).clip(0)
    # A term's derivative is a multiple of another term.
    slopes = powers[:, -1] * design[:, (lowered[:, None] == powers).all(axis=2).argmax(axis=1)]
    _, sizes, axes = np.linalg.svd(np.linalg.qr(design, "r"), full_matrices=False)
    white = slopes @ axes.T / sizes.clip(1e-9 * sizes[0])
    return 1 / max(1e-18, float(np.linalg.eigvalsh(white.T @ white)[-1]))


def _largest_cluster(points: np.ndarray) -> np.ndarray:
    """(rows,) True in the largest set that DBSCAN joins, with nine rows in ten as core points."""
    reach = NearestNeighbors(n_neighbors=_NEIGHBOURS).fit(points).kneighbors()[0][:, -1]
    labels = DBSCAN(max(1e-9, np.quantile(reach, 0.9)), min_samples=_NEIGHBOURS).fit_predict(points)
    return labels == np.bincount(labels[labels >= 0]).argmax()


def _left_by_centres(views: np.ndarray, earlier: np.ndarray) -> float:
    """How much of the agreement is left about two k-means centres for each component."""
    points = np.column_stack([earlier, views.mean(axis=0)])
    labels = KMeans(2 * points.shape[1], n_init=3, random_state=0).fit_predict(points)
    return _agreement(within_groups(views.T, labels).T).sum() / _agreement(views).sum()


def _is_close(views: np.ndarray, earlier: np.ndarray) -> bool:
    last = views.mean(axis=0)
    shuffled = np.random.default_rng(0).permutation(last)
    is_explained = (explained := _explained(views, earlier)) > _EXPLAINED
    if is_explained and earlier.shape[1] > 2:
        # So many terms can trace clusters that overlap, but a few centres then do about as well.
        is_explained = 1 - explained < _left_by_centres(views, earlier) / 2
    return is_explained or (_thickness(last, earlier) < _THINNESS * _thickness(shuffled, earlier))


def _follows(views: np.ndarray, earlier: np.ndarray) -> bool:
    if not _is_close(views, earlier):
        return False
    # A polynomial can pass through any few clusters, so it must also hold within one.
    inside = _largest_cluster(np.column_stack([earlier, views.mean(axis=0)]))
    views, earlier = views[:, inside], earlier[inside]
    return _is_close(views - views.mean(axis=1, keepdims=True), earlier - earlier.mean(axis=0))


def _dependence(views: np.ndarray, earlier: np.ndarray) -> str:
    """Which of the (rows, k) earlier components, if any, determine the (views, rows) values."""
    count = min(earlier.shape[1], _MOST_INPUTS)
    for k in range(count):
        if _follows(views, earlier[:, [k]]):
            return f"a function of component {k + 1}"
    if count > 1 and _follows(views, earlier[:, :count]):
        return f"a function of components 1 {'and' if count == 2 else 'to'} {count}"
    return ""


def mark_components(components: np.ndarray) -> list[str]:
    """For each of the (views, rows, n) components, "" or a caution."""
    shared = consensus(components)
    known = np.isfinite(components)
    means = np.nansum(components, axis=1, keepdims=True) / known.sum(axis=1, keepdims=True).clip(1)
    centred = np.where(known, components - means, shared)
    # A polynomial would spend itself on the most extreme rows.
    extremity = np.abs(shared / shared.std(axis=0).clip(1e-12)).max(axis=1)
    usual = centred[:, extremity <= np.quantile(extremity, 0.98)]
    usual = usual - usual.mean(axis=1, keepdims=True)
    usual /= usual.mean(axis=0).std(axis=0).clip(1e-12)
    return [
        "rests on a few rows"
        if _rests_on_few_rows(centred[..., k])
        else _dependence(usual[..., k], usual[..., :k].mean(axis=0))
        for k in range(components.shape[2])
    ]
