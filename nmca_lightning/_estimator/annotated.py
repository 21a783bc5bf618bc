"""Results, written back into AnnData and MuData objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nmca_lightning._notices import notify, some
from nmca_lightning._predictor.record import Record
from nmca_lightning.errors import InputError
from nmca_lightning.views.alignment import place_views
from nmca_lightning.views.annotated import feature_types, is_annotated, members, modalities
from nmca_lightning.views.pairing import find_rows

ByView = Mapping[str, Sequence[pd.DataFrame | None] | None]
# By the number of a view, its AnnData and its modality or feature type.
Homes = dict[int, tuple[Any, str]]


def find_homes(target: Any, record: Record, named: Sequence[str | None] | None) -> Homes:
    """Where ``target`` holds the fitted views: as ``named``, or where ``transform`` finds them."""
    if named is None:
        try:
            views = modalities(target) if is_annotated(target) else target
            found = place_views(views, record.names, record.channels)
        except InputError as error:
            notify(f"Wrote only the shared estimate; name the modalities for the rest. {error}")
            return {}
        if not is_annotated(target):
            return {n: (own, "") for n, own in found.items() if is_annotated(own)}
        named = [found[n].home.modality if n in found else None for n in range(len(record.names))]
    held = members(target) | dict.fromkeys(feature_types(target), target)
    if len(named) != len(record.names) or {*named} - {*held, None}:
        raise InputError(f"modalities needs one of {some([*held])}, or None, for each view")
    return {n: (held[name], name) for n, name in enumerate(named) if name is not None}


def _by_row(table: pd.DataFrame, holder: Any) -> np.ndarray:
    rows = find_rows(table.index.to_numpy(), holder.obs_names.to_numpy(object))
    return table.reset_index(drop=True).reindex(rows).to_numpy()


def _by_channel(table: pd.DataFrame, names: pd.Index) -> np.ndarray:
    """The table's rows for these names, with NaN for those that it lacks."""
    is_unnamed = table.index.dtype.kind == "i" and len(table) == len(names)
    if is_unnamed or table.index.equals(names):
        return table.to_numpy()
    return table[~table.index.duplicated()].reindex(names).to_numpy()


def write_back(
    target: Any,
    homes: Homes,
    names: Sequence[str],
    shared: Mapping[str, pd.DataFrame],
    by_row: ByView,
    by_channel: ByView,
) -> None:
    """Fill ``obsm`` and ``varm``. Where views would meet under a key, later ones add their names.

    Args:
        target: A MuData, an AnnData, or a list of them.
        shared, by_row: Tables by row id, for all views and for each, under their keys.
        by_channel: Each view's table by channel name, under its key.
    """
    for holder in filter(is_annotated, target if isinstance(target, list) else [target]):
        holder.obsm.update({key: _by_row(own, holder) for key, own in shared.items()})
    for n, (own, modality) in homes.items():
        earlier = [kind for m, (other, kind) in homes.items() if m < n and other is own]
        for key, tables in by_row.items():
            if tables and (table := tables[n]) is not None:
                own.obsm[f"{key}_{names[n]}" if earlier else key] = _by_row(table, own)
        columns = feature_types(own).get(modality, slice(None))
        for key, tables in by_channel.items():
            if tables and (table := tables[n]) is not None:
                key = f"{key}_{names[n]}" if modality in earlier else key
                if not earlier or modality in earlier:
                    own.varm[key] = np.full((own.n_vars, table.shape[1]), np.nan)
                own.varm[key][columns] = _by_channel(table, own.var_names[columns])
