import csv
import io
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest

from nmca_lightning.errors import InputError
from nmca_lightning.outputs import TableWriter, tables

IDS = np.array(["a", "b,1", "é", "a longer id", "z"], dtype=object)
SHARED = np.random.default_rng(0).normal(size=(5, 2))
MEG = np.where(np.arange(5)[:, None] == 1, np.nan, SHARED * 3).astype(np.float32)


def write(path, stop=5, **options):
    with TableWriter(path, 5, **options) as writer:
        for rows in (slice(0, 2), slice(2, stop)):
            writer.write(IDS[rows], {"shared": SHARED[rows], "meg": MEG[rows]})


def read(path):
    if path.suffix == ".csv":
        table = pd.read_csv(path)
        assert list(table) == ["id", "shared_1", "shared_2", "meg_1", "meg_2"]
        return table["id"], table.iloc[:, 1:3], table.iloc[:, 3:].astype(np.float32)
    if path.suffix == ".npz":
        with np.load(path) as file:
            return file["id"], file["shared"], file["meg"]
    with h5py.File(path) as file:
        return file["id"].asstr()[:], file["shared"][:], file["meg"][:]


@pytest.mark.parametrize("name", ["out.csv", "out.npz", "out.h5"])
class TestEachFormat:
    def test_gives_back_what_was_written(self, tmp_path, name):
        write(name)
        ids, shared, meg = read(tmp_path / name)
        assert list(ids) == list(IDS)
        np.testing.assert_allclose(shared, SHARED, rtol=1e-14)
        np.testing.assert_array_equal(meg, MEG)
        assert [path.name for path in tmp_path.iterdir()] == [name]

    def test_unfinished_output_leaves_the_old_file(self, tmp_path, name):
        (tmp_path / name).write_text("mine")
        with pytest.raises(InputError, match="4 of 5 rows"):
            write(name, stop=4, overwrite=True)
        with pytest.raises(KeyboardInterrupt), TableWriter(name, 5, overwrite=True) as writer:
            writer.write(IDS, {"shared": SHARED})
            raise KeyboardInterrupt
        assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


FULL_DISK = """
import resource, numpy as np
from nmca_lightning.errors import InputError
from nmca_lightning.outputs import TableWriter
for limit in (0, 3_000, 100_000, 400_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for name in ("out.csv", "new/out.npz", "out.h5"):
        for ids in (np.arange(10_000), np.arange(10_000).astype(str)):
            try:
                with TableWriter(name, 20_000) as writer:
                    for _ in range(2):
                        writer.write(ids, {"shared": np.full((10_000, 3), 1 / 3)})
            except InputError as error:
                print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_full_disk_gives_one_line_and_leaves_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", FULL_DISK], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [line[:15] for line in done.stdout.splitlines()] == ["Cannot write in"] * 24
    assert not list(tmp_path.iterdir())


def test_the_next_write_removes_what_a_killed_run_left_and_nothing_else(tmp_path):
    program = "from nmca_lightning.outputs import *\nwith TableWriter('a.csv', 1): input('go\\n')"
    (tmp_path / ".nmca-notes").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as run:
        run.stdout.readline()
        write("b.csv")
        assert len(list(tmp_path.glob(".nmca-*"))) == 2
        run.kill()
        run.wait()
    write("c.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".nmca-notes", "b.csv", "c.csv"]


def test_refuses_existing_files_and_unknown_suffixes(tmp_path):
    write("out.csv")
    with pytest.raises(InputError, match="exists"):
        TableWriter("out.csv", 5)
    with pytest.raises(InputError, match=r"\.npz"):
        TableWriter("out.txt", 5)
    write("out.csv", overwrite=True)


def test_users_text_is_never_a_formula(tmp_path):
    with TableWriter("out.csv", 2) as writer:
        writer.write(["=1+1", "@x"], {"+view": np.array([[-1.0], [2.0]])})
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["id", "'+view_1"], ["'=1+1", "-1.0"], ["'@x", "2.0"]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, ">f8", ">i4"])
def test_csv_is_what_the_csv_module_writes(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 1000)
    rng = np.random.default_rng(0)
    reach = {np.float16: 4, np.int32: 8, ">i4": 8}.get(dtype, 20)
    values = rng.normal(size=(2400, 2)) * 10.0 ** rng.integers(-reach, reach, (2400, 2))
    values = values.astype(dtype)
    if values.dtype.kind == "f":
        values[:3] = [[np.nan, np.inf], [-0.0, 3], [1e-4, 1e-3]]
    ids = ["plain", "", 'a "b"', "c,d", "e\nf", "g\r", " é "] * 300 + ["-1,2", "\t", "=\n"] * 100
    with TableWriter("out.csv", 2400) as writer:
        writer.write(ids, {"a,b": values})
    expected = io.StringIO()
    rows = [
        ["'" * (number >= 2100) + ids[number], *(str(v).replace("nan", "") for v in row)]
        for number, row in enumerate(values)
    ]
    csv.writer(expected).writerows([["id", "a,b_1", "a,b_2"], *rows])
    assert (tmp_path / "out.csv").read_bytes() == expected.getvalue().encode()


def test_a_slow_write_shows_its_file(screen, monkeypatch):
    stderr = screen()
    monkeypatch.setattr(tables._Csv, "write", lambda *_: stderr.wait_for("out.csv: row 0 of 5"))
    with TableWriter("out.csv", 5) as writer:
        writer.write(IDS, {"shared": SHARED})
