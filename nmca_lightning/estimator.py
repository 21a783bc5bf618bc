"""Every model behind scikit-learn's interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from nmca_lightning.datamodules.arrays import ArrayViews
from nmca_lightning.errors import InputError
from nmca_lightning.metrics import ComponentCorrelation
from nmca_lightning.models.catalog import model_class
from nmca_lightning.models.closed_form import ClosedFormModel
from nmca_lightning.rows import Rows
from nmca_lightning.training import fit_quietly
from nmca_lightning.views import align_views

_VALIDATION_FRACTION = 0.15


class SharedComponents(BaseEstimator):
    """Finds the components that two or more views share.

    Views are a list of (rows, channels) arrays or data frames, in their own units.

    Args:
        n_components: K; by default half the narrowest view's width, and at most 10.
        model: "spline", "nmca", "dcca", "dccae", "dgcca", "cca", "kcca" or "pca".
        random_state: Fixes a trained model's validation rows, weights and batches. Solved models
            use no randomness.
        model_options: Further arguments of the model's class, such as ``{"encoder": "mlp"}``.
        trainer_options: Arguments of a trained model's Trainer, such as ``{"max_steps": 500}``.

    Attributes:
        model_: The fitted LightningModule.
        n_components_: K.
        correlations_: (K,) on held-out rows. They chose the model's settings but did not fit it.
        n_features_in_: Each view's width.
        feature_names_in_: Each view's column names; set if every view had them.
    """

    def __init__(
        self,
        n_components: int | None = None,
        model: str = "spline",
        random_state: Any = None,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
    ) -> None:
        self.n_components = n_components
        self.model = model
        self.random_state = random_state
        self.model_options = model_options
        self.trainer_options = trainer_options

    def fit(self, views: Sequence[Any], y: Any = None, groups: Any = None) -> Self:
        """Fit to ``views``. Rows of one of the (rows,) ``groups`` are held out together."""
        kind = model_class(self.model)
        solved = issubclass(kind, ClosedFormModel)
        seed = 0 if solved else int(check_random_state(self.random_state).randint(2**31 - 1))
        held_out = 0.0 if solved else _VALIDATION_FRACTION
        data = ArrayViews(views, groups=groups, val_fraction=held_out, test_fraction=0, seed=seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = kind(data.view_shapes, self.n_components, **(self.model_options or {}))
            fit_quietly(model, data, **(self.trainer_options or {}))
        self.model_, self.n_components_ = model, model.n_components
        self.correlations_ = np.array(model.record.held_out)
        self.n_features_in_ = model.widths
        if hasattr(self, "feature_names_in_"):
            delattr(self, "feature_names_in_")
        if all(data.data.channels):
            self.feature_names_in_ = [np.array(names, dtype=object) for names in data.data.channels]
        return self

    def _blocks(self, views: Sequence[Any]) -> Iterator[list[Any]]:
        """The checked views as float64 tensors, a bounded number of rows at a time."""
        check_is_fitted(self)
        data = align_views(views, self.model_.record.names)
        self.model_.check_data(data)
        given = replace(data, views=[view for view in data.views if view is not None], sources=None)
        for block in Rows(given, np.arange(len(data))):
            parts = iter(block.views)
            yield [None if view is None else next(parts).double() for view in data.views]

    @torch.no_grad()
    def _apply(self, method: Callable[[list[Any]], list[Any]], views: Sequence[Any]) -> list[Any]:
        outputs = zip(*[method(block) for block in self._blocks(views)], strict=True)
        return [None if parts[0] is None else torch.cat(parts).numpy() for parts in outputs]

    def transform(self, views: Sequence[Any]) -> list[Any]:
        """Each view's own (rows, K) components; None in, None out."""
        return self._apply(lambda block: self.model_(block), views)

    def fit_transform(self, views: Sequence[Any], y: Any = None, groups: Any = None) -> list[Any]:
        return self.fit(views, groups=groups).transform(views)

    def shared(self, views: Sequence[Any]) -> np.ndarray:
        """(rows, K) the best estimate from the views given, weighed by their reliability."""
        return self._apply(lambda block: [self.model_.shared(block)], views)[0]

    def linearize(self, views: Sequence[Any]) -> list[Any]:
        """Each view with its distortion removed, up to each channel's scale and offset."""
        return self._apply(lambda block: self.model_.linearize(block), views)

    @torch.no_grad()
    def score(self, views: Sequence[Any], y: Any = None) -> float:
        """The correlation between views, averaged over components and pairs of views."""
        metric = ComponentCorrelation(sync_on_compute=False)
        for block in self._blocks(views):
            components = [own for own in self.model_(block) if own is not None]
            if len(components) < 2:
                raise InputError("A score needs two or more views")
            metric.update(components)
        return float(metric.compute().mean())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"shared_{k + 1}" for k in range(self.n_components_)], dtype=object)
