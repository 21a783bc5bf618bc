"""The estimator's settings, its fit, and its files."""

from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from nmca_lightning._data.lags import Lags, with_lags
from nmca_lightning._data.memory import remembering
from nmca_lightning._data.rows import Rows, in_float64, paired_rows
from nmca_lightning._data.splits import codes
from nmca_lightning._data.viewset import ViewSet, component_names
from nmca_lightning._estimator.applying import FittedComponents
from nmca_lightning._estimator.storage import decode, encode
from nmca_lightning._inspection.prediction import ViewPredictor
from nmca_lightning._inspection.removal import Removal
from nmca_lightning._inspection.resampling import resample_channels
from nmca_lightning._inspection.variance import Decomposition, correlations_with_rest
from nmca_lightning._notices import some
from nmca_lightning._predictor.record import training_ranges
from nmca_lightning.errors import InputError
from nmca_lightning.evidence.assessment import as_final, gather_evidence
from nmca_lightning.evidence.candidates import Candidates, has_cca_heads
from nmca_lightning.evidence.design import find_design
from nmca_lightning.evidence.fitter import Fitter
from nmca_lightning.evidence.members import find_members
from nmca_lightning.evidence.result import LEVEL
from nmca_lightning.evidence.selection import select
from nmca_lightning.isa.estimator import ISA
from nmca_lightning.models import checkpoints
from nmca_lightning.models.base import MultiviewModel
from nmca_lightning.models.catalog import model_class, saved_class
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.sparse import NSelected
from nmca_lightning.views.gather import pair_views, with_times

_ISA_ROWS = 100_000
# Rows in time order are resampled in so many unbroken stretches.
_STRETCHES = 20
_NEEDS_COLUMNS = (
    "scikit-learn's tools take one table, and would split a list of views as if they were rows. "
    "Put the views side by side, and give SharedComponents(columns=[...])"
)


class _NeedsColumns(InputError, NotFittedError):
    """Also what ``check_is_fitted`` must raise, as it asks for the tags too."""


def _depths(depth: Any, names: list[str]) -> tuple[bool, ...]:
    given = [depth] * len(names) if isinstance(depth, bool) else depth
    given = [given] if isinstance(given, str) else list(given)
    if len(given) == len(names) and all(isinstance(own, bool) for own in given):
        return tuple(given)
    if not all(own in names for own in given):
        raise InputError(
            f"depth must be true or false, for all views or for each, or names of views "
            f"({some(names)}), not {depth!r}"
        )
    return tuple(name in given for name in names)


