"""``ISA``, the scikit-learn estimator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from nmca_lightning._notices import notify
from nmca_lightning.errors import InputError
from nmca_lightning.isa.dependence import dependence_matrix
from nmca_lightning.isa.preparation import above_noise, prepare, whiten
from nmca_lightning.isa.refinement import whiten_groups
from nmca_lightning.isa.search import Wanted, separate, stability
from nmca_lightning.isa.signals import SEARCH_ROWS, Groups, consecutive, subsample
from nmca_lightning.progress import Progress

_MIN_ROWS, _ROWS_PER_COMPONENT, _BLOCK_ROWS = 10, 3, 4096
# Variances below this share of the largest are what rounding to single precision leaves.
_RANK_CUTOFF = 1e-12
_STABLE = 0.8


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


def _whitening(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (rank, features) whitener (4) and the (features, rank) covariances with its outputs."""
    covariance = centred.T @ centred / len(centred)
    # Standardised first, so that a channel's units do not decide the rank.
    deviations = np.sqrt(covariance.diagonal())
    scale = np.divide(1, deviations, out=np.zeros(len(deviations)), where=deviations > 0)
    variances, axes = np.linalg.eigh(covariance * scale * scale[:, None])
    if not (kept := variances > _RANK_CUTOFF * variances[-1]).any():
        raise InputError("ISA needs data that varies, and every column is constant")
    axes, roots = axes[:, kept], np.sqrt(variances[kept])
    return (axes / roots).T * scale, deviations[:, None] * axes * roots


class ISA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Unmix (rows, features) data into groups of components that are independent of each other.

    It runs ICA and groups the outputs (Szabó, Póczos and Lőrincz), on the innovations if rows
    are serially dependent. A group is defined up to a rotation within it.

    Args:
        sizes: The groups' sizes, which add up to D. ``groups_`` keeps their order.
        n_subspaces: The number of groups. With neither, both are found from the data.
        n_components: D, the leading principal components of the standardised data to keep.
            By default, the sum of ``sizes``, or all that lie above a floor of sensor noise.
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
        identifiable_: False if two or more do, as ISA cannot separate those.
        stability_: (groups,) how well each half of the rows reproduces each group, from 0 to 1.
        unsure_: (groups,) whether each has a stability below 0.8, is Gaussian, or is the only one.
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
        with Progress("Unmixing", self.progress), config_context(transform_output="default"):
            self._fit(X)
        if not self.identifiable_:
            gaussian = np.flatnonzero(self.gaussian_).tolist()
            notify(f"ISA components {gaussian} look Gaussian, so they cannot be separated")
        if len(self.components_) > 1 and (unsure := np.flatnonzero(self.unsure_).tolist()):
            notify(
                f"ISA groups {unsure} are unsure: they are Gaussian, or differ between halves"
                if len(self.groups_) > 1
                else "ISA found no separation: one group holds every component"
            )
        return self

    def _fit(self, X: ArrayLike) -> None:
        wanted = self._wanted()
        with _one_line_errors():
            data = validate_data(self, X, dtype=np.float64, ensure_min_samples=_MIN_ROWS)
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        # Measured from the first row, so that a constant column is exactly zero.
        centred = data - data[0]
        offset = centred.mean(axis=0)
        centred -= offset
        whitener, colourer = _whitening(centred)
        white = whitener @ centred.T
        kept = self._reduction(white, colourer, seed)
        if len(data) < (needed := _ROWS_PER_COMPONENT * len(kept)):
            raise InputError(
                f"Too few rows: ISA needs at least {needed} for {len(kept)} components, "
                f"and got {len(data)}; give more rows or a lower n_components"
            )
        signals, rewhitener = prepare(kept @ white, seed)
        rotation, groups, gaussian = separate(signals, wanted, self.refine, seed)
        unmixing = whiten_groups(rotation @ rewhitener @ kept, groups)
        mixing = colourer @ np.linalg.pinv(unmixing)
        order = self._arrange(groups, np.square(mixing).sum(axis=0))
        signs = np.sign(mixing[np.abs(mixing).argmax(axis=0), np.arange(len(order))])
        self.components_ = (signs[:, None] * unmixing @ whitener)[order]
        self.mixing_, self.mean_ = (mixing * signs)[:, order], data[0] + offset
        self.gaussian_, self.identifiable_ = gaussian[order], bool(gaussian.sum() < 2)
        sample, rotation = subsample(signals, SEARCH_ROWS), rotation[order]
        self.dependence_ = dependence_matrix(rotation @ sample)
        self.stability_ = stability(sample, rotation, self.groups_, wanted, seed)
        # A Gaussian group may be the sensor noise that drowned a member of another group.
        noise = [self.gaussian_[group].all() for group in self.groups_]
        self.unsure_ = (self.stability_ < _STABLE) | noise | (len(groups) == 1)
        self._n_features_out = len(order)
        if self.n_components is None and len(kept) < len(white):
            notify(f"ISA kept the {len(kept)} strongest of {len(white)} dimensions")

    def _wanted(self) -> Wanted:
        for name in ("n_subspaces", "n_components"):
            if (value := getattr(self, name)) is not None and not _is_count(value):
                raise InputError(f"{name} must be a positive whole number; got {value!r}")
        if self.sizes is None:
            return None if self.n_subspaces is None else int(self.n_subspaces)
        if not np.iterable(self.sizes) or not all(map(_is_count, list(self.sizes) or [0])):
            raise InputError(f"sizes must be a list of positive whole numbers; got {self.sizes!r}")
        if self.n_subspaces not in (None, count := len(self.sizes)):
            raise InputError(f"n_subspaces is {self.n_subspaces}, but sizes lists {count}")
        return sorted(map(int, self.sizes))

    def _reduction(self, white: np.ndarray, colourer: np.ndarray, seed: int) -> np.ndarray:
        """(D, rank) the principal components to keep, found without the pull of outliers."""
        count, wanted = self.n_components or len(white), self._wanted()
        if count > len(white):
            raise InputError(f"n_components is {count}, but the data has rank {len(white)}")
        least = sum(wanted) if isinstance(wanted, list) else wanted or 1
        if least > count or (self.sizes is not None and self.n_components not in (None, least)):
            asked = "n_subspaces is" if self.sizes is None else f"sizes {self.sizes} add up to"
            raise InputError(f"{asked} {least}, but the data has {count} components")
        tamed, rewhitener, _ = whiten(white)
        root = colourer[colourer.any(axis=1)] @ np.linalg.inv(rewhitener)
        root /= np.linalg.norm(root, axis=1, keepdims=True)
        _, deviations, axes = np.linalg.svd(root, full_matrices=False)
        if self.n_components is None and self.sizes is None:
            least = max(least, above_noise(deviations**2, axes @ tamed, seed))
        return np.linalg.qr((axes[: self.n_components or least] @ rewhitener).T)[0].T

    def _arrange(self, groups: Groups, power: np.ndarray) -> np.ndarray:
        """Set ``groups_`` and return the (D,) order of components, which the model leaves free."""
        groups = [sorted(group, key=lambda i: -power[i]) for group in groups]
        groups.sort(key=lambda group: -power[group].sum())
        if self.sizes is not None:
            groups = [groups.pop([*map(len, groups)].index(size)) for size in self.sizes]
        self.groups_ = consecutive([len(group) for group in groups])
        return np.concatenate(groups)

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
