"""Files as people save them."""

import gzip
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import example, given
from hypothesis import strategies as st

from nmca_lightning import read_views
from nmca_lightning._data import streams
from nmca_lightning._data.streams import Stream
from nmca_lightning._readers import dispatch
from nmca_lightning.datamodules import ArrayViews, FileViews
from nmca_lightning.errors import InputError

RNG = np.random.default_rng(0)
A, B = (RNG.normal(size=(20, 3)) * 2000).round(2), RNG.normal(size=(20, 2)).round(4)
IDS = [f"s{number}" for number in range(20)]
TABLE = pd.DataFrame(A, pd.Index(IDS, name="id"), ["x", "y z", "é"])
PARTNER = pd.DataFrame(B, TABLE.index, ["p", "q"])
CSV = TABLE.to_csv(lineterminator="\n")
HEADER, BODY = CSV.split("\n", 1)


def save(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def assert_views(views, *expected):
    assert len(views) == len(expected)
    for view, values in zip(views, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(view), values)


def assert_is_the_table(path):
    views = read_views([path, save("b.csv", PARTNER.iloc[::-1].to_csv())])
    assert_views(views, A, B)
    assert (views[0].channels, list(views[1].row_ids)) == (list(TABLE), IDS)


TEXTS = {
    "tabs": TABLE.to_csv(sep="\t"),
    "commas and tabs": CSV.replace(",", ",\t"),
    "decimal comma": TABLE.to_csv(sep=";", decimal=","),
    "thousands": TABLE.map("{:,}".format).to_csv(),
    "spaces and quotes": TABLE.to_csv(sep=" "),
    "R row names": TABLE.to_csv(sep="\t", index_label=False),
    "unnamed ids": TABLE.to_csv(index_label=""),
    "row numbers too": TABLE.reset_index().to_csv(),
    "ids last": TABLE.assign(ID=IDS).to_csv(index=False),
    "mark and line ends": "\ufeff" + CSV.replace("\n", "\r"),
    "title": f"Study 7,,,\nRate,250\n\n{CSV}",
    **{
        f"title and {end!r}": f"Study 7\n\n{CSV}".replace("\ns", "\n s").replace("\n", end)
        for end in ("\r", "\r\n")
    },
    "units": f"{HEADER}\n,mV,mV,K\n{BODY}",
    "empty rows and columns": CSV.replace("\n", ",,\n").replace("s7,", ",,,,,\n\ns7,") + ",,,,,\n",
    "totals": f"{CSV}Total,1,2,3\n",
    "remarks": TABLE.assign(remarks="fine; see notes").to_csv(),
    "typographic minus": CSV.replace("-", "−"),
    "features by samples": TABLE.T.to_csv(),
}


@pytest.mark.parametrize("variant", TEXTS)
def test_ways_to_save_text(variant):
    assert_is_the_table(save("a.CSV", TEXTS[variant]))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_text(suffix):
    TABLE.to_csv(f"a.csv.{suffix}")
    assert_is_the_table(f"a.csv.{suffix}")


def test_parquet_and_workbooks():
    TABLE.to_parquet("a.parquet")
    assert_is_the_table("a.parquet")
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"Notes": ["Made on Monday", "By me"]}).to_excel(
            book, sheet_name="Read me", index=False
        )
        TABLE.to_excel(book, sheet_name="Genes", startrow=2, startcol=1)
    assert_is_the_table("a.xlsx")
    with pd.ExcelWriter("a.xlsx", mode="a") as book:
        PARTNER.iloc[::-1].to_excel(book, sheet_name="Lipids")
    assert_views(read_views("a.xlsx"), A, B)
    assert_views(read_views(["a.xlsx:genes!x", "a.xlsx:Lipids"]), A[:, :1], B)
    with pytest.raises(InputError, match="2 sheets of data: 'Genes', 'Lipids'"):
        read_views(["a.xlsx", "b.csv"])


