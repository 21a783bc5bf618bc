"""AnnData, MuData and Matrix Market, in memory and in files."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix
from scipy.stats import pearsonr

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


def cca():
    return SharedComponents(1, "cca", assess=False)


def namesakes(names=None):
    """Two modalities whose variables have the same names."""
    var = None if names is None else pd.DataFrame(index=names)
    return [anndata.AnnData(x, pd.DataFrame(index=CELLS), var) for x in (RNA[:, :5], ADT)]


def assert_own_results(annotated, values):
    """Loadings are the correlations of a modality's own channels with its own scores."""
    fit = cca().fit(values)
    for own, x, scores in zip(annotated, values, fit.transform(values), strict=True):
        assert_allclose(own.obsm["X_nmca_own"], scores, atol=1e-5)
        assert_allclose(own.varm["nmca_loadings"][:, 0], pearsonr(x, scores).statistic, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*var_names")
@pytest.mark.parametrize("names", [None, [*"vwxyz"]])
@pytest.mark.parametrize("form", ["list", "MuData", "reordered MuData", "fitted to arrays"])
def test_modalities_with_the_same_variables_each_get_their_own_results(form, names):
    target = rna, adt = namesakes(names)
    if "MuData" in form:
        target = mudata.MuData({"rna": rna, "adt": adt})
    fit = cca().fit([rna.X, adt.X] if form == "fitted to arrays" else target)
    fit.annotate(mudata.MuData({"adt": adt, "rna": rna}) if "reordered" in form else target)
    assert_own_results([rna, adt], [rna.X, adt.X])


@pytest.mark.filterwarnings("ignore:.*var_names")
@pytest.mark.parametrize("form", ["one file", "two files"])
def test_analyze_gives_each_modality_its_own_results(form, nmca):
    rna, adt = namesakes()
    options = "--n_components 1 --model cca --out out"
    if form == "one file":
        mudata.MuData({"adt": adt, "other": adt.copy(), "rna": rna}).write("a.h5mu")
        nmca(f"analyze a.h5mu:rna,adt {options}")
        copy = mudata.read_h5mu("out/annotated_a.h5mu")
        found = [copy["rna"], copy["adt"]]
        assert not copy["other"].varm
    else:
        rna.write("a.h5ad"), adt.write("b.h5ad")
        nmca(f"analyze a.h5ad b.h5ad {options}")
        found = [anndata.read_h5ad(f"out/annotated_{name}.h5ad") for name in "ab"]
    assert_own_results(found, [rna.X, adt.X])


@pytest.mark.filterwarnings("ignore:Variable names")
def test_a_protein_and_its_gene_in_one_anndata_each_get_their_own_loading():
    types = ["Gene Expression"] * 8 + ["Antibody Capture"] * 5
    var = pd.DataFrame({"feature_types": types}, ["CD4", *"abcdefg", "CD4", *"wxyz"])
    both = anndata.AnnData(np.c_[RNA, ADT], pd.DataFrame(index=CELLS), var)
    cca().fit(both).annotate(both)
    genes, proteins = cca().fit([RNA, ADT]).transform([RNA, ADT])
    expected = np.r_[pearsonr(RNA, genes).statistic, pearsonr(ADT, proteins).statistic]
    assert_allclose(both.varm["nmca_loadings"][:, 0], expected)
    assert_allclose(both.obsm["X_nmca_own"], genes)
    assert_allclose(both.obsm["X_nmca_own_Antibody_Capture"], proteins)


def test_results_go_only_where_they_are_known_to_belong(told):
    fit, (_, adt) = cca().fit([RNA, ADT]), namesakes()
    views = [pd.DataFrame(x, CELLS) for x in (RNA, ADT)]
    fit.annotate(adt, views)
    assert ([*adt.obsm], "name the modalities" in told.text) == (["X_nmca"], True)
    fit.annotate(adt, views, modalities=[None, ""])
    assert_allclose(adt.obsm["X_nmca_own"], fit.transform([RNA, ADT])[1])


@pytest.mark.filterwarnings("ignore:.*var_names")
def test_modalities_go_by_name_and_those_without_a_matrix_are_left_out(nmca, told):
    rna, adt = namesakes()
    receptors = anndata.AnnData(obs=pd.DataFrame(index=CELLS))
    fit = cca().fit(mudata.MuData({"airr": receptors, "rna": rna, "adt": adt}))
    assert "left out 'airr'" in told.text
    expected = cca().fit([rna.X, adt.X]).shared([rna.X, adt.X])
    new = mudata.MuData({"atac": adt.copy(), "adt": adt, "airr": receptors, "rna": rna})
    assert_allclose(fit.shared(new), expected)
    new.write("new.h5mu"), fit.save("fit.ckpt")
    nmca("predict --ckpt_path fit.ckpt --data FileViews --data.paths new.h5mu --out new.npz")
    assert_allclose(np.load("new.npz")["shared"], expected, atol=1e-5)
    assert_allclose(np.load("new.npz")["adt"], fit.transform([None, ADT])[1], atol=1e-5)


def test_modalities_of_other_names_go_by_their_channels_or_are_named(cells, told):
    rna, adt = cells["rna"][10:].copy(), cells["adt"][::-1].copy()
    fit, new = cca().fit([rna, adt]), mudata.MuData({"prot": adt, "rna": rna})
    assert_allclose(fit.transform(new), fit.transform([RNA[10:], ADT[10:]]))
    fit.annotate(new)
    assert_own_results([rna, adt], [RNA[10:], ADT[10:]])
    assert fit.fit(cells).transform(new)[1] is None
    assert "Left out 'prot'" in told.text


def test_a_layer_is_read_from_a_file_that_has_no_x():
    obs, var = pd.DataFrame(index=CELLS), pd.DataFrame(index=[*"abcdefgh"])
    anndata.AnnData(None, obs, var, layers={"counts": RNA}).write("a.h5ad")
    assert_array_equal(read_views("a.h5ad:counts", min_views=0)[0], RNA)


BARCODES = ["".join(row) for row in rng.choice([*"ACGT"], (120, 16))]


@pytest.mark.parametrize("suffix", ["-1", ".1"])
def test_barcodes_are_joined_whether_or_not_they_end_in_1(suffix):
    rna = anndata.AnnData(RNA, pd.DataFrame(index=[own + suffix for own in BARCODES]))
    adt = anndata.AnnData(ADT[::-1], pd.DataFrame(index=BARCODES[::-1]))
    cca().fit([rna, adt]).annotate([rna, adt])
    assert_own_results([rna, adt[::-1]], [RNA, ADT])


@pytest.mark.parametrize(
    ("form", "named"), [("{}-2", "the suffix '-2'"), ("pbmc_{}", "the prefix 'pbmc_'")]
)
def test_any_other_affix_of_ids_is_named(form, named):
    frames = [pd.DataFrame(RNA, BARCODES), pd.DataFrame(ADT, [*map(form.format, BARCODES)])[::-1]]
    with pytest.raises(InputError, match=f"no ids in common, but for {named}"):
        cca().fit(frames)


@pytest.mark.parametrize("form", ["folder", "version 3", "version 2"])
def test_cell_rangers_files_keep_a_protein_that_is_named_like_its_gene(form):
    matrix, path = csr_matrix(np.c_[RNA, ADT]), Path("counts.h5")
    ids, names = [f"E{n}" for n in range(13)], ["CD4", *"aabcdef", "CD4", *"wxyz"]
    types = ["Gene Expression"] * 8 + ["Antibody Capture"] * 5
    if form == "folder":
        scipy.io.mmwrite(path := Path("matrix.mtx"), matrix.T)
        pd.DataFrame([ids, names, types]).T.to_csv(
            "features.tsv", sep="\t", header=False, index=False
        )
        Path("barcodes.tsv").write_text("\n".join(BARCODES))
    else:
        text = {"features/id": ids, "features/name": names, "features/feature_type": types}
        text = text if form == "version 3" else {"genes": ids, "gene_names": names}
        with h5py.File(path, "w") as file:
            group = file.create_group("matrix" if form == "version 3" else "GRCh38")
            group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
            group.update({k: np.array(v, "S") for k, v in text.items()})
            group.update(barcodes=np.array(BARCODES, "S"), shape=[13, 120])
    views = read_views(path, min_views=0)
    assert_array_equal(np.hstack(views), np.c_[RNA, ADT])
    assert list(views[0].row_ids) == BARCODES
    if form != "version 2":
        assert (views[0].channels[:3], views[1].channels[0]) == (["CD4", "a E1", "a E2"], "CD4")
        assert_array_equal(read_views(f"{path}:Antibody Capture", min_views=0)[0], ADT)


def test_real_files_of_one_view(real_data):
    path = real_data / "tenx/filtered_feature_bc_matrix.h5"
    (genes,) = read_views(path, min_views=0)
    assert (genes.shape, genes.row_ids[0]) == ((1107, 507), "AAACCCAAGGAGAGTA-1")
    with h5py.File(path) as file:
        assert np.sum(genes) == file["matrix/data"][()].sum()
    assert (genes.channels[0], np.asarray(genes)[0, 457]) == ("CH507-9B2.2", 3)
    table = pd.read_csv(path := real_data / "breast_tcga/test_mrna.csv", index_col=0)
    assert_allclose(read_views(path, min_views=0)[0], table)
    path = real_data / "h5ad/inhouse_adt.h5ad"
    assert [*read_views(path, min_views=0)[0].row_ids] == [*anndata.read_h5ad(path).obs_names]
