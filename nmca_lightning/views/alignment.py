"""New samples, arranged as the views and channels of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._data.streams import select_channels
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._notices import notify, some
from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import is_annotated
from nmca_lightning.views.frames import Names
from nmca_lightning.views.gather import (
    PairedViews,
    as_views,
    gather,
    saying_where_options_go,
    view_names,
    with_times,
)
from nmca_lightning.views.names import words
from nmca_lightning.views.orientation import transposed
from nmca_lightning.views.view import View


def _n_known(titles: Any, known: Names) -> int:
    return len({*map(str, () if titles is None else titles)} & {*(known or ())})


def _as_fitted(view: View, known: Names) -> View:
    """The view turned as it was for the fit, with the fit's channels in their order."""
    if not known or not view.channels or view.channels == known:
        return view
    if _n_known(view.channels, known) < len(known) / 2 < _n_known(view.row_ids, known):
        view = transposed(replace(view, column_ids=np.array(view.channels, object)))
    titles = pd.Index(view.channels or [])
    used = titles.isin(known)
    if not used.any():
        raise InputError(f"{view.origin} has none of the model's channels, such as {some(known)}")
    if not used.all():
        notify(f"{view.origin}: left out {some(titles[~used])}, which the model was not fitted to")
    if list(titles[used]) == known:
        return replace(
            view, values=select_channels(view.values, np.flatnonzero(used)), channels=list(known)
        )
    if twice := [name for own in (titles[used], pd.Index(known)) for name in own[own.duplicated()]]:
        raise InputError(f"{view.origin} cannot be matched by name, as {some(twice)} is repeated")
    places = titles[used].get_indexer(known)
    values = select_channels(view.values, np.where(places < 0, -1, np.flatnonzero(used)[places]))
    if (absent := places < 0).any():
        notify(
            f"{view.origin} lacks {absent.sum():,} of the model's {len(known):,} channels, which "
            f"count as missing: {some(np.array(known)[absent])}"
        )
    return replace(view, values=values, channels=list(known))


def place_views(
    views: Sequence[Any], names: Sequence[str], channels: Sequence[Names]
) -> dict[int, Any]:
    """Each view under the number of the fitted view that it is.

    Modalities have no order, and go by their names or else their channels. Other views go by
    position or, where some are absent, by their channels and then their names.
    """
    is_unordered = all(isinstance(v, View) and v.home and v.home.modality for v in views)
    by_name = dict(zip(view_names(views), views, strict=True)) if is_unordered else {}
    if found := {place: by_name.pop(name) for place, name in enumerate(names) if name in by_name}:
        if by_name and len(found) < len(names):
            notify(f"Left out {some([*by_name])}, as the model was fitted to {some(names)}")
        return found
    if len(views) > len(names):
        raise InputError(f"The model takes {len(names)} views, not {len(views)}")
    places, fewer = [], f", not {len(views)}" * (len(views) < len(names))
    for place, view in enumerate(views):
        titles = view.channels if isinstance(view, View) else getattr(view, "columns", None)
        titles = view.var.index if is_annotated(view) else titles
        if isinstance(view, View) and titles and not any(_n_known(titles, c) for c in channels):
            # Its samples may be the columns.
            titles = view.row_ids
        own = set(words(view.name).split() if isinstance(view, View) else ())
        ranks = [
            (_n_known(titles, known) / len(known or [0]), len(own & {*words(name).split()}))
            for name, known in zip(names, channels, strict=True)
        ]
        best = ranks.index(max(ranks))
        is_elsewhere = ranks[best][0] > max(0.5, 2 * ranks[place][0])
        by_position = len(views) == len(names) and not (is_unordered and is_elsewhere)
        if by_position and is_elsewhere:
            raise InputError(
                f"View {place + 1} has the channels of {names[best]}, but the model was fitted to "
                f"{', '.join(names)}, in that order. Reorder the views"
            )
        place = place if by_position else best
        if place in places or (not by_position and ranks.count(ranks[best]) > 1):
            raise InputError(
                f"The model takes {len(names)} views{fewer}, and no names tell which of "
                f"{some(names)} these are. In Python, give a list, with None for an absent view"
            )
        places.append(place)
    return {place: view for place, view in zip(places, views, strict=True) if view is not None}


def align_views(
    views: Sequence[Any],
    names: Sequence[str],
    channels: Sequence[Names],
    covariates: Mapping[str, View] | None = None,
    groups: Any = None,
) -> ViewSet:
    """Check and join views to be transformed: one is enough, and every row is kept.

    A view that is absent, or given as None, is None in ``views`` and ``channels``.

    Args:
        names, channels: Those of the fit.
    """
    if not isinstance(views, Sequence) or all(view is None for view in views):
        raise InputError("Give a list of views, each (rows, channels) or None, and not all None")
    given = place_views(views, names, channels)
    own = [view.name if isinstance(view, View) else names[n] for n, view in given.items()]
    known, checked = [channels[n] for n in given], [*given.values()]
    data = views.data if isinstance(views, PairedViews) and views.is_unchanged() else None
    with saying_where_options_go():
        checked = as_views(checked, own, channels=known) if data is None else checked
        found = [*map(_as_fitted, checked, known)]
        is_turned = any(new.keys is not old.keys for new, old in zip(found, checked, strict=True))
        if data is None or is_turned or covariates is not None or groups is not None:
            per_row = {"groups": groups}
            data = gather(found, per_row, 0, names=own, to_fit=False, covariates=covariates)
            data = with_times(data, views)
            if data.objection:
                notify(data.objection)
        else:
            data = replace(data, views=[view.values for view in found], joined=False)

    def spread(values: Sequence[Any], absent: Sequence[Any]) -> list[Any]:
        return list((dict(enumerate(absent)) | dict(zip(given, values, strict=True))).values())

    blank = [None] * len(names)
    return replace(
        data,
        views=spread(data.views, blank),
        names=spread(own, names),
        channels=spread([view.channels for view in found], blank),
        rematched=[view.channels for view in checked] != [view.channels for view in found],
    )
