"""False alarms on unrelated views, the choice of K on planted ones, and real data."""

import io
from collections import Counter
from contextlib import redirect_stdout
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.stats import chi2
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from benchmarks.common import dist, heading, row, timed
from benchmarks.studies import random_studies
from nmca_lightning import SharedComponents, read_views
from nmca_lightning.datamodules import Digits, Synthetic
from nmca_lightning.evidence import LEVEL


def autoregressive(rng, memory):
    return lfilter([1], [1, -memory], rng.normal(size=(2000, 5)), axis=0)[1000:]


def pair(draw, **given):
    return lambda rng, strength: ([draw(rng), draw(rng)], given, None)


def with_source(rng, n_rows, strength, width=8):
    """Two views of unit noise, in which a source has loadings of this deviation."""
    source = rng.normal(size=(n_rows, 1))
    loadings = strength * rng.normal(size=(2, 1, width))
    return source * loadings + rng.normal(size=(2, n_rows, width)), source


def grouped(n_groups, size, how, uneven=False, offsets=1.5):
    """Groups with unrelated offsets, told by a subject "column", as "groups", or in "runs"."""

    def draw(rng, strength):
        shares = rng.uniform(0.25, 1.75, n_groups) if uneven else np.ones(n_groups)
        groups = np.repeat(np.arange(n_groups), np.ceil(size * shares).astype(int))
        groups = groups if how == "runs" else rng.permutation(groups)
        views, source = with_source(rng, len(groups), strength)
        views = list(views + offsets * rng.normal(size=(2, n_groups, 8))[:, groups])
        if how == "column":
            subjects = [f"s{group}" for group in groups]
            views = [
                pd.DataFrame(view).add_prefix(name).assign(subject=subjects)
                for view, name in zip(views, "ab", strict=True)
            ]
        return views, {"groups": groups} if how == "groups" else {}, source

    return draw


def copies(uneven=False):
    def draw(rng, strength):
        views, source = with_source(rng, 200, strength)
        rows = rng.permutation(np.repeat(np.arange(200), rng.integers(1, 5, 200) if uneven else 2))
        return list(views[:, rows]), {}, source[rows]

    return draw


def shared_gaps(rng, strength):
    """Wide, skewed views in which the same rows lack many cells."""
    views, source = with_source(rng, 150, strength / 2, width=100)
    missing = rng.random(views.shape) < rng.choice([0.02, 0.5], (150, 1))
    return list(np.where(missing, np.nan, np.exp(views))), {}, source


def shared_covariates(rng, strength):
    """Age, sex and site act on both views, before a distortion of each channel."""
    views, source = with_source(rng, 600, strength)
    age, sex, site = rng.uniform(20, 80, 600), rng.integers(2, size=600), rng.integers(6, size=600)
    effects = np.c_[(age - 50) / 17, np.sin(age / 10), sex, np.eye(6)[site]]
    views = (views + effects @ rng.normal(size=(2, 9, 8))) / 2.5
    curves = [np.exp, np.tanh, np.sinh, lambda x: x**3 + x]
    views = [np.column_stack([curves[n % 4](x) for n, x in enumerate(view.T)]) for view in views]
    covariates = pd.DataFrame({"age": age, "sex": sex, "site": [f"site {n}" for n in site]})
    return views, {"covariates": covariates}, source


def slopes_by_site(rng, strength):
    views, source = with_source(rng, 400, strength)
    age, site = rng.uniform(20, 80, 400), rng.integers(4, size=400)
    views += (age[:, None] - 50) / 17 * rng.normal(size=(2, 4, 8))[:, site]
    covariates = pd.DataFrame({"age": age, "site": [f"site {n}" for n in site]})
    return list(views), {"covariates": covariates}, source


def sinusoids(rng):
    waves = np.sin(np.arange(1000)[:, None] * rng.uniform(0.01, 0.5, 6) + rng.uniform(0, 7, 6))
    return waves @ rng.normal(size=(6, 5)) + rng.normal(0, 0.3, (1000, 5))


