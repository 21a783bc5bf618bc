"""AnnData, MuData and Matrix Market, in memory and in files."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix

from nmca_lightning import SharedComponents, read_views
from nmca_lightning.errors import InputError

anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

CELLS = [f"cell{n}" for n in range(120)]
rng = np.random.default_rng(0)
SOURCE = rng.normal(size=(120, 1))
RNA, ADT = (rng.poisson(np.exp(1 + SOURCE * rng.normal(size=w))).astype(float) for w in (8, 5))


@pytest.fixture
def cells():
    obs = pd.DataFrame(
        {"kind": pd.Categorical(["T", "B"] * 60), "batch": np.arange(120) % 12}, CELLS
    )
    rna = anndata.AnnData(csr_matrix(RNA), obs, pd.DataFrame(index=[f"g{n}" for n in range(8)]))
    rna.layers["doubled"] = 2 * RNA
    adt = anndata.AnnData(ADT, pd.DataFrame(index=CELLS), pd.DataFrame(index=[*"vwxyz"]))
    with anndata.settings.override(allow_write_nullable_strings=True):
        yield mudata.MuData({"rna": rna, "adt": adt[:9:-1].copy()})


def test_obs_serves_the_fit_and_results_go_back(cells):
    fit = SharedComponents(1, "cca").fit(cells, groups="batch", covariates=["kind"])
    assert list(fit.variance_explained_.index) == ["rna", "adt"]
    assert "group" in fit.evidence_.scheme
    fit.annotate(cells)
    adt = ADT.copy()
    adt[:10] = np.nan
    kind = pd.DataFrame({"kind": ["T", "B"] * 60})
    assert_allclose(cells.obsm["X_nmca"], fit.shared([RNA, adt], kind))
    assert_allclose(cells["adt"].obsm["X_nmca_own"], fit.transform([None, ADT], kind)[1][:9:-1])
    assert_array_equal(cells["adt"].varm["nmca_weights"], fit.weights_[1])
    assert_allclose(fit.shared([cells["rna"], cells["adt"]]), cells.obsm["X_nmca"])
    with pytest.raises(InputError, match=r"no column 'type'.*kind"):
        fit.fit(cells, groups="type")


def test_files_give_modalities_layers_and_obs(cells):
    cells.write("cells.h5mu")
    cells["rna"].write("rna.h5ad")
    views = read_views("cells.h5mu", labels="cells.h5mu:kind", covariates="cells.h5mu:batch")
    assert ([view.name for view in views], views[1].channels) == (["rna", "adt"], [*"vwxyz"])
    assert_array_equal(views[1], ADT[10:])
    assert list(views.data.labels[:2]) == ["T", "B"]
    assert list(views.data.covariates["batch"][:3]) == [10, 11, 0]
    for path in ("rna.h5ad:doubled", "cells.h5mu:rna/doubled"):
        assert_array_equal(read_views([path, "cells.h5mu:adt"])[0], 2 * RNA[10:])
    with pytest.raises(InputError, match=r"no modality 'atac'.*'adt'"):
        read_views("cells.h5mu:rna,atac")


def test_cell_rangers_folder_gives_a_view_of_each_feature_type():
    (folder := Path("counts")).mkdir()
    with gzip.open(folder / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, csr_matrix(np.c_[RNA, ADT].T))
    types = ["Gene Expression"] * 8 + ["Antibody Capture"] * 5
    features = pd.DataFrame([[f"E{n}" for n in range(13)], ["NA", "a", "a", *"bcdefvwxyz"], types])
    features.T.to_csv(folder / "features.tsv.gz", sep="\t", header=False, index=False)
    (folder / "barcodes.tsv").write_text("\n".join(CELLS))
    genes, proteins = read_views("counts")
    assert (genes.name, genes.channels[:3]) == ("Gene_Expression", ["NA", "a E1", "a E2"])
    assert list(proteins.row_ids) == CELLS
    assert_array_equal(proteins, ADT)
    (folder / "barcodes.tsv").write_text("\n".join(CELLS[1:]))
    with pytest.raises(InputError, match="119 barcodes"):
        read_views("counts")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.rds", "an R data file"), ("a.loom", "a Loom file"), ("a.h5mu", "as MuData")],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(name, message):
    Path(name).write_bytes(b"\x89\xff\x00")
    with pytest.raises(InputError, match=message):
        read_views(name)


def test_analyze_writes_a_copy_that_holds_the_results(cells, nmca):
    cells.write("cells.h5mu")
    nmca("analyze cells.h5mu --labels cells.h5mu:kind --n_components 1 --model cca --out out")
    copy, table = mudata.read_h5mu("out/annotated_cells.h5mu"), pd.read_csv("out/components.csv")
    assert_allclose(copy.obsm["X_nmca"], table[["shared_1"]], atol=1e-5)
    loadings = pd.read_csv("out/channels.csv").query("view == 'rna'")["loading"]
    assert_allclose(copy["rna"].varm["nmca_loadings"][:, 0], loadings, atol=1e-5)