@given(
    seed=st.integers(0, 99),
    width=st.integers(2, 12),
    marks=st.sampled_from([",.", ";,", "\t.", "\t,", "|."]),
    header=st.booleans(),
    index=st.booleans(),
    gap=st.sampled_from(["", "NA", "nan", "?", "-999", "n.d."]),
)
@example(seed=0, width=4, marks=",.", header=False, index=False, gap="n.d.")
@example(seed=0, width=4, marks=",.", header=False, index=False, gap="")
@example(seed=0, width=2, marks="\t,", header=False, index=False, gap="")
def test_any_plain_table_comes_back(tmp_path_factory, seed, width, marks, header, index, gap):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("table")
    values = np.where(rng.random((30, width)) < 0.1, np.nan, rng.normal(size=(30, width)))
    table = pd.DataFrame(values).add_prefix("ch")
    table.to_csv(
        folder / "a.txt", sep=marks[0], decimal=marks[1], header=header, index=index, na_rep=gap
    )
    np.save(folder / "b.npy", np.ones((30, 1)))
    views = read_views([folder / "a.txt", folder / "b.npy"], missing=[-999, "n.d."], min_views=1)
    assert_views(views[:1], values)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.xlsx"])
@pytest.mark.parametrize("decimal", ".,")
def test_own_gaps_in_the_first_row_and_every_digit_above_a_total(name, decimal):
    values = np.vstack([[np.nan] * 3, [-0.0072113596587564995, np.nan, np.nan], A[2:] / 7e5])
    cells = [[f"{v!r}".replace(".", decimal) for v in row] for row in values.tolist()]
    table = pd.DataFrame([*cells, ["Total", "1", "2"]]).replace("nan", "n.d.")
    if name.endswith("xlsx"):
        table.to_excel(name, header=False, index=False)
    else:
        table.to_csv(name, sep=";", header=False, index=False)
    np.save("b.npy", B)
    assert_views(read_views([name, "b.npy"], missing="n.d.", min_views=1), values, B)


def test_headers_of_numbers_and_text_without_one():
    np.savetxt("b.txt", B, "%12.4f")
    pd.DataFrame(A).to_csv("a.csv", index=False)
    np.savetxt("c.dat", A, header="x y z")
    TABLE.set_axis([400, 410, 450], axis=1).to_csv("d.csv")
    views = read_views(["a.csv", "b.txt", "c.dat", "d.csv"])
    assert_views(views, A, B, A, A)
    assert [view.channels for view in views[1:]] == [None, [*"xyz"], ["400", "410", "450"]]


def test_a_single_column_with_decimal_commas():
    PARTNER[["p"]].to_csv("b.csv", sep=";", decimal=",", index=False)
    assert_views(read_views([save("a.csv", CSV), "b.csv"]), A, B[:, :1])


def test_an_empty_row_without_ids_is_a_missing_view_or_a_spacer():
    lines = pd.DataFrame(A, columns=[*"xyz"]).to_csv(index=False).splitlines()
    np.save("b.npy", B)
    spaced = save("a.csv", "\n".join([*lines[:5], ",,", *lines[5:], ",,"]))
    assert_views(read_views([spaced, "b.npy"]), A, B)
    holed = save("a.csv", "\n".join([*lines[:5], ",,", *lines[6:], ",,"]))
    assert_views(read_views([holed, "b.npy"]), np.delete(A, 4, 0), np.delete(B, 4, 0))


def test_views_labels_and_groups_from_columns_of_one_table():
    table = TABLE.join(PARTNER).assign(dose=[1, 2] * 10, cage=np.repeat([*"abcd"], 5))
    table.set_axis([f"{n // 2:03}" for n in range(20)]).to_csv("all.csv", index_label="id")
    views = read_views(
        ["all.csv:X..é", "all.csv:q,5"], labels="all.csv:dose", groups="all.csv:cage"
    )
    assert_views(views, A, B[:, ::-1])
    assert (views.data.labels[1], views.data.groups[5], views.data.row_ids[2]) == (2, "b", "001")
    table.to_csv("all.csv")
    table["cage"].iloc[::-1].to_csv("cage.csv")
    data = read_views(["all.csv", "all.csv:p"], labels="all.csv:dose", groups="cage.csv").data
    assert "dose" not in data.channels[0]
    assert list(data.groups) == list(table["cage"])


