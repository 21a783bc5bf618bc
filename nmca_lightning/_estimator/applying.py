"""What a fitted estimator does with new rows."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metadata_routing import UNUSED

from nmca_lightning._data.lags import with_lags, without_lags
from nmca_lightning._data.rows import Rows, Views, in_float64
from nmca_lightning._data.viewset import ViewSet, component_names
from nmca_lightning._estimator.annotated import find_homes, write_back
from nmca_lightning._estimator.columns import split_table
from nmca_lightning._inspection.outcome import decide
from nmca_lightning._inspection.prediction import predict_view, view_number
from nmca_lightning._inspection.removal import remove_components
from nmca_lightning._inspection.responses import response_functions
from nmca_lightning._inspection.variance import private_components
from nmca_lightning._notices import notify
from nmca_lightning._numerics.columns import Arrays, known_mean
from nmca_lightning._numerics.linalg import component_correlations
from nmca_lightning._numerics.threads import one_thread_each
from nmca_lightning._pipeline.solved import Solver
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.record import check_shapes
from nmca_lightning._readers.meeg import read_recordings, recordings_as_fitted
from nmca_lightning.errors import InputError, explaining_memory
from nmca_lightning.progress import Progress
from nmca_lightning.views.alignment import align_views
from nmca_lightning.views.annotated import is_annotated, unpack
from nmca_lightning.views.covariates import covariate_columns
from nmca_lightning.views.frames import as_frame
from nmca_lightning.views.gather import PairedViews, is_mne
from nmca_lightning.views.trials import joined_trials

if TYPE_CHECKING:
    from nmca_lightning.models import MultiviewModel


# A cohort of this many rows is called shifted if a component's mean lies a deviation from 0.
_COHORT = 20


def as_data(views: Any) -> Any:
    """A DataModule's ``data``, and anything else as it is."""
    return views.data if hasattr(views, "train_dataloader") else views


