"""Results, written back into AnnData and MuData objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import is_annotated, members

ByView = Mapping[str, Sequence[pd.DataFrame | None] | None]


def _in_order(table: Any, names: pd.Index) -> Any:
    """The table's rows for these names, with NaN for those that it lacks."""
    table = table.set_axis(table.index.astype(str))
    if table.index.equals(names):
        return table.to_numpy()
    return table[~table.index.duplicated()].reindex(names).to_numpy()


def write_back(
    target: Any, shared: Mapping[str, pd.DataFrame], by_row: ByView, by_channel: ByView
) -> None:
    """Fill ``obsm`` and ``varm``. A modality gets the tables of the views whose channels it has.

    Args:
        target: A MuData, an AnnData, or a list of them.
        shared, by_row: Tables by row id, for all views and for each, under their keys.
        by_channel: Each view's table by channel name, under its key.
    """
    holders = [
        own for own in (target if isinstance(target, list) else [target]) if is_annotated(own)
    ]
    if not holders:
        raise InputError("Results can be written only into AnnData and MuData objects")
    channels = [table.index for table in next(iter(by_channel.values())) or [] if table is not None]
    for holder in holders:
        holder.obsm.update({key: _in_order(own, holder.obs_names) for key, own in shared.items()})
        for own in members(holder).values():
            held = {n: c.isin(own.var_names).sum() for n, c in enumerate(channels)}
            # Proteins may be named as their genes are, so the view with most names in common wins.
            views = [
                n for n in sorted(held, key=lambda n: -held[n]) if 2 * held[n] > len(channels[n])
            ]
            for key, tables in by_channel.items():
                if tables and views:
                    found: list[Any] = [tables[n] for n in views]
                    own.varm[key] = _in_order(pd.concat(found), own.var_names)
            for key, tables in by_row.items():
                if tables and views and tables[views[0]] is not None:
                    own.obsm[key] = _in_order(tables[views[0]], own.obs_names)
