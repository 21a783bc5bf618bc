"""A fit beside its data, and the numbers that describe them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import kurtosis
from sklearn.utils.validation import check_is_fitted

from nmca_lightning import __version__
from nmca_lightning._data.rows import paired_rows
from nmca_lightning._estimator import SharedComponents
from nmca_lightning._inspection.association import variance_explained_by
from nmca_lightning._inspection.loadings import flat_arrays
from nmca_lightning._numerics.columns import column_correlations
from nmca_lightning._numerics.threads import one_thread_each
from nmca_lightning._pipeline.fit import fit as run_fit
from nmca_lightning._pipeline.solved import LANDMARKS, Kernel
from nmca_lightning.datamodules import MNEViews, MultiviewDataModule
from nmca_lightning.errors import DataWarning, InputError
from nmca_lightning.evidence import theory_conditions
from nmca_lightning.evidence.origins import log_totals
from nmca_lightning.plots.layout import channel_label
from nmca_lightning.report.verdict import verdict
from nmca_lightning.views.gather import is_mne

_TOP_CHANNELS, _EXPLAINED_ROWS = 3, 20_000
# A channel is stable if its loading's whole interval lies beyond this or, in a sparse fit, if it
# is selected this often.
_STABLE_LOADING, _STABLE_FREQUENCY, _STABLE_CHANNELS = 0.2, 0.8, 5
_LIBRARIES = ("torch", "lightning", "numpy", "scipy", "scikit-learn")


def _plain(value: Any) -> Any:
    """``value`` as strict JSON holds it: NaN becomes None, and an object its description."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _by_view(table: pd.DataFrame | None, kind: str) -> dict[str, Any] | None:
    return None if table is None else table.T.to_dict(kind)


