"""Every model behind scikit-learn's interface."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from nmca_lightning.data.rows import Rows, Views, in_float64, paired_rows
from nmca_lightning.data.viewset import ViewSet, component_names
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.assessment import gather_evidence
from nmca_lightning.evidence.design import find_design
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.members import find_members
from nmca_lightning.evidence.result import LEVEL
from nmca_lightning.evidence.selection import select
from nmca_lightning.inspection.loadings import loadings
from nmca_lightning.isa.estimator import ISA
from nmca_lightning.metrics import ComponentCorrelation
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.catalog import model_class
from nmca_lightning.networks.record import check_shapes
from nmca_lightning.prediction import ViewPredictor
from nmca_lightning.progress import Progress
from nmca_lightning.views import pair_views
from nmca_lightning.views.covariates import covariate_columns
from nmca_lightning.views.gather import PairedViews, align_views
from nmca_lightning.views.view import View

Given = Sequence[Any] | ViewSet

_ISA_ROWS = 100_000


def _as_list(views: Given) -> Sequence[Any]:
    return PairedViews(views) if isinstance(views, ViewSet) else views


@torch.no_grad()
def _unmix(model: MultiviewModel, rows: Rows, isa: ISA) -> ISA:
    """Fit ``isa`` to the model's shared estimate, and make its unmixing part of the model."""
    isa.fit(rows.sample(_ISA_ROWS).collect(lambda views: model.shared(in_float64(views))).numpy())
    if len(isa.components_) != model.n_components:
        raise InputError(
            f"ISA must keep all {model.n_components} shared components, but kept "
            f"{len(isa.components_)}; lower the n_components of SharedComponents instead"
        )
    weights = torch.from_numpy(isa.components_.T.copy())
    model.predictor.unmixing.set(weights=weights, offsets=torch.from_numpy(isa.mean_) @ weights)
    model.record.groups = [[int(member) for member in group] for group in isa.groups_]
    return isa


