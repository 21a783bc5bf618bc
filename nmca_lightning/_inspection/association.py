"""How much of each component a label, a group or a covariate explains."""

import numpy as np
import torch

from nmca_lightning._data.viewset import value_codes
from nmca_lightning._numerics.groups import codes, within_groups
from nmca_lightning._predictor.adjustment import covariate_terms, describe_covariate


def variance_explained_by(
    values: np.ndarray, components: np.ndarray, is_categorical: bool = False
) -> np.ndarray:
    """(K,) the adjusted R² of (rows, K) components on (rows,) categories or, smoothly, numbers."""
    numbers = value_codes(values)
    known = ~np.isnan(numbers)
    numbers, components = numbers[known], components[known] - components[known].mean(axis=0)
    if is_categorical or values.dtype.kind not in "biuf":
        fitted, rank = (
            components - within_groups(components, codes(numbers)),
            len(np.unique(numbers)),
        )
    else:
        column = torch.from_numpy(numbers)
        terms = covariate_terms([describe_covariate("", column, False)], column[:, None]).numpy()
        weights, _, rank, _ = np.linalg.lstsq(terms, components)
        fitted = terms @ weights
    if len(numbers) <= rank:
        return np.full(components.shape[1], np.nan)
    left = np.square(components - fitted).sum(axis=0) / (len(numbers) - rank)
    return (1 - left / components.var(axis=0, ddof=1).clip(1e-300)).clip(0)
