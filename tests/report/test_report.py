import json
from html.parser import HTMLParser
from itertools import combinations

import mne
import numpy as np
import pandas as pd
import pytest

from nmca_lightning import ISA, SharedComponents, plots
from nmca_lightning.datamodules import MNEViews
from nmca_lightning.errors import InputError
from nmca_lightning.report import FILES, Analysis, render_page, report_figures, write_results

MARKUP = '<script>alert("x")</script>'
NAMES = [MARKUP, "=1+1", r"$\frac{$ 温度"]


class Page(HTMLParser):
    """The elements of a page as (tag, attributes), and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile():
    rng = np.random.default_rng(0)
    ids = pd.Index([f"@SUM(<b>{n})" for n in range(200)], name="id")
    source = rng.normal(size=(200, 1))
    views = [pd.DataFrame(source + rng.normal(size=(200, 3)), ids, NAMES) for _ in range(2)]
    return Analysis(SharedComponents(2, "cca").fit(views), views, notes=["<img src=x>"])


@pytest.mark.filterwarnings("error")
def test_names_stay_text_and_the_page_needs_nothing_else(hostile, tmp_path):
    write_results(hostile, "out")
    page = Page((tmp_path / "out/report.html").read_text("utf-8"))
    assert all(text in page.text for text in [*NAMES, "<img src=x>"])
    assert not {tag for tag, _ in page.elements} & {"script", "link", "b", "iframe", "a"}
    sources = [attributes["src"] for _, attributes in page.elements if "src" in attributes]
    assert len(sources) == 6
    assert all(source.startswith("data:image/png;base64,") for source in sources)
    assert pd.read_csv("out/components.csv")["id"][0] == "'@SUM(<b>0)"
    assert list(pd.read_csv("out/loadings.csv")["channel"][:3]) == [MARKUP, "'=1+1", NAMES[2]]


def test_verdict_does_not_count_a_component_that_is_chance(hostile):
    headline, *rest = hostile.summary["verdict"]
    assert "Found 1 component " in headline
    assert any("Chance could explain component 2" in sentence for sentence in rest)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_failure_leaves_the_folder_as_it_was(hostile, tmp_path, monkeypatch, earlier):
    def disk_full(path):
        raise OSError(28, "No space left on device")

    out = tmp_path / "results"
    if earlier:
        out.mkdir()
        (out / FILES[0]).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr("nmca_lightning.report.folder.render_page", lambda *_: "page")
    monkeypatch.setattr(hostile.fit, "save", disk_full)
    with pytest.raises(InputError, match="No space"):
        write_results(hostile, out, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before
    assert not earlier or (out / FILES[0]).read_text() == "mine"


def test_groups_of_isa_are_named_and_drawn_together():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 1000)
    sources = np.c_[np.cos(angles), np.sin(angles), rng.uniform(-1, 1, 1000)]
    views = [sources @ rng.normal(size=(3, 5)) + 0.01 * rng.normal(size=(1000, 5)) for _ in "ab"]
    fit = SharedComponents(3, "cca", isa=ISA([1, 2], random_state=0)).fit(views)
    analysis = Analysis(fit, views)
    figures = report_figures(analysis)
    circle = figures["components"].axes[0].collections[0].get_offsets()
    assert np.hypot(*circle.T).std() < 0.1
    matrix = figures["dependence"].axes[0].images[0].get_array()
    assert matrix[1, 2] > 3 * matrix[0, 1]
    assert "{1} and {2, 3}" in Page(render_page(analysis)).text


def test_a_component_that_is_the_eyes_is_called_so():
    rng, montage = np.random.default_rng(0), mne.channels.make_standard_montage("biosemi16")
    blinks, heart = rng.exponential(size=(2, 600))
    frontal = np.array([name.startswith("Fp") for name in montage.ch_names])
    eeg = (0.2 + frontal[:, None]) * blinks + 0.1 * rng.normal(size=(16, 600))
    meg = blinks + rng.normal(size=(4, 600))
    types = ["eeg"] * 16 + ["mag"] * 4 + ["eog", "ecg"]
    info = mne.create_info([*montage.ch_names, *"ABCD", "VEOG", "chest"], 100.0, types)
    values = np.vstack([eeg * 1e-5, meg * 1e-13, blinks * 1e-4, heart * 1e-3])
    raw = mne.io.RawArray(values, info, verbose="error").set_montage(montage)
    raw.annotations.append(1.0, 0.5, "BAD_span")
    data = MNEViews(raw)
    analysis = Analysis(SharedComponents(1, "cca").fit(data.data), data)
    summary = json.loads(json.dumps(analysis.summary, allow_nan=False))
    assert summary["eog_ecg"]["VEOG"][0] > 0.95
    assert abs(summary["eog_ecg"]["chest (ECG)"][0]) < 0.15
    assert any(line.startswith("VEOG correlates with component 1") for line in summary["verdict"])
    assert sum("the eyes" in line for line in summary["verdict"]) == 1
    assert set(summary["strongest_channels"][0]["eeg"][:2]) == {"Fp1", "Fp2"}
    # Only the EEG has positions. The nose is at the top, where the blinks are.
    (head,) = report_figures(analysis)["topomaps"].axes
    front, back = np.array_split(head.images[0].get_array()[::-1], 2)
    assert front.max() > 3 * back.max()


def test_figures_of_400_channels_name_only_a_few():
    rng, names = np.random.default_rng(0), [f"c{n}" for n in range(400)]
    raw = rng.normal(size=(300, 400))
    bent = raw + raw**3 * np.where(np.arange(400) == 123, 1, 0.02)
    legend = plots.plot_curves([raw], [bent], ["meg"], [names]).axes[0].get_legend()
    assert len(legend.texts) == 5
    assert legend.texts[0].get_text() == "c123"
    table = pd.DataFrame(np.linspace(-1, 0.5, 400)[:, None], names)
    labels = plots.plot_loadings([table, table], ["a", "b"]).axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == names[:5] * 2


@pytest.mark.parametrize(
    ("labels", "key"),
    [([10, 2, 1], ["1", "2", "10"]), (["b", None, "a"], ["a", "b"]), (np.arange(30) / 7, None)],
)
def test_labels_get_a_key_in_order_or_a_colour_scale(labels, key):
    figure = plots.plot_components(np.ones((30, 2)), np.resize(np.array(labels), 30))
    assert [[t.get_text() for t in legend.texts] for legend in figure.legends] == [key] * bool(key)
    assert len(figure.axes) == (1 if key else 2)


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("name", ["a", "Überschwemmungsfläche with a very long subsidy, 0.45 µm"])
def test_nothing_is_cut_off_or_lies_under_a_key(count, name):
    rng, names = np.random.default_rng(0), [f"{name} {n}" for n in range(5)]
    values, table = rng.normal(size=(50, 5)), pd.DataFrame(rng.uniform(-1, 1, (5, count)), names)
    for figure in (
        plots.plot_components(rng.normal(size=(50, count)), np.resize(names, 50)),
        plots.plot_loadings([table, table], names[:2]),
        plots.plot_curves([values] * count, [values**3] * count, names * 2, [names] * count),
    ):
        figure.draw_without_rendering()
        boxes = [part.get_tightbbox() for part in (*figure.axes, *figure.legends)]
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
        assert min(axis.bbox.size.min() for axis in figure.axes) > 1.2 * figure.dpi


def test_the_report_tells_shares_stable_taxa_and_depth():
    rng = np.random.default_rng(0)
    source, depth = rng.normal(size=(2, 200, 1))
    lineage = "d__Bacteria;p__Firmicutes;c__Clostridia;o__Lachnospirales;f__Lachnospiraceae;g__"
    names = [f"{lineage}Blautia", lineage, *(f"{lineage}G{n}" for n in range(18))]
    slopes = np.r_[1.5, -1.5, np.zeros(18)]
    views = [
        pd.DataFrame(rng.poisson(np.exp(2 + depth + source * slopes)), columns=names) for _ in "ab"
    ]
    plain = Analysis(SharedComponents(2).fit(views), views).summary["verdict"]
    assert "of view0" in plain[1] and not any("paper" in sentence for sentence in plain)
    assert any("component 1: follows the rows' totals in view0" in sentence for sentence in plain)
    analysis = Analysis(SharedComponents(1, depth=True, n_selected=2).fit(views), views)
    assert not any("totals" in sentence for sentence in analysis.summary["verdict"])
    stable = analysis.summary["stable_channels"][0]["view1"]
    assert {own["channel"] for own in stable["top"]} == set(names[:2])
    labels = report_figures(analysis)["loadings"].axes[0].get_yticklabels()
    assert {label.get_text() for label in labels[:2]} == {"Blautia", "Lachnospiraceae, unnamed"}


def test_a_report_without_the_fits_groups_has_no_intervals():
    rng, groups = np.random.default_rng(0), np.arange(100) // 2
    views = list(rng.normal(size=(100, 1)) + rng.normal(size=(2, 100, 3)))
    fit = SharedComponents(1, "cca").fit(views, groups=groups)
    assert "need them too" in Page(render_page(Analysis(fit, views))).text
    assert len(Analysis(fit, views, groups=groups).channels) == 6
