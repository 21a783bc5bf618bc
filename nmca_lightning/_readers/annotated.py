"""Matrices with named rows and columns: ``.h5ad``, ``.h5mu``, Matrix Market and Cell Ranger's."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd

from nmca_lightning._data.streams import check_sparse_size
from nmca_lightning._notices import notify, some
from nmca_lightning._readers.arrays import Variables
from nmca_lightning._readers.files import Found
from nmca_lightning._readers.source import Source
from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import as_view, feature_types, members, modalities, obs_column
from nmca_lightning.views.view import View

# The features' ids, symbols and types, in Cell Ranger from version 3 and before it.
_FEATURE_COLUMNS = (
    ("features/id", "features/name", "features/feature_type"),
    ("genes", "gene_names"),
)


def _read_with(package: str, function: str, path: Path) -> Any:
    try:
        read = getattr(import_module(package), function)
    except ImportError as error:
        raise InputError(
            f"Reading {path} needs {package}: pip install 'nmca-lightning[{package}]'"
        ) from error
    # Both libraries warn of their own future defaults.
    with warnings.catch_warnings(action="ignore"):
        return read(path)


def read_anndata(path: Path) -> Any:
    return _read_with("anndata", "read_h5ad", path)


def read_mudata(path: Path) -> Any:
    return _read_with("mudata", "read_h5mu", path)


@contextmanager
def edited_copy(path: Path, copy: Path) -> Iterator[Any]:
    """The object in an ``.h5ad`` or ``.h5mu`` file, which is then written to ``copy``."""
    yield (data := read_mudata(path) if path.suffix.lower() == ".h5mu" else read_anndata(path))
    settings = import_module("anndata").settings.override(allow_write_nullable_strings=True)
    with settings, warnings.catch_warnings(action="ignore"):
        data.write(copy, compression="gzip")


def _name_file(matrix: Path, kinds: tuple[str, ...]) -> pd.DataFrame | None:
    """The table of names that has the matrix's prefix, as ``GSM1_barcodes.tsv.gz`` has."""
    prefix = matrix.name.rpartition(".mtx")[0].removesuffix("matrix")
    names = [
        f"{prefix}{joint}{kind}{suffix}{packed}"
        for kind in kinds
        for joint in ("", "_", ".")
        for suffix in (".tsv", ".txt")
        for packed in ("", ".gz")
    ]
    for path in filter(Path.is_file, map(matrix.with_name, names)):
        return pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
    return None


def _counts(values: Any, barcodes: Any, features: pd.DataFrame) -> Any:
    """With the attributes of an AnnData. ``features`` has ids, and then any symbols and types."""
    names, types = features[min(1, features.shape[1] - 1)], features.get(2, "")
    # Some genes have their symbol in common. A protein is in another view, so it may have it too.
    is_repeated = pd.DataFrame({"name": names, "type": types}).duplicated(keep=False)
    var = pd.DataFrame({"feature_types": types}, features.index)
    var.index = names.where(~is_repeated, names + " " + features[0])
    obs = pd.DataFrame(index=barcodes)
    return SimpleNamespace(X=values, obs=obs, var=var, raw=None, layers={}, obsm={})


def read_cell_ranger(variables: Variables, path: Path) -> Any:
    """The counts in Cell Ranger's HDF5 file; None for any other file."""
    import scipy.sparse

    groups = [name.removesuffix("indptr") for name in variables if name.endswith("/indptr")]
    for titles in _FEATURE_COLUMNS if len(groups) == 1 else ():
        names = [groups[0] + name for name in ("data", "indices", "indptr", "shape", "barcodes")]
        names += [groups[0] + title for title in titles]
        if all(name in variables for name in names):
            data, indices, starts, shape, barcodes, *columns = (variables[n].load() for n in names)
            check_sparse_size(shape.tolist(), str(path))
            values = scipy.sparse.csr_array(
                (data, indices, starts), (len(barcodes), len(columns[0]))
            )
            # SciPy would follow a damaged index out of the array.
            values.check_format()
            return _counts(values, barcodes, pd.DataFrame(dict(enumerate(columns))))
    return None


def read_matrix_market(path: Path) -> Any:
    """With the attributes of an AnnData or, without name files, the bare matrix."""
    import scipy.io
    import scipy.sparse

    check_sparse_size(scipy.io.mminfo(path)[:2], str(path))
    values = scipy.sparse.csr_array(scipy.io.mmread(path))
    features, cells = _name_file(path, ("features", "genes")), _name_file(path, ("barcodes",))
    if features is None or cells is None:
        notify(f"{path} lacks features.tsv or barcodes.tsv beside it, so it is read without names")
        return values
    if (sizes := (len(features), len(cells))) not in (values.shape, values.shape[::-1]):
        raise InputError(
            f"{path} has shape {values.shape}, but its name files list {sizes[0]} features and "
            f"{sizes[1]} barcodes"
        )
    return _counts(values.T if values.shape == sizes else values, cells[0], features)


class AnnotatedFile:
    """A part is ``obs`` columns, modalities, a layer or embedding, or ``modality/layer``."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def vector(self, source: Source, name: str) -> View:
        if not hasattr(self.data, "obs"):
            raise InputError(f"{source.path} is a matrix, and holds no {name}")
        return obs_column([self.data], source.part, str(source.path))

    def covariates(self, source: Source) -> dict[str, View]:
        titles = [title.strip() for title in source.part.split(",")]
        return {t: self.vector(replace(source, part=t), "covariates") for t in titles}

    def _named(self, source: Source, part: str) -> View:
        held, (first, _, slot) = members(self.data), part.partition("/")
        if first in held:
            return as_view(held[first], first, str(source.path), first, slot or "X")
        if "" not in held:
            raise InputError(f"{source.path} has no modality {first!r}; it has {some([*held], 20)}")
        if part in (types := [*feature_types(self.data)]):
            return modalities(self.data, source.stem, str(source.path))[types.index(part)]
        is_only_type = part in {*self.data.var.get("feature_types", ())}
        return as_view(self.data, source.stem, str(source.path), slot="X" if is_only_type else part)

    def views(self, source: Source, several: bool) -> list[Found]:
        if not hasattr(self.data, "obs"):
            return [Found(View(self.data, source.stem, str(source.path)))]
        if source.part:
            return [Found(self._named(source, part.strip())) for part in source.part.split(",")]
        return [*map(Found, modalities(self.data, source.stem, str(source.path)))]
