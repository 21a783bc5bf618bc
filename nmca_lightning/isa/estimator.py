"""``ISA``, the scikit-learn estimator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from nmca_lightning.errors import InputError
from nmca_lightning.isa.search import Separation, separate
from nmca_lightning.isa.signals import Groups, consecutive
from nmca_lightning.notices import notify
from nmca_lightning.progress import Progress

_MIN_ROWS, _ROWS_PER_COMPONENT = 10, 3
_BLOCK_ROWS = 4096
# Variances below this share of the largest are what rounding to single precision leaves.
_RANK_CUTOFF = 1e-12


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        lines = str(error).strip().splitlines()
        reason = " ".join(lines) if "feature names" in lines[0] else lines[0].rstrip(":")
        if reason.startswith("Expected 2D"):
            reason += ". Reshape your data to (rows, features)"
        raise InputError(f"ISA cannot use this input: {reason}") from error


def _is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _whitening(centred: np.ndarray, n_components: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The (D, features) whitener (4) and the (features, D) covariances with its outputs."""
    covariance = centred.T @ centred / len(centred)
    # Standardised first, so that a channel's units do not decide the rank.
    deviations = np.sqrt(covariance.diagonal())
    scale = np.divide(1, deviations, out=np.zeros(len(deviations)), where=deviations > 0)
    variances, axes = np.linalg.eigh(covariance * scale * scale[:, None])
    rank = int(np.sum(variances > _RANK_CUTOFF * variances[-1]))
    if not rank:
        raise InputError("ISA needs data that varies, and every column is constant")
    if n_components and n_components > rank:
        raise InputError(f"n_components is {n_components}, but the data has rank {rank}")
    kept = slice(-1, -1 - (n_components or rank), -1)
    axes, roots = axes[:, kept], np.sqrt(variances[kept])
    return (axes / roots).T * scale, deviations[:, None] * axes * roots