GROUPS = np.arange(1000) // 25
UNRELATED = {
    "gaussian": pair(lambda rng: rng.normal(size=(600, 5))),
    "heavy-tailed": pair(lambda rng: rng.standard_t(2, (600, 5))),
    "wide": pair(lambda rng: rng.normal(size=(80, 100))),
    "ar-0.95": pair(lambda rng: autoregressive(rng, 0.95)),
    "ar-0.99": pair(lambda rng: autoregressive(rng, 0.99)),
    "sinusoids": pair(sinusoids),
    "grouped": pair(
        lambda rng: rng.normal(size=(40, 5))[GROUPS] + rng.normal(0, 0.5, (1000, 5)), groups=GROUPS
    ),
}
DESIGNS = {
    "30x20": grouped(30, 20, "column"),
    "30x20-uneven": grouped(30, 20, "column", uneven=True),
    "40x3": grouped(40, 3, "column"),
    "40x3-uneven": grouped(40, 3, "column", uneven=True),
    "4-runs": grouped(4, 150, "runs"),
    "4-runs-uneven": grouped(4, 150, "runs", uneven=True),
    "20-runs": grouped(20, 30, "runs"),
    "20-runs-uneven": grouped(20, 30, "runs", uneven=True),
    "5-groups": grouped(5, 120, "groups", offsets=3),
    "2-groups": grouped(2, 200, "groups"),
    "twice": copies(),
    "copies-uneven": copies(uneven=True),
    "gaps": shared_gaps,
    "covariates": shared_covariates,
    "slopes": slopes_by_site,
}
PLANTED = [
    ("paper", "gaussian"),
    ("cubic", "gaussian"),
    ("paper", "parabola"),
    ("none", "gaussian"),
    ("cubic", "parabola"),
]


def auto(views, model="spline", **given):
    return SharedComponents("auto", model, progress=False, predictor=False).fit(views, **given)


def cases_of(kinds, only, cases, seed, strength):
    """Each kind's name and draws."""
    for name, draw in kinds.items():
        if not only or name in only:
            key = [seed, *name.encode()]
            yield name, (draw(np.random.default_rng([*key, n]), strength) for n in range(cases))


def unrelated(
    cases: int = 200, only: tuple[str, ...] = (), model: str = "spline", seed: int = 1000
):
    """How often unrelated views of each kind give any component."""
    heading("Views", f"Any component, of {cases}", "Unmarked", "Seconds a fit")
    for name, draws in cases_of(UNRELATED | DESIGNS, only, cases, seed, strength=0):
        fits, seconds = zip(*(timed(auto, v, model, **given) for v, given, _ in draws), strict=True)
        marks = [fit.evidence_.marks[0] for fit in fits if fit.n_components_]
        row(name, len(marks), marks.count(""), np.mean(seconds))


def designs(cases: int = 50, only: tuple[str, ...] = (), model: str = "spline", seed: int = 1000):
    """How often a source that is planted in each design is found, and how well it is returned."""
    heading("Views", f"Found, of {cases}", "K = 1", "Median dist", "90th percentile")
    for name, draws in cases_of(DESIGNS, only, cases, seed, strength=1.5):
        counts, distances = [], []
        for views, given, source in draws:
            fit = auto(views, model, **given)
            shared = fit.shared(views, given.get("covariates"))
            counts.append(fit.n_components_)
            distances.append(dist(shared[:, :1], source) if fit.n_components_ else 1.0)
        row(name, np.count_nonzero(counts), counts.count(1), *np.quantile(distances, [0.5, 0.9]))


def pooling(cases: int = 400, seed: int = 1000):
    """By how much the standard error of pooled folds must grow for a level of 5%: the 95th
    percentile of ridge CCA's held-out correlation on unrelated views, over that of one set."""
    heading("Rows", "Channels", "Factor")
    for n_rows, width in [(100, 1), (100, 5), (300, 5), (300, 30)]:
        draws = np.random.default_rng([seed, n_rows, width]).normal(size=(cases, 2, n_rows, width))
        found = [auto(list(views), "cca").evidence_.correlations[0] for views in draws]
        row(n_rows, width, np.quantile(found, 0.95) * n_rows**0.5 / 1.645)


def mixed_sharing(rng):
    """Three to six views, and which of them share each of one to four sources."""
    n_views, count, n_rows = rng.integers(3, 7), rng.integers(1, 5), 400
    members = np.zeros((n_views, count), bool)
    for own in members.T:
        own[rng.choice(n_views, rng.integers(2, n_views + 1), replace=False)] = True
    sources, views = rng.normal(size=(n_rows, count)), []
    for own in members:
        width = rng.integers(8, 21)
        latent = np.c_[sources * own, rng.normal(size=(n_rows, 2))]
        views.append(
            latent @ rng.normal(size=(count + 2, width)) + rng.normal(size=(n_rows, width))
        )
    return views, members


def mofa_members(views):
    """mofapy2's factors that explain over 5% of two views or more."""
    from mofapy2.run.entry_point import entry_point

    with redirect_stdout(io.StringIO()):
        mofa = entry_point()
        mofa.set_data_options(scale_views=True)
        mofa.set_data_matrix([[view] for view in views])
        mofa.set_model_options(factors=2 * len(views) + 6)
        mofa.set_train_options(seed=0, dropR2=0.005, quiet=True)
        mofa.build()
        mofa.run()
    found = mofa.model.calculate_variance_explained()[0] > 0.05
    return found[:, found.sum(axis=0) > 1]