class FittedComponents(TransformerMixin, BaseEstimator):
    """The methods of ``SharedComponents`` that follow its fit.

    Each takes views as the fit did, with None for one that is absent. Named channels are matched
    by name. If rows had to be joined by id, the results are data frames with those ids.
    """

    # scikit-learn takes every argument but X and y for metadata.
    __metadata_request__fit: ClassVar = {"views": UNUSED}
    __metadata_request__transform: ClassVar = {"views": UNUSED}
    __metadata_request__score: ClassVar = {"views": UNUSED}

    model: Any
    columns: Any
    progress: bool
    n_components_: int
    loadings_: list[pd.DataFrame]
    weights_: list[pd.DataFrame] | None
    _predictor: Predictor
    # A solved model has a solver, and gets its module only when that is asked for.
    _solver: Solver | None
    _module: "MultiviewModel | None" = None
    _had_groups: bool
    _parts: list[Arrays]
    _removal: Arrays | None
    _prediction: Arrays | None
    _outcome: Arrays | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_prediction")

    def _fitted(self) -> Predictor:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first")
        return self._predictor

    @property
    def model_(self) -> "MultiviewModel":
        predictor = self._fitted()
        if self._module is None:
            assert self._solver is not None
            kind = getattr(import_module("nmca_lightning.models"), self._solver.module)
            self._module = kind(
                predictor.shapes, predictor.n_components, **asdict(self._solver)
            ).eval()
            self._module.predictor = predictor
        return self._module

    def _unpack(self, given: Any, groups: Any, covariates: Any, is_fit: bool = False) -> Any:
        """A list of views, and the values of any groups and covariates that were given by name."""
        if isinstance(given := as_data(given), ViewSet):
            return PairedViews(without_lags(given)), groups, covariates
        if self.columns is not None:
            return split_table(self, given, groups, covariates, is_fit)
        if is_mne(given) or (isinstance(given, list) and any(map(is_mne, given))):
            if is_fit or not self.__sklearn_is_fitted__():
                return PairedViews(read_recordings(given).data), groups, covariates
            record = self._predictor.record
            return recordings_as_fitted(given, record.names, record.channels), groups, covariates
        given, groups = joined_trials(given, groups)
        views, _, groups, covariates = unpack(given, None, groups, covariates)
        return views, groups, covariates

    def _aligned(self, given: Any, covariates: Any, groups: Any, adjusts: bool = True) -> ViewSet:
        record = self._fitted().record
        wanted = [own["name"] for own in record.covariates] * adjusts
        holders = given if isinstance(given, list) else [given]
        if wanted and covariates is None:
            is_table = self.columns is not None and as_frame(given) is not None
            covariates = wanted if is_table or any(map(is_annotated, holders)) else None
        views, groups, covariates = self._unpack(given, groups, covariates)
        if covariates is not None:
            covariates = covariate_columns(covariates, wanted)
        data = align_views(views, record.names, record.channels, covariates, groups)
        data = with_lags(data, record.lags, record.rate)
        check_shapes(self._predictor.shapes, data.views, data.names)
        if adjusts:
            record.check_covariates(data)
        if len(views) == len(data.views):
            record.check_order(data.names)
        record.note_far_rows(data)
        return data

    @torch.no_grad()
    @explaining_memory()
    def _apply(
        self, method: Callable[[Any], list[Any]], data: ViewSet, titles: Sequence[Any] = ()
    ) -> list[Any]:
        """What ``method`` makes of float64 blocks of the rows; ``titles`` name its columns."""
        given = replace(data, views=[view for view in data.views if view is not None], sources=None)
        outputs: list[Any] = []
        rows = Rows(given, np.arange(len(data)))
        # Starting the clock's thread would take longer than a short trial does.
        threads = nullcontext() if self._solver is None else one_thread_each()
        with Progress("Predicting", self.progress and len(rows) > 1) as bar, threads:
            for block in rows:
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
        return self._labelled(outputs, data, titles)

    def _labelled(self, outputs: list[Any], data: ViewSet, titles: Sequence[Any]) -> list[Any]:
        if not data.joined:
            return outputs
        ids = pd.Index(data.row_ids, name="id")
        titles = titles or [self.get_feature_names_out()] * len(outputs)
        return [
            pd.DataFrame(output, ids, names) if np.ndim(output) == 2 else output
            for output, names in zip(outputs, titles, strict=True)
        ]

    def transform(self, views: Any, covariates: Any = None, groups: Any = None) -> Any:
        """Each view's own (rows, K) components; None in, None out. With ``columns``, one table
        comes out: that of ``shared``.

        Args:
            covariates: Needed if the fit had any, unless the table or ``obs`` holds them.
            groups: If the fit removed the groups' offsets, these spare it guessing each row's.
                No lag crosses from one to the next.
        """
        if self.columns is not None:
            return self.shared(views, covariates, groups)
        found = self._apply(self._fitted(), data := self._aligned(views, covariates, groups))
        for components in (view for view in found if view is not None):
            self._note_shift(components, data)
        return found

    def shared(self, views: Any, covariates: Any = None, groups: Any = None) -> np.ndarray:
        """(rows, K) the best estimate from the views given, weighed by their reliability."""
        data = self._aligned(views, covariates, groups)
        found = self._apply(lambda block: [self._predictor.shared(block)], data)[0]
        self._note_shift(found, data)
        return found

    def _note_shift(self, components: Any, data: ViewSet) -> None:
        """A stretch of a recording may well lie to one side."""
        means = known_mean(np.asarray(components))
        if len(data) >= _COHORT and not (data.rate or data.lags) and np.any(np.abs(means) > 1):
            k = int(np.abs(means).argmax())
            notify(
                f"These rows are shifted as a whole: component {k + 1} lies {means[k]:+.1f} "
                "deviations from the training rows. If that is a batch effect, fit to both cohorts "
                "with the cohort as a covariate"
            )

    def private(self, views: Any, covariates: Any = None, groups: Any = None) -> list[Any]:
        """For each view, (rows, R): its strongest components that no other view shares."""
        return self._private(self._aligned(views, covariates, groups))

    def _private(self, data: ViewSet) -> list[Any]:
        model = self._predictor

        def private(block: Any) -> list[Any]:
            pairs = enumerate(zip(self._parts, model(block), strict=True))
            return [
                z if z is None else private_components(parts, n, model, block, z)
                for n, (parts, z) in pairs
            ]

        titles = [
            [f"private_{r + 1}" for r in range(parts["axes"].shape[1])] for parts in self._parts
        ]
        return self._apply(private, data, titles)

    def linearize(self, views: Any) -> list[Any]:
        """Each view with its distortion removed, up to each channel's scale and offset."""
        data = without_lags(self._aligned(views, None, None, adjusts=False))
        return self._apply(self._predictor.linearize, data, self._predictor.record.channels)

    def remove(
        self,
        views: Any,
        components: Sequence[int],
        covariates: Any = None,
        groups: Any = None,
        above: float = 0,
    ) -> list[Any]:
        """Each view in its own units, as if these components, counted from 0, stayed at their
        medians. They are estimated from all the views given. If their channels are not those of
        the fit, in its order, the results are data frames that name them.

        Args:
            above: Remove a component only where it stands out by about this many robust
                deviations, as blinks do.
        """
        model, count = self._fitted(), self.n_components_
        chosen = sorted(set(np.ravel(components).tolist()), key=str)
        if not all(type(k) is int and 0 <= k < count for k in chosen):
            raise InputError(
                f"components must be whole numbers from 0 and below {count}, not {components!r}"
            )
        if self._removal is None:
            raise InputError("remove needs a fit with components, predictor=True and no depth")
        data = self._aligned(views, covariates, groups)
        own = self._apply(model, replace(data, joined=False))
        found = remove_components(self._removal, model, data.views, own, chosen, above)
        data = replace(data, joined=data.joined or data.rematched)
        return self._labelled(found, data, model.record.channels)

    def response_functions(self) -> list[pd.DataFrame | None]:
        """For each view with lags, or trials as rows, its ``weights_`` indexed by channel and lag:
        in seconds for a recording, and otherwise in rows. None for the other views."""
        model = self._fitted()
        if self.weights_ is None:
            raise InputError("This model mixes channels, so it has no response functions")
        return response_functions(model, self.weights_)

    def predict_view(
        self, views: Any, target: int | str, covariates: Any = None, groups: Any = None
    ) -> np.ndarray:
        """``(rows, *shape)`` the view ``target``, by number or name, from the others and in its own
        units. Its own entry in ``views`` may be None."""
        model = self._fitted()
        if (fit := self._prediction) is None:
            raise InputError("predict_view needs a fit with predictor=True")
        index, data = (
            view_number(target, model.record.names),
            self._aligned(views, covariates, groups),
        )
        titles = [model.record.channels[index]]
        return self._apply(lambda block: [predict_view(fit, model, block, index)], data, titles)[0]

    def _regressions(self, method: str) -> list[Arrays | None]:
        names, fit = self._fitted().record.names, self._prediction
        if fit is None or fit["routes"][0]["is_raw"]:
            raise InputError(f"{method} needs a fit of this release, with predictor=True")
        return [fit["routes"][0]["regressions"].get(index) for index in range(len(names))]

    @property
    def prediction_scores_(self) -> list[pd.Series]:
        """For each view, each linearized channel's held-out R² from the other views."""
        try:
            pairs = zip(self._regressions("prediction_scores_"), self.loadings_, strict=True)
        except InputError as error:
            raise AttributeError(str(error)) from None
        return [pd.Series(fit["scores"] if fit else np.nan, table.index) for fit, table in pairs]

    def impute(self, views: Any, covariates: Any = None, groups: Any = None) -> list[Any]:
        """Each view with its missing cells and rows filled in, from the rest of the row in all
        views. Observed cells stay as they are, and a view that is None is predicted whole."""
        regressions, fit, model = self._regressions("impute"), self._prediction, self._predictor
        assert fit is not None
        data = self._aligned(views, covariates, groups)
        if data.lags:
            raise InputError("impute takes no lags; predict_view gives such a view's windows")

        def impute(block: Any) -> list[Any]:
            return [predict_view(fit, model, block, n, True) for n in range(len(regressions))]

        data = replace(data, joined=data.joined or data.rematched)
        return self._apply(impute, data, model.record.channels)

    @property
    def outcome_score_(self) -> float:
        """The held-out balanced accuracy of ``predict_outcome`` or, for numbers, its R²."""
        if not (outcome := getattr(self, "_outcome", None)):
            raise AttributeError("outcome_score_ needs a fit with an outcome")
        return outcome["score"]

    def predict_outcome(self, views: Any, covariates: Any = None, groups: Any = None) -> Any:
        """(rows,) the classes or numbers of the fit's ``outcome``, from the views that are given.
        Every class is taken to be equally likely beforehand."""
        model = self._fitted()
        if (fit := self._outcome) is None:
            raise InputError("predict_outcome needs a fit with an outcome")
        data = self._aligned(views, covariates, groups)
        (found,) = self._apply(lambda block: [decide(fit, model, self._parts, block)], data)
        if fit["classes"] is not None:
            found = pd.Series(fit["classes"]).reindex(found).to_numpy()
        return pd.Series(found, pd.Index(data.row_ids, name="id")) if data.joined else found

    def score(self, views: Any, y: Any = None, covariates: Any = None, groups: Any = None) -> float:
        """The correlation between views, averaged over components and pairs; 0 if K is 0."""
        data = replace(self._aligned(views, covariates, groups), joined=False)
        components = [z for z in self._apply(self._predictor, data) if z is not None]
        if len(components) < 2:
            raise InputError("A score needs two or more views")
        correlations = component_correlations(torch.from_numpy(np.stack(components)))
        return float(correlations.mean().nan_to_num())

    def annotate(
        self,
        target: Any,
        views: Any = None,
        key: str = "nmca",
        modalities: Sequence[str | None] | None = None,
    ) -> None:
        """Put the results in the ``obsm`` and ``varm`` of a MuData, or of AnnData objects.

        ``obsm`` gets ``X_nmca`` (the shared estimate), ``X_nmca_own`` and ``X_nmca_private``;
        ``varm`` gets ``nmca_loadings`` and ``nmca_weights``.

        Args:
            views: What to apply the fit to, if that is not ``target`` itself.
            key: Takes the place of ``nmca`` in those names.
            modalities: For each view, the modality or feature type of ``target`` that gets its
                results: "" for a whole AnnData, or None. By default, as ``transform`` would match.
        """
        if not any(map(is_annotated, target if isinstance(target, list) else [target])):
            raise InputError("Results can be written only into AnnData and MuData objects")
        data = self._aligned(target if views is None else views, None, None)
        data = replace(data, joined=True)
        shared, *own = self._apply(lambda block: [*self._predictor.predict_views(block)], data)
        write_back(
            target,
            find_homes(target, self._predictor.record, modalities),
            self._predictor.record.names,
            {f"X_{key}": shared},
            {f"X_{key}_own": own, f"X_{key}_private": self._private(data)},
            {f"{key}_loadings": self.loadings_, f"{key}_weights": self.weights_},
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        self._fitted()
        return np.array(component_names(self.n_components_), dtype=object)