class ISA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Unmix (rows, features) data into groups of components that are independent of each other.

    It whitens, runs ICA, and groups the outputs to minimise the sum of the groups' entropies
    (equation 11 of Szabó, Póczos and Lőrincz). A group is defined up to a rotation within it.

    Args:
        sizes: The groups' sizes, which add up to D. ``groups_`` keeps their order.
        n_subspaces: The number of groups. With neither, both are found from the data.
        n_components: D, the leading principal components of the standardised data to keep.
            By default, its rank.
        refine: Re-estimate the unmixing between groups under each group's learned density.
            Without it, this is the separation theorem's plain two steps.
        random_state: Seeds the start of ICA.
        progress: Name the work on stderr once it has taken two seconds.

    Attributes:
        components_: (D, features) unmixing. Components have unit variance.
        mixing_: (features, D) mixing. The largest entry of each column is positive.
        mean_: (features,) training mean.
        groups_: Lists of consecutive row numbers of ``components_``. Groups, and components
            within them, come in falling order of the variance that they explain.
        dependence_: (D, D) dependence of each pair of components, from 0 (none) to 1.
        gaussian_: (D,) whether each component looks Gaussian and independent of all others.
        identifiable_: False if two or more do, as no method can separate those.
    """

    def __init__(
        self,
        sizes: Sequence[int] | None = None,
        n_subspaces: int | None = None,
        *,
        n_components: int | None = None,
        refine: bool = True,
        random_state: int | np.random.RandomState | None = None,
        progress: bool = True,
    ) -> None:
        self.sizes = sizes
        self.n_subspaces = n_subspaces
        self.n_components = n_components
        self.refine = refine
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn the unmixing and the groups from (rows, features) data."""
        with Progress("Unmixing", self.progress):
            self._fit(X)
        return self

    def _fit(self, X: ArrayLike) -> None:
        for name in ("n_subspaces", "n_components"):
            if (value := getattr(self, name)) is not None and not _is_count(value):
                raise InputError(f"{name} must be a positive whole number; got {value!r}")
        with _one_line_errors():
            data = validate_data(self, X, dtype=np.float64, ensure_min_samples=_MIN_ROWS)
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        # Measured from the first row, so that a constant column is exactly zero.
        centred = data - data[0]
        offset = centred.mean(axis=0)
        centred -= offset
        whitener, colourer = _whitening(centred, self.n_components)
        if len(data) < (needed := _ROWS_PER_COMPONENT * len(whitener)):
            raise InputError(
                f"Too few rows: ISA needs at least {needed} for {len(whitener)} components, "
                f"and got {len(data)}; give more rows or a lower n_components"
            )
        found = separate(whitener @ centred.T, self._wanted(len(whitener)), self.refine, seed)
        self.mean_ = data[0] + offset
        self._store(found, whitener, colourer)
        if not self.identifiable_:
            notify(
                f"ISA components {np.flatnonzero(self.gaussian_).tolist()} look Gaussian and "
                "cannot be separated from each other: only their span is determined"
            )

    def _wanted(self, count: int) -> list[int] | int | None:
        if self.sizes is None:
            if self.n_subspaces and self.n_subspaces > count:
                raise InputError(
                    f"n_subspaces is {self.n_subspaces}, but the data has {count} components"
                )
            return None if self.n_subspaces is None else int(self.n_subspaces)
        if not np.iterable(self.sizes) or not all(map(_is_count, self.sizes)):
            raise InputError(f"sizes must be a list of positive whole numbers; got {self.sizes!r}")
        sizes = [int(size) for size in self.sizes]
        if sum(sizes) != count:
            raise InputError(
                f"sizes {sizes} add up to {sum(sizes)}, but the data has {count} components "
                "(its rank, unless n_components is set)"
            )
        if self.n_subspaces not in (None, len(sizes)):
            raise InputError(f"n_subspaces is {self.n_subspaces}, but sizes lists {len(sizes)}")
        return sizes

    def _store(self, found: Separation, whitener: np.ndarray, colourer: np.ndarray) -> None:
        """Fix the order and signs, which the model leaves free."""
        mixing = colourer @ np.linalg.inv(found.unmixing)
        power = np.square(mixing).sum(axis=0)
        groups: Groups = [sorted(group, key=lambda i: -power[i]) for group in found.groups]
        groups.sort(key=lambda group: -power[group].sum())
        if self.sizes is not None:
            groups = [groups.pop([*map(len, groups)].index(size)) for size in self.sizes]
        order = np.concatenate(groups)
        signs = np.sign(mixing[np.abs(mixing).argmax(axis=0), np.arange(len(order))])
        self.components_ = (signs[:, None] * found.unmixing @ whitener)[order]
        self.mixing_ = (mixing * signs)[:, order]
        self.groups_ = consecutive([len(group) for group in groups])
        self.dependence_ = found.dependence[np.ix_(order, order)]
        self.gaussian_ = found.gaussian[order]
        self.identifiable_ = bool(self.gaussian_.sum() < 2)
        self._n_features_out = len(order)

    def _unmix(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "components_")
        with Progress("Unmixing", self.progress), _one_line_errors():
            data = validate_data(self, X, dtype=np.float64, reset=False)
            components = np.empty((len(data), len(self.components_)))
            # A block stays in the processor's cache between the two steps.
            for rows in gen_batches(len(data), _BLOCK_ROWS):
                np.matmul(data[rows] - self.mean_, self.components_.T, out=components[rows])
        return components

    def transform(self, X: ArrayLike) -> np.ndarray:
        """(rows, D) components."""
        return self._unmix(X)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """(rows, features) data from (rows, D) components."""
        check_is_fitted(self, "components_")
        with _one_line_errors():
            components = check_array(X, dtype=np.float64)
        if components.shape[1] != len(self.components_):
            raise InputError(
                f"ISA has {len(self.components_)} components; got {components.shape[1]} columns"
            )
        return components @ self.mixing_.T + self.mean_

    def project(self, X: ArrayLike, group: int) -> np.ndarray:
        """(rows, features) one group's part of the data. All parts and ``mean_`` add up to it."""
        components = self._unmix(X)
        if not _is_count(group, least=0) or group >= len(self.groups_):
            raise InputError(f"group must be from 0 to {len(self.groups_) - 1}; got {group!r}")
        members = self.groups_[group]
        return components[:, members] @ self.mixing_[:, members].T
