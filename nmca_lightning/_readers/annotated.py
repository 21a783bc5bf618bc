"""Matrices with named rows and columns: ``.h5ad``, ``.h5mu`` and Matrix Market."""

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
from nmca_lightning._readers.files import Found
from nmca_lightning._readers.source import Source
from nmca_lightning.errors import InputError
from nmca_lightning.views.annotated import as_view, members, modalities, obs_column
from nmca_lightning.views.view import View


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
    # The second column has the symbols, which some genes have in common.
    names = features[min(1, features.shape[1] - 1)]
    var = pd.DataFrame(index=names.where(~names.duplicated(keep=False), names + " " + features[0]))
    if features.shape[1] > 2:
        var["feature_types"] = features[2].to_numpy()
    values = values.T if values.shape == sizes else values
    obs = pd.DataFrame(index=cells[0])
    return SimpleNamespace(X=values, obs=obs, var=var, raw=None, layers={}, obsm={})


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
        origin = f"{source.path}:{part}"
        if first in held:
            return as_view(held[first], first, origin, slot or "X")
        if "" not in held:
            raise InputError(f"{source.path} has no modality {first!r}; it has {some([*held], 20)}")
        by_type = {v.origin: v for v in modalities(self.data, source.stem, str(source.path))}
        return by_type.get(origin) or as_view(self.data, source.stem, str(source.path), part)

    def views(self, source: Source, several: bool) -> list[Found]:
        if not hasattr(self.data, "obs"):
            return [Found(View(self.data, source.stem, str(source.path)))]
        if source.part:
            return [Found(self._named(source, part.strip())) for part in source.part.split(",")]
        return [*map(Found, modalities(self.data, source.stem, str(source.path)))]