def test_ids_in_several_columns():
    ids = {"animal": np.repeat([3, 8], 10), "day": np.tile(np.arange(10) ** 2, 2)}
    TABLE.assign(**ids).to_csv("a.csv", index=False)
    PARTNER.assign(**ids).iloc[::-1].to_csv("b.csv", index=False)
    assert_views(read_views(["a.csv", "b.csv"], id_column=["animal", "day"]), A, B)


def save_v73(path, cells):
    """A cell array X as MATLAB writes it: references to arrays whose axes are reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        references = []
        for number, values in enumerate(cells):
            if scipy.sparse.issparse(values):
                item = file.create_group(f"#refs#/{number}")
                item.update({"data": values.data, "ir": values.indices, "jc": values.indptr})
                item.attrs["MATLAB_sparse"] = values.shape[0]
            else:
                item = file.create_dataset(f"#refs#/{number}", data=values.T)
            item.attrs["MATLAB_class"] = np.bytes_("double")
            references.append(item.ref)
        cell = file.create_dataset("X", data=[references], dtype=h5py.ref_dtype)
        cell.attrs["MATLAB_class"] = np.bytes_("cell")


@pytest.mark.parametrize("stream_above_mb", [0, 256])
def test_files_of_arrays(stream_above_mb):
    cells = np.empty(2, object)
    cells[:] = A.T, scipy.sparse.csc_array(B.T)
    scipy.io.savemat("v5.mat", {"X": cells, "Y": np.arange(20), "ids": np.array(IDS, object)})
    scipy.io.savemat("struct.mat", {"s": {"a": A, "b": B}})
    save_v73("v73.mat", cells)
    np.savez("both.npz", a=A, b=B, y=np.arange(20))
    np.save("a.npy", np.asfortranarray(A.astype(">f8")))
    scipy.sparse.save_npz("b.npz", scipy.sparse.csr_array(B))
    with h5py.File("both.h5", "w") as file:
        file.update({"a/x": A, "a/ids": IDS, "b/x": B[::-1], "b/ids": IDS[::-1]})
    for paths in (
        *("v5.mat", "v73.mat", "struct.mat", "both.npz", "both.h5", "both.npz:a,b"),
        ["a.npy", "b.npz"],
        ["v73.mat:X/1", "both.npz:b"],
        ["v5.mat:X/1", "both.h5:b"],
    ):
        assert_views(read_views(paths, stream_above_mb=stream_above_mb), A, B)
    data = read_views("v5.mat", labels="v5.mat:Y").data
    assert (list(data.row_ids), list(data.labels)) == (IDS, list(range(20)))


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_left_out_unless_named(state, told):
    with pd.ExcelWriter("a.xlsx") as book:
        for name, table in {"Genes": TABLE, "Old": TABLE**2, "Lipids": PARTNER}.items():
            table.to_excel(book, sheet_name=name)
        book.sheets["Old"].sheet_state = state
    assert_views(read_views("a.xlsx"), A, B)
    assert "hidden sheets 'Old'" in told.text
    np.testing.assert_allclose(read_views(["a.xlsx:Lipids", "a.xlsx:old"])[1], A**2)


@pytest.mark.parametrize("stream_above_mb", [0, 256])
@pytest.mark.parametrize("mark", ["_FillValue", "missing_value", "fillvalue"])
def test_a_declared_fill_value_is_missing(mark, stream_above_mb):
    counts = np.where(A > 2000, -1, A // 100 + 99).astype(np.int16)
    with h5py.File("a.h5", "w") as file:
        file["b"] = B
        own = file.create_dataset("a", data=counts.T, fillvalue=-(mark == "fillvalue"))
        own.attrs[mark] = np.int16([-1])
    views = read_views("a.h5", stream_above_mb=stream_above_mb, min_views=1)
    assert_views(views, np.where(counts < 0, np.nan, counts), B)


def test_ids_of_fixed_length_beyond_ascii_and_a_vector_as_a_view():
    names = [f"Zoë {n} 鼠" for n in range(20)]
    ids = np.array([name.encode() for name in names])
    with h5py.File("a.h5", "w") as file:
        file.update({"x": A, "ids": ids})
    np.savez("b.npz", score=B[::-1, 0], ids=ids[::-1])
    views = read_views(["a.h5", "b.npz"])
    assert_views(views, A, B[:, :1])
    assert list(views[0].row_ids) == names


def test_a_vector_of_subjects_gives_groups():
    np.savez("a.npz", a=A, b=B, subject=np.arange(20) // 4)
    assert list(read_views("a.npz").data.groups) == [n // 4 for n in range(20)]


def test_matlab_functions_and_strings_are_left_out_and_named(told):
    samples = Path(scipy.io.__file__).parent / "matlab/tests/data"
    scipy.io.savemat("plain.mat", {"left": A, "right": B})
    # After its header of 128 bytes, a version 5 file is one variable after another.
    variables = Path("plain.mat").read_bytes()[128:]
    save("v5.mat", (samples / "some_functions.mat").read_bytes() + variables)
    with h5py.File("v73.mat", "w", userblock_size=512) as file:
        for name, values in {"a": A.T, "b": B.T, "note": np.ones((4, 6), np.uint32)}.items():
            file[name] = values
            file[name].attrs["MATLAB_class"] = np.bytes_("string" if name == "note" else "double")
        file["note"].attrs["MATLAB_object_decode"] = 3
    for path, name in (("v5.mat", "parabola"), ("v73.mat", "note")):
        assert_views(read_views(path), A, B)
        assert f"left out {name!r}, a MATLAB" in told.text


def test_a_likely_code_can_be_read_but_not_fitted():
    np.savez("a.npz", a=np.where(A > 2000, -9999, np.abs(A)), b=B)
    assert np.min(read_views("a.npz")[0]) == -9999
    with pytest.raises(InputError, match="set missing to -9999"):
        FileViews("a.npz").load()
    assert np.nanmin(FileViews("a.npz", missing=-9999).load().views[0]) >= 0


@pytest.mark.parametrize(
    ("shapes", "outcome"),
    [
        ([(50, 4), (50, 4)], 50),
        ([(9, 50), (9, 70)], 9),
        ([(4, 50), (70, 50)], 50),
        ([(50, 4), (7, 50)], 50),
        ([(50, 4), (49, 4)], "a.npy has 50, b.npy has 49"),
        ([(4, 50), (4, 50)], "samples_in"),
        ([(50, 4), (4, 50)], "samples_in"),
    ],
)
def test_shapes_settle_which_axis_is_samples_or_the_user_does(shapes, outcome):
    for name, shape in zip("ab", shapes, strict=True):
        np.save(name, RNG.normal(size=shape))
    if isinstance(outcome, int):
        assert [len(view) for view in read_views(["a.npy", "b.npy"])] == [outcome] * 2
        return
    with pytest.raises(InputError, match=outcome):
        read_views(["a.npy", "b.npy"])
    if outcome == "samples_in":
        axes = ["rows" if shape[0] == 50 else "columns" for shape in shapes]
        assert read_views(["a.npy", "b.npy"], samples_in=axes)[1].shape == (50, 4)


def test_reordered_features_by_samples_tables():
    TABLE.T.to_csv("a.csv")
    PARTNER.T.iloc[:, ::-1].to_csv("b.csv")
    assert_views(read_views(["a.csv", "b.csv"]), A, B)
    (TABLE.T.iloc[:1] ** 2).to_csv("b.csv")
    with pytest.raises(InputError, match="rows or columns"):
        read_views(["a.csv", "b.csv"])
    assert_views(read_views(["a.csv", "b.csv"], samples_in="columns"), A, A[:, :1] ** 2)


def test_ids_under_any_name_and_from_either_origin():
    numbers = np.arange(20) ** 2
    TABLE.set_axis([f"{n:04}" for n in numbers]).to_csv("a.csv", index_label="mouse")
    PARTNER.set_axis([f"{n:03}" for n in numbers]).iloc[::-1].to_csv("b.csv", index_label="tag")
    assert_views(read_views(["a.csv", "b.csv"]), A, B)
    TABLE.set_axis(range(20)).to_csv("a.csv", index_label="id")
    PARTNER.set_axis(range(1, 21)).to_csv("b.csv", index_label="tag")
    with pytest.raises(InputError, match="some from 0 and some from 1"):
        read_views(["a.csv", "b.csv"])
    assert_views(read_views(["a.csv", "b.csv"], id_column=["id", "tag"]), A[1:], B[:-1])
    assert_views(read_views(["a.csv", "b.csv"], by_position=True), A, B)
    with pytest.raises(InputError, match="'tog' is in none"):
        read_views(["a.csv", "b.csv"], id_column="tog")


@given(
    st.sampled_from(["C.npy", "F.npy", "C.h5", "F.h5", "plain C.h5", "plain F.h5", "link.h5"]),
    st.sets(st.integers(0, 2999), max_size=30),
    st.integers(0, 3000),
)
def test_streams_give_the_rows_asked_for(big_files, name, scattered, start):
    folder, values = big_files
    views = read_views([folder / name, folder / "C.npy"], stream_above_mb=0, missing=7)
    stream = pickle.loads(pickle.dumps(ArrayViews(views).data.views[0]))
    assert isinstance(stream, Stream)
    expected = np.where(values == 7, np.nan, values)
    for rows in (np.array(sorted(scattered), int), np.arange(start, 3000)):
        np.testing.assert_array_equal(stream[rows], expected[rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_BLOCK_BYTES", 2**14)
        rows = np.sort([*scattered, *scattered, *range(start, 3000, 97), 5, 5, 7])
        np.testing.assert_array_equal(stream.source[rows], values[rows])


@pytest.fixture(scope="module")
def big_files(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("big"), RNG.integers(0, 99, (3000, 200)).astype(float)
    np.save(folder / "C.npy", values)
    np.save(folder / "F.npy", np.asfortranarray(values))
    for name, stored in (("C.h5", values), ("F.h5", values.T)):
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("x", data=stored, chunks=True)
            file["y"] = np.zeros(3000)
        with h5py.File(folder / f"plain {name}", "w", userblock_size=512) as file:
            file.update({"x": stored.astype(">f4"), "y": np.zeros(3000)})
    with h5py.File(folder / "link.h5", "w") as file:
        file["elsewhere"] = h5py.ExternalLink("plain C.h5", "x")
    return folder, values


def test_a_pass_over_streams_holds_a_fraction_of_them():
    np.lib.format.open_memmap("a.npy", "w+", np.float32, (100_000, 500))
    with h5py.File("b.h5", "w") as file:
        file.create_dataset("x", (100_000, 500), np.float32)
    tracemalloc.start()
    rows = FileViews(["a.npy", "b.h5"], stream_above_mb=10).rows("train")
    assert sum(len(batch.rows) for batch in rows) == 80_000
    rows.sample(1000).take()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_slow_reading_names_the_file(screen, monkeypatch):
    stderr, read = screen(), dispatch.read_text

    def slow(source, options):
        stderr.seen.clear()
        stderr.wait_for(f"Reading: {source.path}")
        return read(source, options)

    monkeypatch.setattr(dispatch, "read_text", slow)
    assert_is_the_table(save("a.csv", CSV))


def test_rows_with_one_view_are_predicted_but_in_no_split():
    TABLE.to_csv("a.csv")
    PARTNER.iloc[5:].to_csv("b.csv")
    data = FileViews(["a.csv", "b.csv"])
    assert sorted([*data.split.train, *data.split.val, *data.split.test]) == list(range(5, 20))
    assert data.predict_dataloader().rows.count == 20


class Bomb:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", HEADER, "no data rows"),
        ("a.csv", CSV[: CSV.rindex(",")], "line 21 has 3 of 4 fields"),
        ("a.csv", CSV.replace("s9,", "s9,1,"), "line 11"),
        ("a.csv", CSV.replace(str(A[2, 1]), "high"), "'y z' holds 'high' in data row 3"),
        ("a.csv", 'x,y\n"1,234",5\n"2,345",6\n', "set decimal"),
        ("a.csv", CSV.encode("utf-16"), "save it as UTF-8"),
        ("a.csv", "a\nb\nc\n", "no column of numbers"),
        ("a.csv:w", CSV, "no column 'w'"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-20], "Cannot read"),
        ("a.pkl", pickle.dumps(Bomb()), "save it as"),
        *(
            (f"a.{suffix}", CSV, "Cannot read")
            for suffix in ("npy", "npz", "mat", "h5", "xlsx", "parquet")
        ),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_gives_one_line_that_names_it(name, content, cause):
    path = save(name.split(":")[0], content)
    with pytest.raises(InputError, match=cause) as caught:
        read_views([name, save("b.csv", PARTNER.to_csv())])
    assert path in str(caught.value)
    assert "\n" not in str(caught.value)


def test_bad_arrays():
    np.save("b.npy", B)
    save("cut.npy", Path("b.npy").read_bytes()[:-8])
    np.save("object.npy", np.array([[Bomb()] * 2] * 2))
    np.savez("a.npz", a=A, b=B, c=np.array([[Bomb()] * 2] * 2))
    scipy.io.savemat("huge.mat", {"x": scipy.sparse.csc_array((10**8, 100))})
    for path, cause in {
        "cut.npy": "cut short",
        "object.npy": "pickled",
        "a.npz:c": "pickled",
        "a.npz:d": "no variable 'd'; it has 'a', 'b', 'c'",
        "a.npz": "2 arrays: 'a', 'b'",
        "huge.mat": "too large",
        "absent.csv": "Cannot find absent.csv",
        ".": "not a file",
    }.items():
        with pytest.raises(InputError, match=cause):
            read_views([path, "b.npy"])
    assert not Path("unpickled").exists()


def test_reading_needs_neither_torch_nor_mne():
    program = "import sys, nmca_lightning._readers; print({'torch','mne','h5py'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


DIGITS = [216, 76, 64, 6, 240, 47]
REAL_SETS = [
    ([f"mfeat/mfeat-{n}" for n in ("fac", "fou", "kar", "mor", "pix", "zer")], 2000, DIGITS),
    (["nutrimouse/gene.csv", "nutrimouse/lipid.csv"], 40, [120, 21]),
    (["multiview_mat/MSRC.mat"], 210, [24, 576, 512, 256, 254]),
    (["multiview_mat/bbcsport_2view.mat"], 544, [3183, 3203]),
    (["multiview_mat/3-sources.mat"], 169, [3560, 3631, 3068]),
    (["multiview_mat/Handwritten_fea.mat"], 2000, DIGITS),
    (["multiview_mat/Handwritten_numerals.mat"], 2000, DIGITS),
    (["multiview_mat/NGs_Per0.5.mat"], 500, [2000] * 3),
    ([f"air_quality/AirQualityUCI.csv:{p}" for p in ("PT08*", "*(GT)", "T..AH")], 9357, [5, 5, 3]),
    ([f"foetal_ecg/foetal_ecg.dat:{part}" for part in ("1..6", "7..9")], 2497, [5, 3]),
    ([f"mnist_5k/mnist_5k.csv.gz:{part}" for part in ("1..784", "785")], 5000, [784, 1]),
    (["citeseq/rna.csv", "citeseq/adt.csv"], 500, [1000, 49]),
    (["meg_eeg_sample/sample_audvis_trunc_raw_sss.fif"], 301, [306, 60]),
    (["meg_eeg_sample/test-ave.fif.gz"], 4 * 421, [306, 60]),
]


@pytest.mark.parametrize(("paths", "n_rows", "widths"), REAL_SETS, ids=[s[0][0] for s in REAL_SETS])
def test_real_sets_have_their_published_shapes(real_data, paths, n_rows, widths):
    views = read_views([real_data / path for path in paths], min_views=1)
    assert [view.shape for view in views] == [(n_rows, width) for width in widths]


def test_real_gaps(real_data):
    air = real_data / "air_quality/AirQualityUCI.csv"
    views = read_views([f"{air}:NMHC(GT)", f"{air}:AH"], missing=-200, min_views=0)
    assert (np.isnan(views[0]).sum(), np.asarray(views[1])[0, 0]) == (8443, 0.7578)
    posts = read_views(real_data / "multiview_mat/NGs_Per0.5.mat", min_views=1)
    assert [np.isnan(view).all(1).sum() for view in posts] == [126, 128, 122]
