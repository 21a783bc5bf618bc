"""Runs the manual: each page's examples, in order, in a folder of stand-ins for its files.

The tutorials run as written, on their real data.
"""

import importlib
import re
import sys
import tomllib
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name
from string import Template
from types import SimpleNamespace
from unittest.mock import patch

import mne
import numpy as np
import pandas as pd
import pytest
from lightning import Trainer
from matplotlib import pyplot

from nmca_lightning.datamodules import Digits
from nmca_lightning.views import pair_views

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))
PLUGIN = ROOT / "examples/gated_encoder"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
MAX_STEPS = 3

# What no test here runs, by the start of a command or of a block in another language.
NOT_RUN = [
    r"make ",
    r"pip install |python3 -m venv |source ",
    r"curl |pip download |python -m zipfile ",  # The tutorials' downloads.
    r"tensorboard ",
    r"(\w+=\S+ )*python -m benchmarks",
    r"nmca reproduce ",  # test_reproduce.py
    r"nmca .* --trainer\.strategy ddp|torchrun |#SBATCH ",  # test_distributed.py
    r"\[project\.entry-points",  # Compared with the example package below.
    r"minimise |y = g",  # Equations.
]

each_page = pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.stem)


def is_listed(text):
    return any(re.match(pattern, text) for pattern in NOT_RUN)


def blocks(page):
    return FENCE.findall(page.read_text("utf-8"))


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def write_stand_ins():
    """Write the files that examples name, and return the variables that they name."""
    rng, ids = np.random.default_rng(0), pd.Index([f"s{n}" for n in range(90)], name="id")
    sources = rng.normal(size=(len(ids), 3))
    meg, eeg = (
        sources @ rng.normal(size=(3, 6)) + 0.1 * rng.normal(size=(len(ids), 6)) for _ in range(2)
    )
    for name, values in (("genes", meg), ("lipids", eeg)):
        table = pd.DataFrame(values, ids).add_prefix(name)
        table.to_csv(f"{name}.csv")
        table[:5].to_csv(f"new_{name}.csv")
    table.to_excel("lipids.xlsx")
    pd.Series(np.where(sources[:, 0] > 0, "fish", "sun"), ids, name="diet").to_csv("diet.csv")
    columns = ["PT08.S1", "PT08.S2", "PT08.S3", "CO(GT)", "NOx(GT)", "NO2(GT)"]
    air = pd.DataFrame(np.c_[meg[:, :3], eeg[:, :3]], ids, columns)
    air.iloc[0, 0] = -200
    air.to_csv("air.csv")
    channels = [*(f"MEG {n}" for n in range(6)), "Fz", "Cz", "Pz", "C3", "C4", "Oz"]
    info = mne.create_info(channels, 10, ["mag"] * 6 + ["eeg"] * 6)
    with mne.use_log_level("error"):
        raw = mne.io.RawArray(np.c_[meg * 1e-13, eeg * 1e-6].T, info)
        raw.set_montage("easycap-M1").save("sample_raw.fif")
    np.save("envelope.npy", sources[:, 0])
    # Some examples name a file of the checkout.
    Path("nmca_lightning").mkdir()
    Path("nmca_lightning/configs").symlink_to(ROOT / "nmca_lightning/configs")
    return {"meg": meg, "eeg": eeg}


