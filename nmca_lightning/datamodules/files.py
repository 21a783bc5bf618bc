"""Views in the user's own files."""

from functools import partial
from pathlib import Path

from nmca_lightning._data.lags import Lags
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._readers import read_views
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.views import pair_views


class FileViews(MultiviewDataModule):
    """Tables, NumPy, MATLAB or HDF5 files, paired by ``read_views``.

    A row that has only one view is in no split, but is still predicted.

    Args:
        paths: Each is file, file:variable or file:columns. A file alone may hold all the views.
        labels: Classes, in the same form. They only score and colour results.
        groups: The trial or subject of each row, in the same form. No group is split.
        covariates: What every model is to remove, as in data.csv:age,sex,site.
        missing: Numbers or text that mark a gap, besides empty cells and the usual spellings.
            [] says that no number does, even if it looks like a code.
        id_column: The columns or variable that identify rows; found unaided by default.
        by_position: Pair rows in the order of the files, whatever their ids.
        samples_in: auto, rows or columns; a list gives each view its own.
        header: Whether tables have one; found unaided by default.
        decimal: The decimal mark; found unaided by default.
        encoding: That of text files.
        stream_above_mb: A larger .npy, HDF5 or MATLAB 7.3 array stays on disk.
        lags: Each view's time lags: None, a list of rows, or a span such as "0..24".
    """

    def __init__(
        self,
        paths: list[str] | str | Path,
        labels: str | Path | None = None,
        groups: str | Path | None = None,
        missing: list[float | str] | float | str | None = None,
        id_column: list[str] | str | None = None,
        by_position: bool = False,
        samples_in: list[str] | str = "auto",
        header: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
        stream_above_mb: float = 256,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        seed: int = 0,
        covariates: str | Path | None = None,
        lags: Lags = None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed, lags)
        self._read = partial(
            read_views,
            paths,
            labels=labels,
            groups=groups,
            covariates=covariates,
            missing=missing,
            id_column=id_column,
            by_position=by_position,
            samples_in=samples_in,
            header=header,
            decimal=decimal,
            encoding=encoding,
            stream_above_mb=stream_above_mb,
        )

    def load(self) -> ViewSet:
        return pair_views(self._read(min_views=1), min_views=1)

    def load_new(self) -> ViewSet:
        return vars(self).get("data") or self._read(min_views=0).data
