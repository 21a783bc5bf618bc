"""The estimator's settings, its fit, and its files."""

from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from nmca_lightning._data.lags import Lags, with_lags
from nmca_lightning._data.rows import Rows, in_float64, paired_rows
from nmca_lightning._data.viewset import ViewSet, component_names
from nmca_lightning._design.search import CV
from nmca_lightning._estimator.applying import FittedComponents, as_data
from nmca_lightning._estimator.saving import load_fit, save_fit
from nmca_lightning._inspection.outcome import fit_outcome
from nmca_lightning._inspection.prediction import fit_prediction
from nmca_lightning._inspection.removal import fit_removal
from nmca_lightning._inspection.resampling import resample_channels
from nmca_lightning._inspection.variance import Decomposition
from nmca_lightning._notices import some
from nmca_lightning._numerics.threads import one_thread_each
from nmca_lightning._pipeline.fit import Fit, fit
from nmca_lightning._pipeline.learner import Learner, checked_count
from nmca_lightning._pipeline.solved import SOLVERS, Linear, Solver, Spline
from nmca_lightning._predictor.predictor import Predictor
from nmca_lightning._predictor.record import training_ranges
from nmca_lightning.errors import InputError, explaining_memory
from nmca_lightning.isa.estimator import ISA
from nmca_lightning.progress import Progress
from nmca_lightning.solvers.sparse import NSelected
from nmca_lightning.views.gather import pair_views

if TYPE_CHECKING:
    from nmca_lightning.models import MultiviewModel