@pytest.fixture
def small(monkeypatch, tmp_path):
    """Few digits, short epochs and no windows. Modules that examples import are then forgotten."""
    load, init = Digits.load, Trainer.__init__

    def few_digits(self):
        data = load(self)
        return pair_views([view[::20, :6] for view in data.views], data.names, data.labels[::20])

    @wraps(init)
    def few_steps(self, **options):
        # A resumed run must have steps left.
        steps = MAX_STEPS * (1 + len(list(tmp_path.rglob("last.ckpt"))))
        init(self, **{**options, "max_steps": steps})

    monkeypatch.setattr(Digits, "load", few_digits)
    monkeypatch.setattr(Trainer, "__init__", few_steps)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def run_shell(text, variables, nmca):
    for line in text.replace("\\\n", " ").splitlines():
        line = " ".join(re.sub(r"(^|\s)#.*", "", line).split()).removeprefix(".venv/bin/")
        if not line or is_listed(line):
            continue
        line = Template(line).substitute(variables)
        if assignment := re.fullmatch(r"(\w+)=(\S+)", line):
            variables.update([assignment.groups()])
        else:
            assert line.startswith("nmca "), f"Neither run nor listed: {line}"
            nmca(line.removeprefix("nmca "))


def run_page(page, names, nmca):
    variables = {}
    for language, text in blocks(page):
        if file := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(file[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            # Python looks for modules in the working folder; the command line must do so itself.
            with patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
                exec(compile(text, f"an example in {page.name}", "exec"), names)
        elif language == "sh":
            run_shell(text, variables, nmca)
        else:
            assert is_listed(text), f"Neither run nor listed: {text}"


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.stem)
def test_examples_run(page, nmca):
    run_page(page, write_stand_ins(), nmca)


@pytest.fixture
def tutorial(nmca):
    """Runs a tutorial, checks that it draws the pictures that it shows, and returns its names."""

    def run(name):
        page, names = ROOT / f"docs/tutorials/{name}.md", {}
        run_page(page, names, nmca)
        shown = re.findall(r"\]\(\.\./images/(.+?)\)", prose(page))
        assert set(shown) == {path.name for path in Path().glob("*.png")}
        return SimpleNamespace(**names)

    pyplot.switch_backend("agg")
    yield run
    pyplot.close("all")


def test_the_tutorial_on_tables(real_data, tutorial):
    Path("fcon1000.csv").symlink_to(real_data / "fcon1000/fcon1000.csv")
    found = tutorial("tables")
    assert found.naive.correlations_.min() > 0.6
    assert 5 <= found.fit.n_components_ <= 9
    assert 0.3 <= found.fit.correlations_.max() <= 0.4
    age = found.people["age"]
    assert pd.DataFrame(found.before).corrwith(age).abs().max() > 0.4
    assert pd.DataFrame(found.after).corrwith(age).abs().max() < 0.05
    assert Path("brains/report.html").exists()


def test_the_tutorial_on_eeg(real_data, tutorial):
    Path("pyntbci").mkdir()
    Path("pyntbci/data").symlink_to(real_data / "cvep")
    found = tutorial("eeg")
    assert 0.3 <= found.fit.correlations_[0] <= 0.4
    assert found.names[np.abs(found.pattern.data).argmax()] in ("Oz", "Iz")
    assert 0.1 <= found.response["shared_1"].abs().idxmax()[1] <= 0.2
    assert np.array(found.accuracy)[found.lengths >= 2 * 120].min() > 0.9


def test_the_tutorial_on_encoders(tutorial):
    found = tutorial("encoder")
    assert found.correlation == pytest.approx(0.9, abs=0.05)
    assert found.linear_correlation == pytest.approx(0.8, abs=0.05)


def test_the_encoder_is_the_example_package_and_has_at_most_15_lines():
    shown = blocks(ROOT / "docs/plugins.md")
    source = (PLUGIN / "gated_encoder.py").read_text()
    assert ("python", f"# gated_encoder.py\n{source}") in shown
    assert len(source.splitlines()) <= 15
    [entry] = [tomllib.loads(text)["project"] for language, text in shown if language == "toml"]
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    assert entry["entry-points"] == project["entry-points"]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@each_page
def test_the_scripts_and_modules_that_are_named_exist(page):
    text = page.read_text("utf-8")
    for path in re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.py", text):
        assert (ROOT / path).exists()
    for name in re.findall(r"`(nmca_lightning(?:\.\w+)+)", prose(page)):
        resolve_name(name)