@torch.no_grad()
def _unmix(model: MultiviewModel, rows: Rows, isa: ISA) -> ISA:
    """Fit ``isa`` to the model's shared estimate, and make its unmixing part of the model."""
    # No shared component counts as sensor noise, and unbroken runs keep the rows' time structure.
    isa.set_params(n_components=isa.n_components or model.n_components)
    runs = [run[: _ISA_ROWS // 100] for run in np.array_split(rows.index, 100)]
    sample = Rows(rows.data, np.concatenate(runs))
    isa.fit(sample.collect(lambda views: model.shared(in_float64(views))).numpy())
    if len(isa.components_) != model.n_components:
        raise InputError(
            f"ISA must keep all {model.n_components} shared components, but kept "
            f"{len(isa.components_)}; lower the n_components of SharedComponents instead"
        )
    weights = torch.from_numpy(isa.components_.T.copy())
    model.predictor.unmixing.set(weights=weights, offsets=torch.from_numpy(isa.mean_) @ weights)
    model.record.groups = [[int(member) for member in group] for group in isa.groups_]
    return isa


class SharedComponents(FittedComponents):
    """Finds the components that two or more views share.

    Views are a list of (rows, channels) arrays or data frames in their own units, what
    ``read_views`` returns, AnnData objects or a MuData. With ``columns`` they are one table.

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
        predictor: Fit what ``predict_view`` and ``remove`` need. It takes seconds on thousands of
            channels.
        cv: A scikit-learn splitter that states the design. By default it is found from the groups
            and the order of the rows.
        n_selected: How many channels have a weight in each component, or ``"auto"``: for all views
            or for each. By default all do.
        depth: Remove depth of sequencing: True for all views, a list for each, or views' names.
        columns: For each view, its columns in one table: names, positions, a slice or a mask.
        lags: For each view, the rows by which it enters delayed: None, whole numbers such as
            range(25), or a span such as "0..24" or, for a recording, "-0.1..0.4s".

    Attributes:
        model_: The fitted LightningModule.
        n_components_: The number of components, K.
        correlations_, p_values_: (K,) measured on rows that were held out of a refit. They
            describe the directions in falling order of correlation, so those before ISA;
            ``evidence_.unmixed`` has the correlations after it. Without ``assess`` the p-values
            are NaN, and the correlations come from rows that chose the model's settings.
        evidence_: An ``Evidence`` with intervals, cautions and more; None without ``assess``.
        shared_by_: (views, K) frame, True where a view shares a component; None without ``assess``.
        curves_: For each view of a model with curves, which kind was chosen and why.
        isa_, groups_: The fitted ISA and its lists of component numbers, or None.
        variance_explained_: (views, K) frame of each component's share of each linearized view, on
            held-out rows; None without ``assess``.
        variance_split_: Likewise the shares of each view that are shared, private and the rest.
        view_correlations_: Likewise (views, K) each view's correlation with the mean of the other
            views that share the component, as when the views are subjects.
        loadings_: For each view, a (channels, K) frame of correlations with its own components.
        weights_: Likewise the filters that give those components from standardised, linearized
            channels; None if the model mixes channels.
        n_features_in_: Each view's width or, with ``columns``, the table's.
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
        n_selected: NSelected = None,
        depth: bool | str | list[bool] | list[str] = False,
        columns: Any = None,
        lags: Lags = None,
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
        self.n_selected = n_selected
        self.depth = depth
        self.columns = columns
        self.lags = lags

    def __sklearn_tags__(self) -> Tags:
        # A search reads the tags of an unfitted copy before it splits its input.
        if self.columns is None and not hasattr(self, "model_"):
            raise _NeedsColumns(f"This SharedComponents is not fitted. {_NEEDS_COLUMNS}")
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def set_output(self, *, transform: Any = None) -> Self:
        if self.columns is None and transform not in (None, "default"):
            raise InputError(_NEEDS_COLUMNS)
        return super().set_output(transform=transform)

    def _fitter(self) -> Fitter:
        kind, options = model_class(self.model), dict(self.model_options or {})
        if self.n_selected is not None:
            if "n_selected" not in signature(kind).parameters:
                raise InputError(
                    f"n_selected needs the model 'spline' or 'cca', not {self.model!r}"
                )
            options["n_selected"] = self.n_selected
        fitter = Fitter(kind, 0, options, self.trainer_options or {})
        if fitter.kind.is_solved:
            return fitter
        return replace(fitter, seed=int(check_random_state(self.random_state).randint(2**31 - 1)))

    def fit(self, views: Any, y: Any = None, groups: Any = None, covariates: Any = None) -> Self:
        """Fit to ``views``.

        Args:
            groups: (rows,) each row's subject or trial. Rows of one group are held out together.
            covariates: A data frame or array of what is to be removed, such as age and site.
                Either may also name columns of the table, or of ``obs``.
        """
        if y is not None and self.columns is None:
            raise InputError("A fit takes no y. Pass subjects or trials by name, as groups=...")
        if isinstance(self.n_components, str) and self.n_components != "auto":
            raise InputError(
                f"n_components must be a positive whole number or 'auto', not {self.n_components!r}"
            )
        if not isinstance(self.isa, bool | ISA):
            raise InputError(f"isa must be True, False or an ISA, not {self.isa!r}")
        if self.columns is None:
            # A list of views' components must escape scikit-learn's global choice of output.
            self.set_output(transform="default")
        with Progress("Fitting", self.progress), remembering():
            self._fit(self._fitter(), self.paired(views, groups, covariates, is_fit=True))
        return self

    def fit_transform(
        self, views: Any, y: Any = None, groups: Any = None, covariates: Any = None
    ) -> Any:
        return self.fit(views, y, groups, covariates).transform(views, covariates, groups)

    def paired(
        self, views: Any, groups: Any = None, covariates: Any = None, is_fit: bool = False
    ) -> ViewSet:
        """The checked and joined training data, from the arguments of ``fit``."""
        lags = views.lags if self.lags is None and isinstance(views, ViewSet) else self.lags
        views, groups, covariates = self._unpack(views, groups, covariates, is_fit)
        data = pair_views(views, groups=groups, min_views=1, covariates=covariates)
        data = with_lags(with_times(data, views), lags)
        return replace(data, depth=_depths(self.depth, data.names))

    def _fit(self, fitter: Fitter, data: ViewSet) -> None:
        rows, design = find_design(paired_rows(data), self.cv)
        self.shared_by_, candidates, matched = None, None, None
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
        if candidates and count:
            matched = as_final(model, candidates, count)
        evidence = gather_evidence(selection, rows, design.serial, matched) if selection else None
        self.model_, self.n_components_, self.evidence_ = model, count, evidence
        self.isa_ = unmixer
        self.groups_, self.curves_ = model.record.groups, model.record.curves
        if evidence is None:
            self.correlations_ = np.array(model.record.held_out or [np.nan] * count)
            self.p_values_ = np.full(count, np.nan)
        else:
            self.correlations_ = evidence.correlations[:count]
            self.p_values_ = evidence.p_values[:count]
        model.record.n_found = count
        if not fitter.kind.is_solved:
            # Its validation rows are not new samples.
            model.record.ranges = training_ranges(rows, model.view_shapes)
        self._grouped = data.groups is not None
        self._inspect(rows, candidates, matched)
        self._predictor = ViewPredictor(model, rows) if self.predictor else None
        if self.columns is None:
            self.n_features_in_ = model.widths
            self.__dict__.pop("feature_names_in_", None)
            if all(data.channels):
                self.feature_names_in_ = [np.array(own, dtype=object) for own in data.channels]

    def _decomposition(self, rows: Rows) -> Decomposition:
        members = np.ones((len(rows.data.views), self.n_components_), bool)
        if self.shared_by_ is not None and self.isa_ is None:
            members = self.shared_by_.to_numpy(bool)
        return Decomposition(self.model_.predictor, rows, members)

    def _inspect(self, rows: Rows, candidates: Candidates | None, matched: Any) -> None:
        whole = self._decomposition(rows)
        self.loadings_, self.weights_, self._parts = whole.loadings(), whole.weights(), whole.parts
        self._removal = None
        if self.predictor and self.n_components_ and not any(self.model_.record.depths):
            self._removal = Removal(self.model_.predictor, rows, whole.members)
        self.variance_explained_ = self.variance_split_ = self.view_correlations_ = None
        if candidates is None:
            return
        (shares, each), plan = np.zeros((2, *whole.members.shape)), candidates.plan
        if self.n_components_:
            if (n_candidates := candidates.held.shape[2]) > self.n_components_:
                # A fit to fewer rows may rank one of the final components lower.
                matched = as_final(self.model_, candidates, n_candidates)
            unmixed = matched @ self.model_.predictor.unmixing["weights"].numpy()
            folds = [held for _, held in plan.folds]
            shares = whole.variance_explained(folds, unmixed, plan.strata, self.weights_)
            each = correlations_with_rest(unmixed, whole.members, plan.strata)
        names, shared = rows.data.names, shares.sum(axis=1)
        private = whole.private_shares.clip(max=1 - shared)
        self.variance_explained_ = pd.DataFrame(shares, names, self.get_feature_names_out())
        self.view_correlations_ = pd.DataFrame(each, names, self.get_feature_names_out())
        self.variance_split_ = pd.DataFrame(
            {"shared": shared, "private": private, "rest": 1 - shared - private}, names
        )

    def intervals(self, views: Any, groups: Any = None, covariates: Any = None) -> pd.DataFrame:
        """Resample the training data, which is given as it was to ``fit``.

        Returns:
            A row for each view, channel and component: the ``loading`` and ``weight``, the
            ``_low`` and ``_high`` end of each one's 95% interval and, with ``n_selected``, the
            ``frequency`` with which the channel is selected.
        """
        model = self._model()
        if not self.n_components_:
            raise InputError("This fit found no component, so there is nothing to resample")
        data = self.paired(views, groups, covariates)
        model.record.check_views(data)
        if self._grouped and data.groups is None:
            raise InputError("The fit had groups, so its intervals need them too")
        with Progress("Resampling", self.progress):
            _, design = find_design(paired_rows(data), self.cv)
            whole, units = self._decomposition(design.rows), np.arange(design.rows.count)
            if design.units is not None:
                units = design.units
            elif design.serial:
                units = units * _STRETCHES // len(units)
            sampled = np.isin(design.rows.index, whole.rows.index)
            tables, refits = (self.loadings_, self.weights_), has_cca_heads(type(model))
            return resample_channels(whole, *tables, codes(units[sampled]), refits)

    def save(self, path: str | Path) -> None:
        """Write the whole fit as a checkpoint, which ``load`` and ``nmca predict`` also read."""
        model = self._model()
        state = {name: own for name, own in vars(self).items() if name != "model_"}
        state["model"] = self.model if isinstance(self.model, str) else None
        checkpoints.save(model, path, estimator=encode(state))

    @classmethod
    def load(cls, path: str | Path, model: Any = None, **arguments: Any) -> Self:
        """The fit that ``save`` wrote. Nothing that the file names is run.

        Args:
            model, arguments: A model's class or an encoder of your own must be passed again.
        """
        checkpoint, fit = checkpoints.read_checkpoint(path), cls()
        if "estimator" not in checkpoint:
            raise InputError(f"{path} holds only a model; read it with nmca_lightning.load")
        kind = saved_class(checkpoint) if model is None else model_class(model)
        fitted = checkpoints.rebuild(kind, checkpoint, arguments)
        try:
            fit.__dict__.update(decode(checkpoint["estimator"], fitted.predictor), model_=fitted)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error!r}") from error
        fit.model = fit.model or kind
        return fit