class Analysis:
    """What a report is made from.

    Args:
        fit: A fitted estimator, with its evidence.
        data: What it was fitted to: views, a table or a DataModule. ``MNEViews`` adds topomaps
            and the comparison with EOG and ECG channels.
        settings: What reproduces the fit; by default the estimator's arguments.
        notes: Messages about the data, such as which rows were left out.
        groups, covariates: As given to the fit, if ``data`` does not carry them.

    Attributes:
        components: (rows, K) the shared estimate of every row that has a view.
        rows: The rows that have two views or more, every covariate and every lag.
    """

    def __init__(
        self,
        fit: SharedComponents,
        data: Any,
        settings: Mapping[str, Any] | None = None,
        notes: Sequence[str] = (),
        groups: Any = None,
        covariates: Any = None,
    ) -> None:
        check_is_fitted(fit)
        if fit.evidence_ is None:
            raise InputError("A report needs held-out figures; fit with assess=True")
        self.fit, self.evidence, self.notes = fit, fit.evidence_, list(notes)
        self.settings = dict(fit.get_params(deep=False) if settings is None else settings)
        data = MNEViews(data) if is_mne(data) else data
        self.recordings = data.recordings if isinstance(data, MNEViews) else None
        data = data.data if isinstance(data, MultiviewDataModule) else data
        self.data = fit.paired(data, groups, covariates)
        self.rows = paired_rows(self.data, quiet=True)
        self.components = fit.shared(self.data)

    def _strongest(self, k: int) -> dict[str, list[str]]:
        tops = [
            table.iloc[:, k].abs().nlargest(_TOP_CHANNELS).index for table in self.fit.loadings_
        ]
        return {
            name: [*map(channel_label, top)]
            for name, top in zip(self.data.names, tops, strict=True)
        }

    @cached_property
    def channels(self) -> pd.DataFrame | None:
        """``SharedComponents.intervals``; None without components, or if they cannot be had."""
        try:
            return self.fit.intervals(self.data) if self.fit.n_components_ else None
        except InputError as error:
            self.notes.append(f"The loadings have no intervals. {error}")
            return None

    def _stable(self, component: str) -> dict[str, dict[str, Any]] | None:
        """For each view, how many channels are stable in a component, and the surest of them."""
        if (table := self.channels) is None:
            return None
        table = table[table["component"] == component]
        least = np.maximum(table["loading_low"], -table["loading_high"])
        is_stable = least > _STABLE_LOADING
        if "frequency" in table:
            is_stable = (table["frequency"] >= _STABLE_FREQUENCY) & (table["weight"] != 0)
        table = table.loc[least[is_stable].sort_values(ascending=False).index]
        table = table.assign(channel=table["channel"].map(channel_label))
        shown = table.filter(regex="channel|loading|frequency")
        return {
            name: {"count": len(own), "top": own[:_STABLE_CHANNELS].to_dict("records")}
            for name in self.data.names
            for own in [shown[table["view"] == name]]
        }

    def _explained_by_totals(self) -> dict[str, np.ndarray]:
        """For each view of counts, the share of each component that its rows' totals explain."""
        rows, found = self.rows.quick(), {}
        for name, view in zip(self.data.names, flat_arrays(rows.take().views), strict=True):
            if self.fit.n_components_ and (totals := log_totals(view)) is not None:
                found[name] = variance_explained_by(totals[:, 0], self.components[rows.index])
        return found

    def _explained(self) -> dict[str, np.ndarray]:
        """The share of each component that each label, group and covariate explains."""
        data, rows = self.data, self.rows.sample(_EXPLAINED_ROWS)
        groups = None if data.group_noun == "block of time" else data.groups
        given = {"labels": data.labels, "groups": groups, **data.covariates}
        return {
            name: variance_explained_by(
                values[rows.index], self.components[rows.index], name == "groups"
            )
            for name, values in given.items()
            if values is not None and self.fit.n_components_
        }

    def _kernel(self) -> dict[str, np.ndarray] | None:
        """The held-out figures of a small kernel CCA, if the model reads each channel apart."""
        fit, rival = self.fit, Kernel(n_landmarks=LANDMARKS // 2, bandwidth=1)
        if not 0 < fit.n_components_ < rival.n_landmarks or fit.weights_ is None or self.data.lags:
            return None
        try:
            # The fit has already said what there is to say of the data.
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                found = run_fit(rival, self.rows.quick(), fit.n_components_, fit.cv, tests=True)
        except InputError:
            return None
        assert found.assessment is not None
        evidence = found.assessment.evidence
        return {"correlations": evidence.correlations, "intervals": evidence.intervals}

    def _outcome(self) -> dict[str, Any] | None:
        if (fit := self.fit._outcome) is None:
            return None
        views = {
            name: {
                "score": score,
                "channels": [[channel_label(table.index[c]), share] for c, share in channels],
            }
            for name, score, channels, table in zip(
                self.data.names,
                fit["view_scores"],
                fit["channels"],
                self.fit.loadings_,
                strict=True,
            )
        }
        measure = "balanced accuracy" if fit["classes"] else "R²"
        chance = 1 / len(fit["classes"]) if fit["classes"] else 0
        return {"measure": measure, "score": fit["score"], "chance": chance, "views": views}

    def _monitors(self) -> dict[str, np.ndarray]:
        channels = {} if self.recordings is None else self.recordings.monitors
        return {
            name: column_correlations(values[:, None], self.components)[0]
            for name, values in channels.items()
        }

    @cached_property
    @one_thread_each()
    def summary(self) -> dict[str, Any]:
        """Plain values, as ``summary.json`` holds them."""
        fit, count, widths = self.fit, self.fit.n_components_, self.fit.model_.widths
        conditions = theory_conditions(widths, count, self.rows.count) if count else []
        isa = None
        if fit.isa_ is not None:
            isa = {
                "groups": fit.groups_,
                "dependence": fit.isa_.dependence_,
                "gaussian": fit.isa_.gaussian_,
                "identifiable": fit.isa_.identifiable_,
                "stability": fit.isa_.stability_,
                "unsure": fit.isa_.unsure_,
            }
        numbers = _plain(
            {
                "n_rows": len(self.data),
                "n_paired_rows": self.rows.count,
                "n_components": count,
                "correlations": fit.correlations_,
                "p_values": fit.p_values_,
                "model": getattr(fit.model, "__name__", fit.model),
                "views": dict(zip(self.data.names, widths, strict=True)),
                "evidence": {"verdict": self.evidence.verdict, **asdict(self.evidence)},
                "theory": [asdict(condition) for condition in conditions],
                "isa": isa,
                "strongest_channels": [self._strongest(k) for k in range(count)],
                "stable_channels": [self._stable(name) for name in fit.get_feature_names_out()],
                "variance_explained": _by_view(fit.variance_explained_, "list"),
                "view_correlations": _by_view(fit.view_correlations_, "list"),
                "lags": {
                    n: own for n, own in zip(self.data.names, self.data.lags, strict=False) if own
                },
                "variance_split": _by_view(fit.variance_split_, "dict"),
                "explained_by_totals": self._explained_by_totals(),
                "depth": [
                    n
                    for n, own in zip(self.data.names, fit.model_.record.depths, strict=False)
                    if own
                ],
                "eog_ecg": self._monitors(),
                "shared_by": None
                if fit.shared_by_ is None
                else [[*fit.shared_by_.index[own]] for own in fit.shared_by_.to_numpy().T],
                "covariates": sorted(self.data.covariates),
                "centres_groups": fit.model_.record.centres_groups,
                "explained_by": self._explained(),
                "curves": fit.curves_,
                "outcome": self._outcome(),
                "kurtosis": kurtosis(self.components, nan_policy="omit") if count else [],
                "kernel": self._kernel(),
                "caveats": self.data.caveats,
                "notes": self.notes,
                "settings": self.settings,
                "versions": {"nmca-lightning": __version__} | {n: version(n) for n in _LIBRARIES},
            }
        )
        return {"verdict": verdict(numbers), **numbers}
