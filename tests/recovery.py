"""What the tests of the solvers share."""

import numpy as np
from scipy.linalg import subspace_angles

from nmca_lightning import SharedComponents


def dist(estimate, truth):
    return np.sin(subspace_angles(estimate - estimate.mean(0), truth - truth.mean(0)).max())


def halves(views, n_rows=1000):
    return [view[:n_rows] for view in views], [view[n_rows:] for view in views]


def fit(views, n_components=2, model="spline", **options):
    """Without the extra fits behind p-values."""
    return SharedComponents(n_components, model, 0, assess=False, predictor=False, **options).fit(
        views
    )


def kinds(fitted):
    return [own["kind"] for own in fitted.model_.record.curves]


def mixtures(rng, n_rows, widths, n_private, n_components=2):
    """Each view's standardised mixtures of shared and private normal sources, and the shared."""
    shared, views = rng.normal(size=(n_rows, n_components)), []
    for width in widths:
        sources = np.c_[shared, rng.normal(size=(n_rows, n_private))]
        view = sources @ rng.normal(size=(sources.shape[1], width))
        views.append(view / view.std(axis=0))
    return views, shared
