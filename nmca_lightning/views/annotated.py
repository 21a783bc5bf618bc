"""AnnData and MuData objects as views. They are known by their attributes, and never imported."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._data.viewset import Home
from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.covariates import covariate_values
from nmca_lightning.views.names import names_subjects
from nmca_lightning.views.view import View


def is_annotated(given: Any) -> bool:
    return not isinstance(given, pd.DataFrame) and hasattr(given, "obs") and hasattr(given, "var")


def members(given: Any) -> dict[str, Any]:
    """A MuData's modalities by name, or an AnnData under no name."""
    return dict(getattr(given, "mod", {"": given}))


def _keys(table: pd.DataFrame) -> dict[str, np.ndarray]:
    return {"id": table.index.astype(str).to_numpy(object)}


def feature_types(data: Any) -> dict[str, np.ndarray]:
    """The positions of each type's variables, if an AnnData has several types."""
    types = data.var.get("feature_types")
    if types is None or types.nunique() < 2:
        return {}
    return {kind: np.flatnonzero(types == kind) for kind in types.dropna().unique()}


def as_view(data: Any, name: str, file: str = "", modality: str = "", slot: str = "X") -> View:
    """An AnnData's ``X``, ``raw``, layer or entry of ``obsm``."""
    origin = ":".join(filter(None, (file, modality))) or name
    slots = {"X": (data.X, data.var.index)}
    if data.raw is not None:
        slots["raw"] = data.raw.X, data.raw.var.index
    slots |= {key: (data.layers[key], data.var.index) for key in data.layers if key}
    slots |= {key: (own, getattr(own, "columns", None)) for key, own in data.obsm.items()}
    slots = {key: own for key, own in slots.items() if own[0] is not None}
    if slot not in slots:
        raise InputError(f"{origin} has no matrix {slot!r}; it has {some([*slots], 20) or 'none'}")
    values, titles = slots[slot]
    # The sparse matrix of a file that was opened with backed="r".
    values = values.to_memory() if hasattr(values, "to_memory") else values
    subjects = [title for title in data.obs if names_subjects(str(title))]
    return View(
        values,
        name,
        origin,
        None if titles is None else [*map(str, titles)],
        _keys(data.obs),
        {title: data.obs[title].to_numpy(object) for title in subjects},
        home=Home(file, modality),
    )


def modalities(given: Any, name: str = "view", file: str = "") -> list[View]:
    """A view of each modality of a MuData, or of each of an AnnData's ``feature_types``."""
    if hasattr(given, "mod"):
        held = {key: own for key, own in given.mod.items() if own.n_vars and own.X is not None}
        if empty := [key for key in given.mod if key not in held]:
            notify(f"{file or 'The MuData'}: left out {some(empty)}, as there is no matrix X")
        return [as_view(own, key, file, key) for key, own in held.items()]
    whole = as_view(given, name, file)
    return [
        replace(
            whole,
            values=whole.values[:, columns],
            name=kind.replace(" ", "_"),
            origin=f"{whole.origin}:{kind}",
            channels=[*map(str, given.var.index[columns])],
            home=Home(file, kind),
        )
        for kind, columns in feature_types(given).items()
    ] or [whole]


def obs_column(holders: list[Any], title: str, origin: str = "obs") -> View:
    """The column from the first ``obs`` that has it, among these objects and their modalities."""
    tables = [own.obs for holder in holders for own in (holder, *members(holder).values())]
    for table in tables:
        if title in table:
            values = table[title]
            is_plain = values.dtype.kind in "biu" and not values.hasnans
            values = values.to_numpy() if is_plain else covariate_values(values, title)
            return View(values, title, f"{origin}:{title}", keys=_keys(table))
    known = [*dict.fromkeys(title for table in tables for title in table)]
    raise InputError(f"{origin} has no column {title!r}; it has {some(known, 20) or 'none'}")


def titles_in(given: Any) -> list[str]:
    """The names of columns, if that is what ``given`` is, and not their values."""
    titles = [given] if isinstance(given, str) else given
    return [*titles] if isinstance(titles, list | tuple) and {*map(type, titles)} == {str} else []


def unpack(given: Any, labels: Any, groups: Any, covariates: Any) -> tuple[Any, Any, Any, Any]:
    """The same, with a list of views for a MuData, and ``obs`` columns in place of their names."""
    holders = given if isinstance(given, list | tuple) else [given]
    if not (holders := [own for own in holders if is_annotated(own)]):
        return given, labels, groups, covariates
    labels, groups = (obs_column(holders, v) if isinstance(v, str) else v for v in (labels, groups))
    if titles := titles_in(covariates):
        covariates = {title: obs_column(holders, title) for title in titles}
    return modalities(given) if is_annotated(given) else given, labels, groups, covariates