def sharing(cases: int = 100, peer: bool = True, model: str = "spline", seed: int = 1000):
    """How often K, and the views that share each component, are right."""
    methods = {"Ours": lambda views: auto(views, model).shared_by_.to_numpy()}
    methods |= {"mofapy2": mofa_members} if peer else {}
    heading("Method", f"Right K, of {cases}", "Right views too", "Seconds a fit")
    for name, method in methods.items():
        results = []
        for case in range(cases):
            views, truth = mixed_sharing(np.random.default_rng([seed, case]))
            found, seconds = timed(method, views)
            same = sorted(found.T.tolist()) == sorted(truth.T.tolist())
            results.append([found.shape == truth.shape, same, seconds / cases])
        row(name, *np.sum(results, axis=0))


def wilks(x, y):
    """The p-value of each canonical correlation and those after it, by Bartlett's approximation."""
    bases = [np.linalg.qr(view - view.mean(axis=0))[0] for view in (x, y)]
    logs = np.log1p(-(np.linalg.svdvals(bases[0].T @ bases[1]) ** 2))[::-1].cumsum()[::-1]
    (n_rows, p), q, k = x.shape, y.shape[1], np.arange(len(logs))
    return chi2.sf(-(n_rows - 1 - (p + q + 1) / 2) * logs, (p - k) * (q - k))


def power(cases: int = 100, model: str = "spline", seed: int = 1000):
    """Our power at 1.5 times the rows that give Wilks' test 80%, on Gaussian views."""

    def draw(n_rows, width, correlation, case):
        rng = np.random.default_rng([seed, n_rows, width, case])
        x, y = rng.normal(size=(2, n_rows, width))
        y[:, 0] = correlation * x[:, 0] + np.sqrt(1 - correlation**2) * y[:, 0]
        return [view @ rng.normal(size=(width, width)) for view in (x, y)]

    heading("Channels", "Correlation", "Wilks' rows", "Our rows", "Our power")
    for width, correlation in [(2, 0.3), (5, 0.4), (10, 0.3)]:
        n_rows = 40
        while (
            np.mean([wilks(*draw(n_rows, width, correlation, n))[0] < LEVEL for n in range(400)])
            < 0.8
        ):
            n_rows = round(1.05 * n_rows)
        ours = int(1.5 * n_rows)
        found = [
            auto(draw(ours, width, correlation, n), model).n_components_ > 0 for n in range(cases)
        ]
        row(f"{width} + {width}", correlation, n_rows, ours, np.mean(found))


def studies(root: Path, cases: int = 10, seed: int = 1000):
    """root/mmreg, root/infant_gut in two orders, and root/fcon1000 with its covariates."""
    rng, table = np.random.default_rng(seed), pd.read_csv(root / "mmreg" / "mmreg.csv").to_numpy()
    fit = auto([table[:, :3], table[:, 3:]])
    print(
        f"mmreg: K = {fit.n_components_}, p {fit.evidence_.p_values}; Wilks",
        wilks(table[:, :3], table[:, 3:]),
    )
    gut = root / "infant_gut"
    data = read_views(
        [gut / "genera.counts.tsv", gut / "mtb.tsv"], groups=f"{gut}/metadata.tsv:Subject"
    ).data
    for name, order in {
        "by age": np.arange(len(data)),
        "shuffled": rng.permutation(len(data)),
    }.items():
        fit = auto([view[order] for view in data.views], groups=data.groups[order])
        print(f"infant_gut, {name}: correlations {fit.correlations_.round(3)}")
    table = pd.read_csv(root / "fcon1000" / "fcon1000.csv")
    thickness, volumes = (
        table.filter(regex=own).to_numpy() for own in ("_thickness$", "^Left-|^Right-")
    )
    covariates = table[["age", "sex", "site"]]
    print(f"fcon1000: K = {auto([thickness, volumes], covariates=covariates).n_components_}")
    orders = (
        table.groupby("site")["age"].transform(lambda own: rng.permutation(own.index))
        for _ in range(cases)
    )
    found = [
        auto([thickness, volumes[own.astype(int)]], covariates=covariates).n_components_
        for own in orders
    ]
    print(f"fcon1000, permuted within sites: a finding in {np.count_nonzero(found)} of {cases}")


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


def cost(most_rows: int = 100_000, seed: int = 1000):
    """Seconds of one whole fit, with and without the evidence."""
    heading("Data", "assess=False", "Default", "auto")
    for n_rows, k, width in [(200, 2, 5), (1000, 2, 5), (2000, 4, 10), (100_000, 2, 8)]:
        if n_rows <= most_rows:
            views = Synthetic(n_rows, k, 2, width, n_held_out=0, seed=seed).data.views
            fits = SharedComponents(k, assess=False), SharedComponents(k), SharedComponents("auto")
            title = f"{n_rows:,} rows, {width} + {width}, K = {k}"
            row(title, *(timed(fit.fit, views)[1] for fit in fits))


COMMANDS = [
    unrelated,
    pooling,
    designs,
    random_studies,
    sharing,
    power,
    planted,
    studies,
    real,
    air,
    cost,
]