class SharedComponents(BaseEstimator):
    """Finds the components that two or more views share.

    Views are a list of (rows, channels) arrays or data frames in their own units, what
    ``read_views`` returns, or a ``ViewSet``.

    Args:
        n_components: K, or ``"auto"`` for as many as hold on held-out rows, which may be none.
            By default half the narrowest view's width, and at most 10.
        model: "spline", "nmca", "dcca", "dccae", "dgcca", "cca", "kcca", "pca", an installed
            model's name, or a class of your own.
        random_state: Fixes a trained model's validation rows, weights and batches. Solved models
            use no randomness.
        model_options: Further arguments of the model's class, such as ``{"encoder": "mlp"}``.
        trainer_options: Arguments of a trained model's Trainer, such as ``{"max_steps": 500}``.
        isa: True, or an ``ISA`` with its settings, unmixes the components into independent groups.
        assess: Test the components on held-out rows. That takes extra fits or, above 20,000 rows,
            up to 15,000 rows that the model does without. ``"auto"`` always does.
        progress: Show the progress of work that takes over two seconds.
        predictor: Fit what ``predict_view`` needs. It takes seconds on thousands of channels.
        cv: A scikit-learn splitter that states the design. By default it is found from the groups
            and the order of the rows.

    Attributes:
        model_: The fitted LightningModule.
        n_components_: K.
        correlations_, p_values_: (K,) from rows that played no part in the fit they judge. They
            describe the directions in falling order of correlation, so those before ISA;
            ``evidence_.unmixed`` has the correlations after it. Without ``assess`` the p-values
            are NaN, and the correlations come from rows that chose the model's settings.
        evidence_: An ``Evidence`` with intervals, cautions and more; None without ``assess``.
        shared_by_: (views, K) frame, True where a view shares a component; None without ``assess``.
        curves_: For each view of a model with curves, which kind was chosen and why.
        isa_, groups_: The fitted ISA and its lists of component numbers, or None.
        loadings_: For each view, a (channels, K) frame of correlations with the components.
        n_features_in_: Each view's width.
        feature_names_in_: Each view's column names; set if every view had them.
    """

    def __init__(
        self,
        n_components: int | Literal["auto"] | None = None,
        model: str | type[MultiviewModel] = "spline",
        random_state: Any = None,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
        isa: bool | ISA = False,
        assess: bool = True,
        progress: bool = True,
        predictor: bool = True,
        cv: Any = None,
    ) -> None:
        self.n_components = n_components
        self.model = model
        self.random_state = random_state
        self.model_options = model_options
        self.trainer_options = trainer_options
        self.isa = isa
        self.assess = assess
        self.progress = progress
        self.predictor = predictor
        self.cv = cv

    def _fitter(self) -> Fitter:
        options = self.model_options or {}, self.trainer_options or {}
        fitter = Fitter(model_class(self.model), 0, *options)
        if fitter.kind.is_solved:
            return fitter
        return replace(fitter, seed=int(check_random_state(self.random_state).randint(2**31 - 1)))

    def fit(self, views: Given, y: Any = None, groups: Any = None, covariates: Any = None) -> Self:
        """Fit to ``views``.

        Args:
            groups: (rows,) each row's subject or trial. Rows of one group are held out together.
            covariates: A data frame or array of what is to be removed, such as age and site.
        """
        if y is not None:
            raise InputError("A fit takes no y. Pass subjects or trials by name, as groups=...")
        if isinstance(self.n_components, str) and self.n_components != "auto":
            raise InputError(
                f"n_components must be a positive whole number or 'auto', not {self.n_components!r}"
            )
        if not isinstance(self.isa, bool | ISA):
            raise InputError(f"isa must be True, False or an ISA, not {self.isa!r}")
        with Progress("Fitting", self.progress):
            data = pair_views(_as_list(views), groups=groups, min_views=1, covariates=covariates)
            self._fit(self._fitter(), data)
        return self

    def _fit(self, fitter: Fitter, data: ViewSet) -> None:
        rows, design = find_design(paired_rows(data), self.cv)
        self.shared_by_ = None
        if self.assess or self.n_components == "auto":
            selection = select(fitter, rows, design, self.n_components)
            model, count = selection.model, selection.n_components
            if candidates := selection.candidates:
                n_passed = int(np.sum(candidates.tests().p_values[:count] < LEVEL))
                members = find_members(model, rows, candidates, n_passed)[:, :count]
                self.shared_by_ = pd.DataFrame(members, data.names, component_names(count))
        else:
            selection, model = None, fitter(rows, self.n_components)
            count = model.n_components
        unmixer = None
        if self.isa is not False and count:
            isa = ISA(random_state=fitter.seed) if self.isa is True else clone(self.isa)
            unmixer = _unmix(model, rows, isa)
        evidence = None if selection is None else gather_evidence(selection, rows, design.serial)
        self.model_, self.n_components_, self.evidence_ = model, count, evidence
        self.isa_ = unmixer
        self.groups_, self.curves_ = model.record.groups, model.record.curves
        if evidence is None:
            self.correlations_ = np.array(model.record.held_out)
            self.p_values_ = np.full(count, np.nan)
        else:
            self.correlations_ = evidence.correlations[:count]
            self.p_values_ = evidence.p_values[:count]
        model.record.n_found = count
        self.loadings_ = loadings(model.predictor, rows)
        self._predictor = ViewPredictor(model, rows) if self.predictor else None
        self.n_features_in_ = model.widths
        if hasattr(self, "feature_names_in_"):
            delattr(self, "feature_names_in_")
        if all(data.channels):
            self.feature_names_in_ = [np.array(names, dtype=object) for names in data.channels]

    @torch.no_grad()
    def _apply(
        self,
        method: Callable[[list[Any]], list[Any]],
        views: Given,
        covariates: Any = None,
        groups: Any = None,
        columns: Iterable[Any] = (),
        adjusts: bool = True,
    ) -> list[Any]:
        """What ``method`` makes of the checked views, given float64 blocks of their rows.

        If rows had to be joined by id, the results are data frames with those ids and ``columns``.
        """
        check_is_fitted(self)
        record, views = self.model_.record, _as_list(views)
        if covariates is not None:
            covariates = covariate_columns(covariates, [own["name"] for own in record.covariates])
        data = align_views(views, record.names, record.channels, covariates, groups)
        check_shapes(self.model_.predictor.shapes, data.views, data.names)
        (record if adjusts else replace(record, covariates=[])).check_views(
            data if adjusts else replace(data, covariates={})
        )
        record.check_order([view.name if isinstance(view, View) else None for view in views])
        given = replace(data, views=[view for view in data.views if view is not None], sources=None)
        outputs: list[Any] = []
        with Progress("Predicting", self.progress) as bar:
            for block in Rows(given, np.arange(len(data))):
                start, rest = int(block.rows[0]), iter(in_float64(block.views))
                bar.detail = f"row {start:,} of {len(data):,}"
                parts = method(
                    Views([None if v is None else next(rest) for v in data.views], block.context)
                )
                outputs = outputs or [
                    None if part is None else np.empty((len(data), *part.shape[1:]))
                    for part in parts
                ]
                for output, part in zip(outputs, parts, strict=True):
                    if part is not None:
                        output[start : start + len(part)] = np.asarray(part)
        if not data.joined:
            return outputs
        ids, columns = (
            pd.Index(data.row_ids, name="id"),
            columns or repeat(self.get_feature_names_out()),
        )
        return [
            pd.DataFrame(output, ids, names) if np.ndim(output) == 2 else output
            for output, names in zip(outputs, columns, strict=False)
        ]

    def transform(self, views: Given, covariates: Any = None, groups: Any = None) -> list[Any]:
        """Each view's own (rows, K) components; None in, None out.

        Args:
            covariates: Needed if the fit had any.
            groups: If the fit removed the groups' offsets, these spare it guessing each row's.
        """
        return self._apply(lambda block: self.model_(block), views, covariates, groups)

    def fit_transform(
        self, views: Given, y: Any = None, groups: Any = None, covariates: Any = None
    ) -> list[Any]:
        return self.fit(views, y, groups, covariates).transform(views, covariates, groups)

    def shared(self, views: Given, covariates: Any = None, groups: Any = None) -> np.ndarray:
        """(rows, K) the best estimate from the views given, weighed by their reliability."""
        return self._apply(lambda block: [self.model_.shared(block)], views, covariates, groups)[0]

    def linearize(self, views: Given) -> list[Any]:
        """Each view with its distortion removed, up to each channel's scale and offset."""
        check_is_fitted(self)
        channels = self.model_.record.channels
        return self._apply(self.model_.linearize, views, columns=channels, adjusts=False)

    def predict_view(self, views: Given, target: int | str, covariates: Any = None) -> np.ndarray:
        """(rows, *shape) the view ``target``, by number or name, from the others and in its own
        units. Its own entry in ``views`` may be None."""
        check_is_fitted(self)
        if (predictor := self._predictor) is None:
            raise InputError("predict_view needs a fit with predictor=True")
        columns = [self.model_.record.channels[predictor.number_of(target)]]
        return self._apply(
            lambda block: [predictor.predict(block, target)], views, covariates, None, columns
        )[0]

    def score(
        self, views: Given, y: Any = None, covariates: Any = None, groups: Any = None
    ) -> float:
        """The correlation between views, averaged over components and pairs; 0 if K is 0."""
        metric = ComponentCorrelation(sync_on_compute=False)

        def update(block: list[Any]) -> list[Any]:
            components = [own for own in self.model_(block) if own is not None]
            if len(components) < 2:
                raise InputError("A score needs two or more views")
            if self.n_components_:
                metric.update(components)
            return []

        self._apply(update, views, covariates, groups)
        return float(metric.compute().mean()) if self.n_components_ else 0.0

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array(component_names(self.n_components_), dtype=object)
