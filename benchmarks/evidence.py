"""False alarms on unrelated views, the choice of K on planted ones, and real data."""

from collections import Counter
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from benchmarks.common import heading, row, timed
from nmca_lightning import SharedComponents, read_views
from nmca_lightning.datamodules import Digits, Synthetic
from nmca_lightning.evidence import LEVEL


def autoregressive(rng, memory):
    return lfilter([1], [1, -memory], rng.normal(size=(2000, 5)), axis=0)[1000:]


GROUPS = np.arange(1000) // 25
UNRELATED = {
    "gaussian": lambda rng: rng.normal(size=(600, 5)),
    "heavy-tailed": lambda rng: rng.standard_t(2, (600, 5)),
    "wide": lambda rng: rng.normal(size=(80, 100)),
    "ar-0.95": lambda rng: autoregressive(rng, 0.95),
    "ar-0.99": lambda rng: autoregressive(rng, 0.99),
    "grouped": lambda rng: rng.normal(size=(40, 5))[GROUPS] + rng.normal(0, 0.5, (1000, 5)),
}
PLANTED = [
    ("paper", "gaussian"),
    ("cubic", "gaussian"),
    ("paper", "parabola"),
    ("none", "gaussian"),
    ("cubic", "parabola"),
]


def auto(views, groups=None):
    return SharedComponents("auto", predictor=False).fit(views, groups=groups)


def unrelated(cases: int = 200, only: str | None = None, seed: int = 1000):
    """How often unrelated views of each kind, or ``only`` one, give any component."""
    heading("Views", f"Any component, of {cases}", "Taken for time series")
    for number, (name, draw) in enumerate(UNRELATED.items()):
        if only in (None, name):
            rngs = (np.random.default_rng([seed, number, case]) for case in range(cases))
            groups = GROUPS if name == "grouped" else None
            found = [auto([draw(rng), draw(rng)], groups).evidence_ for rng in rngs]
            row(name, sum(e.p_values.min() < LEVEL for e in found), sum(e.serial for e in found))


def planted(cases: int = 60, noises: tuple[float, ...] = (0, 0.01, 0.05), seed: int = 1000):
    """How often "auto" finds K, from 1 to 4, in two or three distorted views."""
    heading("Noise", f"The right K, of {cases}", "Too few", "Too many")
    for noise in noises:
        errors = Counter()
        designs = islice(cycle(product(PLANTED, (2, 3), (1, 2, 3, 4))), cases)
        for case, ((distortion, sources), n_views, k) in enumerate(designs):
            options = {"distortion": distortion, "sources": sources, "noise": noise}
            data = Synthetic(1000, k, n_views, k + 4, n_held_out=0, seed=seed + case, **options)
            errors[np.sign(auto(data.data.views).n_components_ - k)] += 1
        row(f"{noise:.0%}", errors[0], errors[-1], errors[1])


def describe(name, views):
    fit, seconds = timed(auto, views)
    found = fit.evidence_
    print(
        f"{name}: K = {fit.n_components_} in {seconds:.1f} s. {found.scheme}\n"
        f"  first correlation {found.correlations[0]:.3f} {found.intervals[0].round(2)}, linear "
        f"{found.linear[0]:.3f}, p {found.p_values[0]:.1g}; marks {[m for m in found.marks if m]}"
    )


def real(root: Path, cases: int = 50, digits: bool = True, seed: int = 1000):
    """root/nutrimouse as it is and with one view shuffled, and the digits in two orders."""
    mice = read_views([root / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid")])
    describe("nutrimouse", mice)
    (gene, lipid), rng = map(np.asarray, mice), np.random.default_rng(seed)
    alarms = sum(auto([gene, rng.permutation(lipid)]).n_components_ > 0 for _ in range(cases))
    print(f"nutrimouse, one view shuffled: any component in {alarms} of {cases}")
    if digits:
        views = Digits().data.views
        describe("digits, sorted by class", views)
        order = rng.permutation(len(views[0]))
        describe("digits, in random order", [view[order] for view in views])


def air(root: Path, counts: tuple[int | str, ...] = ("auto", 1, 2, 3)):
    """R² of three gases in the last 30% of root/air_quality, predicted from five sensors."""
    from nmca_lightning.data.rows import paired_rows
    from nmca_lightning.prediction import ViewPredictor
    from nmca_lightning.views import pair_views

    table = pd.read_csv(root / "air_quality" / "AirQualityUCI.csv", sep=";", decimal=",")
    names = ["CO(GT)", "NOx(GT)", "NO2(GT)"]
    values = table.filter(like="PT08").join(table[names]).replace(-200, np.nan).dropna().to_numpy()
    earlier, (sensors, gases) = (
        np.hsplit(p, [5]) for p in np.split(values, [int(0.7 * len(values))])
    )
    heading("Predictor", *names)

    def show(title, predicted):
        row(title, *r2_score(gases, predicted, multioutput="raw_values"))

    show("Least squares", LinearRegression().fit(*earlier).predict(sensors))
    for count in counts:
        fit = SharedComponents(count, assess=False).fit(earlier)
        show(f"{count} (K = {fit.n_components_})", fit.predict_view([sensors, None], 1))
        alike = ViewPredictor(fit.model_, paired_rows(pair_views(earlier)), forget=False)
        show("All rows alike", alike.predict([sensors, None], 1))


def cost(most_rows: int = 100_000, seed: int = 1000):
    """CPU seconds of one whole fit, with and without the evidence."""
    heading("Data", "assess=False", "Default", "auto")
    for n_rows, k, width in [(200, 2, 5), (1000, 2, 5), (2000, 4, 10), (100_000, 2, 8)]:
        if n_rows <= most_rows:
            views = Synthetic(n_rows, k, 2, width, n_held_out=0, seed=seed).data.views
            fits = SharedComponents(k, assess=False), SharedComponents(k), SharedComponents("auto")
            title = f"{n_rows:,} rows, {width} + {width}, K = {k}"
            row(title, *(timed(fit.fit, views)[1] for fit in fits))


COMMANDS = [unrelated, planted, real, air, cost]
