"""The real tables of the accuracy benchmarks, as their files hold them."""

from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd
from scipy.io import loadmat


class Study(NamedTuple):
    views: list[np.ndarray]
    labels: np.ndarray
    n_components: int


def _infant_gut(folder: Path) -> Study:
    genera, metabolites, metadata = (
        pd.read_csv(folder / f"{name}.tsv", sep="\t", index_col="Sample")
        for name in ("genera.counts", "mtb", "metadata")
    )
    views = [table.loc[metadata.index].to_numpy(float) for table in (genera, metabolites)]
    common = [view[:, (view > 0).mean(axis=0) >= 0.1] for view in views]
    return Study(common, metadata["Age"].to_numpy(), 3)


def _teaseq(folder: Path, n_genes: int) -> Study:
    views = []
    for name in ("rna", "adt"):
        with h5py.File(folder / f"{name}.h5") as file:
            views.append(file["matrix/data"][()].T.astype(float))
    views[0] = views[0][:, np.log1p(views[0]).var(axis=0).argsort()[-n_genes:]]
    return Study(views, pd.read_csv(folder / "cell_types.csv").iloc[:, -1].to_numpy(), 5)


def _citeseq(folder: Path) -> Study:
    tables = [pd.read_csv(folder / f"{name}.csv", index_col=0) for name in ("rna", "adt")]
    return Study([table.to_numpy(float).T for table in tables], np.array([]), 3)


def _breast(folder: Path) -> Study:
    *tables, labels = (
        pd.read_csv(folder / f"train_{name}.csv", index_col=0)
        for name in ("mrna", "mirna", "protein", "subtype")
    )
    return Study([2 ** table.to_numpy() for table in tables], labels.iloc[:, 0].to_numpy(), 2)


def _msrc(path: Path) -> Study:
    file = loadmat(path)
    return Study([view.astype(float) for view in file["X"][0]], file["Y"][:, 0], 5)


def _nutrimouse(folder: Path) -> Study:
    gene, lipid, diet = (pd.read_csv(folder / f"{name}.csv") for name in ("gene", "lipid", "diet"))
    return Study([gene.to_numpy(), lipid.to_numpy()], diet.iloc[:, 0].to_numpy(), 2)


def _digits(folder: Path, *names: str) -> Study:
    return Study([np.loadtxt(folder / f"mfeat-{n}") for n in names], np.arange(2000) // 200, 5)


STUDIES = {
    "infant_gut": lambda root: _infant_gut(root / "infant_gut"),
    "teaseq200": lambda root: _teaseq(root / "teaseq", 200),
    "teaseq2000": lambda root: _teaseq(root / "teaseq", 2000),
    "citeseq": lambda root: _citeseq(root / "citeseq"),
    "breast_tcga": lambda root: _breast(root / "breast_tcga"),
    "msrc": lambda root: _msrc(root / "multiview_mat" / "MSRC.mat"),
    "nutrimouse": lambda root: _nutrimouse(root / "nutrimouse"),
    "digits2": lambda root: _digits(root / "mfeat", "fou", "kar"),
    "digits3": lambda root: _digits(root / "mfeat", "fou", "kar", "zer"),
}


def air_quality(root: Path) -> list[np.ndarray]:
    """The five sensors and three gases, in the hours that have them all."""
    table = pd.read_csv(root / "air_quality" / "AirQualityUCI.csv", sep=";", decimal=",")
    sensors, gases = [c for c in table if c.startswith("PT08")], ["CO(GT)", "NOx(GT)", "NO2(GT)"]
    table = table[sensors + gases].replace(-200, np.nan).dropna()
    return [table[sensors].to_numpy(), table[gases].to_numpy()]
