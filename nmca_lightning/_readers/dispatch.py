"""From paths to paired views: each suffix has its reader."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nmca_lightning._notices import notify, some
from nmca_lightning._readers.annotated import (
    AnnotatedFile,
    read_anndata,
    read_cell_ranger,
    read_matrix_market,
    read_mudata,
)
from nmca_lightning._readers.arrays import open_hdf5, open_matlab, open_npy, open_npz
from nmca_lightning._readers.files import ArrayFile, TableFile
from nmca_lightning._readers.meeg import is_recording, read_recordings
from nmca_lightning._readers.orientation import orient
from nmca_lightning._readers.sheets import read_parquet, read_workbook
from nmca_lightning._readers.source import Options, Source, reading
from nmca_lightning._readers.text import read_text
from nmca_lightning.errors import InputError
from nmca_lightning.progress import Progress
from nmca_lightning.views.cells import to_number
from nmca_lightning.views.covariates import covariate_columns
from nmca_lightning.views.gather import PairedViews, gather
from nmca_lightning.views.shared_ids import find_shared_ids

_TABLE_READERS = {
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
}
_ARRAY_READERS = {
    ".npy": (open_npy, "a NumPy array"),
    ".npz": (open_npz, "a NumPy archive"),
    ".mat": (open_matlab, "a MATLAB file"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), (open_hdf5, "HDF5")),
}
_ANNOTATED_READERS = {
    ".h5ad": (read_anndata, "AnnData"),
    ".h5mu": (read_mudata, "MuData"),
    ".mtx": (read_matrix_market, "Matrix Market"),
}
_UNREAD = {
    suffix: kind
    for kind, suffixes in {
        "a pickle, which could run code": ".pkl .pickle .joblib",
        "a PyTorch file": ".pt .pth .ckpt",
        "an R data file": ".rds .rda .rdata .qs",
        "a Seurat object": ".h5seurat",
        "a Loom file": ".loom",
        "a BIOM table": ".biom",
        "a QIIME 2 artifact": ".qza",
        "a Zarr store": ".zarr",
        "an Arrow file": ".feather .arrow",
        "an SPSS, Stata or SAS file": ".sav .dta .sas7bdat .xpt",
        "an Excel 97 or OpenDocument workbook": ".xls .ods",
        "a flow cytometry file": ".fcs",
        "a NIfTI image": ".nii",
        "a NetCDF file": ".nc",
        "JSON": ".json",
    }.items()
    for suffix in suffixes.split()
}


def _open(source: Source, options: Options, stack: ExitStack) -> Any:
    if source.suffix in _UNREAD or is_recording(source):
        raise InputError(
            f"Cannot read {source.path} as a table or array: it is "
            f"{_UNREAD.get(source.suffix, 'a recording')}; save it as CSV, xlsx, Parquet, .h5ad, "
            ".h5mu, .mtx, .npy, .npz, .mat or HDF5"
        )
    if source.suffix in _ANNOTATED_READERS:
        reader, kind = _ANNOTATED_READERS[source.suffix]
        with reading(source.path, kind):
            return AnnotatedFile(reader(source.path))
    if source.suffix not in _ARRAY_READERS:
        return TableFile(_TABLE_READERS.get(source.suffix, read_text)(source, options))
    opener, kind = _ARRAY_READERS[source.suffix]
    with reading(source.path, kind):
        variables = stack.enter_context(opener(source, options))
        if counts := read_cell_ranger(variables, source.path):
            return AnnotatedFile(counts)
        return ArrayFile(source, variables, options)


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if np.isscalar(given) or isinstance(given, Path) else [*given]


def read_views(
    paths: str | Path | Sequence[str | Path],
    *,
    labels: Any = None,
    groups: Any = None,
    covariates: Any = None,
    missing: float | str | Sequence[float | str] | None = None,
    id_column: str | Sequence[str] | None = None,
    by_position: bool = False,
    samples_in: str | Sequence[str] = "auto",
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    stream_above_mb: float = 256,
    min_views: int = 2,
) -> PairedViews:
    """Read two or more views and pair their rows.

    Args:
        paths: Each is ``file``, ``file:variable`` or ``file:columns``. A file given alone may
            hold all the views.
        labels: Classes, as a path of the same form or a (rows,) array.
        groups: The trial or subject of each row, likewise. No group is split.
        covariates: What every model is to remove: ``file:columns``, a data frame or an array.
        missing: Numbers or text that mark a gap, besides empty cells and the usual spellings.
            ``[]`` says that no number does, even if it looks like a code.
        id_column: The columns or variable that identify rows; found unaided by default.
        by_position: Pair rows in the order of the files, whatever their ids.
        samples_in: ``"rows"`` or ``"columns"``, for all views or for each. ``"auto"`` goes by
            ids and shapes.
        header: Whether tables have one; found unaided by default.
        decimal: ``"."`` or ``","``; found unaided by default.
        encoding: That of text files.
        stream_above_mb: A larger ``.npy``, HDF5 or MATLAB 7.3 array stays on disk.
        min_views: Rows with fewer views are left out. Fitting needs two. With 0, as for a
            prediction, one view is enough.

    Returns:
        A list of views. Each converts with ``numpy.asarray`` and has ``name``, ``channels`` and
        ``row_ids``; the list's ``data`` has the labels and groups too.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}")
    sources = [Source.parse(path) for path in _as_list(paths)]
    if sources and all(map(is_recording, sources)):
        if labels is not None or groups is not None or covariates is not None:
            raise InputError(f"{sources[0].path} is a recording, with its own labels and groups")
        return PairedViews(read_recordings(_as_list(paths), is_fit=min_views > 0).data)
    marks = {str(mark).strip(): to_number(str(mark).strip(), ".") for mark in _as_list(missing)}
    codes = [number for number in marks.values() if number is not None]
    text = tuple(mark for mark, number in marks.items() if number is None)
    id_columns = tuple(map(str, _as_list(id_column)))
    per_row = {"labels": labels, "groups": groups, "covariates": covariates}
    named = {name: Source.parse(v) for name, v in per_row.items() if isinstance(v, str | Path)}
    sheets = tuple(s.part.partition("!")[0].casefold() for s in [*sources, *named.values()])
    options = Options(id_columns, text, header, decimal, encoding, stream_above_mb, sheets)
    with Progress("Reading") as bar, ExitStack() as stack:
        files = {}
        for source in [*sources, *named.values()]:
            if source.path not in files:
                bar.detail = source.path.name
                files[source.path] = _open(source, options, stack)
        if unknown := [name for name in id_columns if name not in options.ids_found]:
            raise InputError(f"The id_column {some(unknown)} is in none of {some([*files])}")
        find_shared_ids(
            [t for f in files.values() if isinstance(f, TableFile) for t in f.tables.values()],
            by_position,
        )
        # Labels and groups go first, so that no view takes them for channels.
        if table := named.pop("covariates", None):
            covariates = files[table.path].covariates(table)
        del per_row["covariates"]
        per_row |= {name: files[source.path].vector(source, name) for name, source in named.items()}
        found = []
        for source in sources:
            bar.detail = source.path.name
            found += files[source.path].views(source, several=len(sources) == 1)
        if len(found) < (2 if min_views else 1):
            raise InputError(
                f"{f'{sources[0]} is one view' if sources else 'There is nothing to read'}; give "
                "two or more files, or parts of one, as in data.csv:a..c and data.csv:d..f"
            )
        bar.detail = ", ".join(path.name for path in files)
        hints = [len(values) for values in per_row.values() if values is not None]
        views, caveats = orient(found, samples_in, hints)
        is_said = missing is not None and not marks
        columns = None if covariates is None else covariate_columns(covariates)
        said = codes or ([] if is_said else None)
        data = gather(views, per_row, min_views, said, by_position, None, min_views > 0, columns)
    if data.objection:
        notify(data.objection)
    return PairedViews(replace(data, caveats=(*caveats, *data.caveats)))