_ISA_ROWS = 100_000
_FITTED = ("_module", "_outcome", "_prediction")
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
def _unmix(model: Predictor, rows: Rows, isa: ISA) -> ISA:
    """Fit ``isa`` to the model's shared estimate, and make its unmixing part of the model."""
    # No shared component counts as sensor noise, and unbroken runs keep the rows' time structure.
    isa.set_params(n_components=isa.n_components or model.n_components)
    runs = [run[: _ISA_ROWS // 100] for run in np.array_split(np.sort(rows.index), 100)]
    isa.fit(rows.at(np.concatenate(runs)).collect(lambda x: model.shared(in_float64(x))).numpy())
    if len(isa.components_) != model.n_components:
        raise InputError(
            f"ISA must keep all {model.n_components} shared components, but kept "
            f"{len(isa.components_)}; lower the n_components of SharedComponents instead"
        )
    weights = torch.from_numpy(isa.components_.T.copy())
    model.unmixing.set(weights=weights, offsets=torch.from_numpy(isa.mean_) @ weights)
    model.record.groups = [[int(member) for member in group] for group in isa.groups_]
    return isa


def _checked_device(name: str) -> torch.device:
    n_gpus = 0 if name == "cpu" else torch.cuda.device_count()
    usable = ["cpu", *["cuda"][:n_gpus], *(f"cuda:{index}" for index in range(n_gpus))]
    if str(name) not in usable:
        raise InputError(f"device must be one of {some(usable)} on this machine, not {name!r}")
    return torch.device(name)


class SharedComponents(FittedComponents):
    """Finds the components that two or more views share.

    Views are a list of (rows, channels) arrays or data frames in their own units, what
    ``read_views`` returns, AnnData objects or a MuData. With ``columns`` they are one table.

    Args:
        n_components: K, or ``"auto"`` for as many as hold on held-out rows, which may be none.
            By default half the narrowest view's width, and at most 10.
        model: "spline", "nmca", "dcca", "dccae", "dgcca", "dcca-ey", "infonce", "vicreg", "cca",
            "kcca", "pca", an installed model's name, or a class of your own. "auto" is "spline" or
            "kcca", whichever held-out rows prefer.
        random_state: Fixes a trained model's validation rows, weights and batches. Solved models
            use no randomness.
        model_options: Further arguments of the model's class, such as ``{"encoder": "mlp"}``.
        trainer_options: Arguments of a trained model's Trainer, such as ``{"max_steps": 500}``.
        isa: True, or an ``ISA`` with its settings, unmixes the components into independent groups.
        assess: Test the components on held-out rows. That takes an extra fit or, above 20,000 rows,
            some rows that the curves or networks do without. ``"auto"`` always does.
        progress: Show the progress of work that takes over two seconds.
        predictor: Fit what ``predict_view`` and ``remove`` need. It takes seconds on thousands of
            channels.
        cv: States the design: "independent", "time", a number of folds, or a scikit-learn splitter.
            By default it is found from the groups and the order of the rows.
        n_selected: How many channels have a weight in each component, or ``"auto"``: for all views
            or for each. By default all do.
        depth: Remove depth of sequencing: True for all views, a list for each, or views' names.
        columns: For each view, its columns in one table: names, positions, a slice or a mask.
        lags: For each view, the rows by which it enters delayed: None, whole numbers such as
            range(25), or a span such as "0..24" or, for a recording, "-0.1..0.4s".
        device: Where the model is solved or trained, such as "cuda". It then predicts on the CPU.

    Attributes:
        model_: The fitted LightningModule.
        n_components_: The number of components, K.
        correlations_, p_values_: (K,) measured on rows that were held out of a refit. They
            describe the directions in falling order of correlation, so those before ISA;
            ``evidence_.unmixed`` has the correlations after it. Without ``assess`` the p-values
            are NaN, and the correlations come from rows that chose the model's settings.
        evidence_: The verdict, intervals, cautions and more; None without ``assess``.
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
        model: "str | type[MultiviewModel]" = "spline",
        random_state: Any = None,
        model_options: dict[str, Any] | None = None,
        trainer_options: dict[str, Any] | None = None,
        isa: bool | ISA = False,
        assess: bool = True,
        progress: bool = True,
        predictor: bool = True,
        cv: CV = None,
        n_selected: NSelected = None,
        depth: bool | str | list[bool] | list[str] = False,
        columns: Any = None,
        lags: Lags = None,
        device: str = "cpu",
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
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        # A search reads the tags of an unfitted copy before it splits its input.
        if self.columns is None and not self.__sklearn_is_fitted__():
            raise _NeedsColumns(f"This SharedComponents is not fitted. {_NEEDS_COLUMNS}")
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def set_output(self, *, transform: Any = None) -> Self:
        if self.columns is None and transform not in (None, "default"):
            raise InputError(_NEEDS_COLUMNS)
        return super().set_output(transform=transform)

    def _learner(self, seed: int) -> Learner:
        options = dict(self.model_options or {})
        options |= {} if self.n_selected is None else {"n_selected": self.n_selected}
        if self.n_selected is not None and self.model not in ("spline", "cca"):
            raise InputError(f"n_selected needs the model 'spline' or 'cca', not {self.model!r}")
        if self.model == "auto" or (self.model in SOLVERS and not self.trainer_options):
            solver = SOLVERS[str(self.model)]
            if unknown := sorted(options.keys() - {field.name for field in fields(solver)}):
                raise InputError(f"The model {self.model!r} has no option {some(unknown)}")
            return solver(**options)
        # Lightning takes seconds to import, and a solved model does without it.
        from nmca_lightning.models.catalog import model_class
        from nmca_lightning.training.learner import ModuleLearner

        device = _checked_device(self.device)
        place = (
            {"accelerator": "cuda", "devices": [device.index or 0]} if device.type == "cuda" else {}
        )
        trainer = place | (self.trainer_options or {})
        return ModuleLearner(model_class(self.model), seed, options, trainer)

    def fit(
        self,
        views: Any,
        y: Any = None,
        groups: Any = None,
        covariates: Any = None,
        outcome: Any = None,
    ) -> Self:
        """Fit to ``views``.

        Args:
            groups: (rows,) each row's subject or trial. Rows of one group are held out together.
            covariates: A data frame or array of what is to be removed, such as age and site.
                Either may also name columns of the table, or of ``obs``.
            outcome: (rows,) classes or numbers for ``predict_outcome``; some may be missing. The
                components and their p-values never see it.
        """
        if y is not None and self.columns is None:
            raise InputError("A fit takes no y. Pass it by name, as groups=... or outcome=...")
        if isinstance(self.n_components, str) and self.n_components != "auto":
            raise InputError(
                f"n_components must be a positive whole number or 'auto', not {self.n_components!r}"
            )
        if not isinstance(self.isa, bool | ISA):
            raise InputError(f"isa must be True, False or an ISA, not {self.isa!r}")
        if self.columns is None:
            # A list of views' components must escape scikit-learn's global choice of output.
            self.set_output(transform="default")
        for name in [name for name in vars(self) if name.endswith("_") or name in _FITTED]:
            delattr(self, name)
        # scikit-learn's own parts, which the fit uses, must give arrays too.
        with (
            Progress("Fitting", self.progress),
            explaining_memory(),
            config_context(transform_output="default"),
            one_thread_each() if self.model in SOLVERS else nullcontext(),
        ):
            data = self.paired(views, groups, covariates, is_fit=True, labels=outcome)
            if outcome is None:
                self._fit(data, None)
            else:
                self._fit(replace(data, labels=None), data.labels)
        return self

    def fit_transform(
        self,
        views: Any,
        y: Any = None,
        groups: Any = None,
        covariates: Any = None,
        outcome: Any = None,
    ) -> Any:
        return self.fit(views, y, groups, covariates, outcome).transform(views, covariates, groups)

    def paired(
        self,
        views: Any,
        groups: Any = None,
        covariates: Any = None,
        is_fit: bool = False,
        labels: Any = None,
    ) -> ViewSet:
        """The checked and joined training data, from the arguments of ``fit``."""
        views = as_data(views)
        lags = views.lags if self.lags is None and isinstance(views, ViewSet) else self.lags
        views, groups, covariates = self._unpack(views, groups, covariates, is_fit)
        data = pair_views(views, labels=labels, groups=groups, min_views=1, covariates=covariates)
        data = with_lags(data, lags)
        return replace(data, depth=_depths(self.depth, data.names))

    def _fit(self, data: ViewSet, outcome: np.ndarray | None) -> None:
        widths = [int(np.prod(shape)) for shape in data.shapes]
        wanted = self.n_components
        wanted = (
            wanted
            if wanted == "auto"
            else checked_count(
                wanted, dict(enumerate(widths)) if wanted is None else {}, len(widths)
            )
        )
        is_solved = self.model in SOLVERS
        seed = 0 if is_solved else int(check_random_state(self.random_state).randint(2**31 - 1))
        learner, device = self._learner(seed), _checked_device(self.device)
        with device if device.type != "cpu" and isinstance(learner, Solver) else nullcontext():
            found = fit(learner, paired_rows(data), wanted, self.cv, self.assess)
        model, rows, count = found.model, found.rows, found.n_components
        if device.type != "cpu":
            model.cpu().tabulate(None)
        self._predictor, self._had_groups, self.n_components_ = (
            model,
            data.groups is not None,
            count,
        )
        self._solver = learner.of(model) if isinstance(learner, Solver) else None
        if self._solver is None:
            self._module = vars(learner)["module"]
            # The range of the training rows takes in those that validated the model.
            model.record.ranges = training_ranges(rows, model.shapes)
        else:
            model.record.remember(rows)
        self.isa_ = None
        if self.isa is not False and count:
            self.isa_ = _unmix(
                model, rows, ISA(random_state=seed) if self.isa is True else clone(self.isa)
            )
        model.record.n_found = count
        self.groups_, self.curves_ = model.record.groups, model.record.curves
        if self.columns is None:
            self.n_features_in_ = widths
            if all(data.channels):
                self.feature_names_in_ = [np.array(names, dtype=object) for names in data.channels]
        self._describe(found)
        self._outcome = None if outcome is None else fit_outcome(model, self._parts, rows, outcome)
        self._prediction = fit_prediction(model, rows) if self.predictor else None
        model.tabulate(None)

    def _decomposition(self, rows: Rows) -> Decomposition:
        members = np.ones((len(rows.data.views), self.n_components_), bool)
        if self.shared_by_ is not None and self.isa_ is None:
            members = self.shared_by_.to_numpy(bool)
        return Decomposition(self._predictor, rows, members)

    def _describe(self, found: Fit) -> None:
        model, count, tested = found.model, found.n_components, found.assessment
        names, titles = found.rows.data.names, component_names(count)
        self.evidence_, self.shared_by_ = None if tested is None else tested.evidence, None
        self.correlations_ = np.array(model.record.held_out or [np.nan] * count)
        self.p_values_ = np.full(count, np.nan)
        if tested is not None:
            self.correlations_, self.p_values_ = (
                tested.evidence.correlations[:count],
                tested.evidence.p_values[:count],
            )
            self.shared_by_ = (
                None if tested.members is None else pd.DataFrame(tested.members, names, titles)
            )
        whole = self._decomposition(found.rows)
        self.loadings_, self.weights_, self._parts = whole.loadings(), whole.weights(), whole.parts
        can_remove = self.predictor and count and not any(model.record.depths)
        self._removal = fit_removal(model, found.rows, whole.members) if can_remove else None
        self.variance_explained_ = self.variance_split_ = self.view_correlations_ = None
        if tested is None or (candidates := tested.candidates) is None:
            return
        held = candidates.held
        unmixed = held.components[..., :0]
        if tested.matched is not None:
            unmixed = tested.matched @ model.unmixing["weights"].numpy()
        if self.isa_ is not None:
            correlations = np.array([test.correlations[0] for test in held.each(unmixed)])
            self.evidence_ = replace(tested.evidence, unmixed=correlations)
        rows = found.rows.at(np.concatenate([test.index for _, test in candidates.folds]))
        shares, private, each = whole.held_out_shares(rows, unmixed, held.strata, self.weights_)
        self.variance_explained_ = pd.DataFrame(shares, names, titles)
        self.view_correlations_ = pd.DataFrame(each, names, titles)
        split = {"shared": shares.sum(axis=1), "private": private}
        self.variance_split_ = pd.DataFrame(split | {"rest": 1 - sum(split.values())}, names)

    def intervals(self, views: Any, groups: Any = None, covariates: Any = None) -> pd.DataFrame:
        """Resample the training data, which is given as it was to ``fit``.

        Returns:
            A row for each view, channel and component: the ``loading`` and ``weight``, the
            ``_low`` and ``_high`` end of each one's 95% interval and, with ``n_selected``, the
            ``frequency`` with which the channel is selected.
        """
        model = self._fitted()
        if not self.n_components_:
            raise InputError("This fit found no component, so there is nothing to resample")
        data = self.paired(views, groups, covariates)
        model.record.check_views(data)
        if self._had_groups and data.groups is None:
            raise InputError("The fit had groups, so its intervals need them too")
        with Progress("Resampling", self.progress), one_thread_each():
            whole = self._decomposition(paired_rows(data).with_design(self.cv))
            refits = isinstance(self._solver, Linear | Spline)
            return resample_channels(whole, self.loadings_, self.weights_, refits)

    def save(self, path: str | Path) -> None:
        """Write the whole fit as a checkpoint, which ``load`` and ``nmca predict`` also read."""
        save_fit(self, path)

    @classmethod
    def load(cls, path: str | Path, model: Any = None, **arguments: Any) -> Self:
        """The fit that ``save`` wrote. Nothing that the file names is run.

        Args:
            model, arguments: A model's class or an encoder of your own must be passed again.
        """
        load_fit(loaded := cls(), path, model, arguments)
        return loaded.set_output(transform="default" if loaded.columns is None else None)
