"""The default model's error against known sources, and its held-out correlation on real data."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression

from benchmarks import baselines, simulated, tables
from benchmarks.common import dist, heading, mean_correlation, row, timed
from benchmarks.picture import picture
from benchmarks.unseen import unseen
from nmca_lightning import SharedComponents

# The paper's dist on its own recipe.
PAPER_DIST = 0.035


def _fit(views: list[np.ndarray], k: int, model: str = "spline") -> SharedComponents:
    # The p-values and the view predictor leave the components as they are.
    return SharedComponents(k, model, assess=False, progress=False, predictor=False).fit(views)


def _parts(draw: simulated.Draw) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the training rows and of the fresh ones."""
    fresh = np.arange(len(draw.sources))[::-1] < simulated.N_FRESH
    return ~fresh, fresh


def _recovered(draw: simulated.Draw) -> tuple[np.ndarray, str, float]:
    """The sources of all rows, the kinds of curve that were chosen, and the fit's seconds."""
    train = [view[_parts(draw)[0]] for view in draw.views]
    fit, seconds = timed(_fit, train, draw.sources.shape[1])
    kinds = "+".join(sorted({own["kind"] for own in fit.curves_}))
    return fit.shared(draw.views), kinds, seconds


def exact(cases: list[str] | None = None, seeds: int = 10, first_seed: int = 7000) -> None:
    """dist on views without noise, on the training rows and on fresh ones."""
    heading("Case", "Median", "Worst", "Over 0.035", "Fresh: median", "Worst", "Seconds")
    for case in cases or simulated.EXACT:
        results = []
        for seed in range(first_seed, first_seed + seeds):
            draw = simulated.EXACT[case](seed)
            found, _, seconds = _recovered(draw)
            scored = [part if draw.sound is None else part & draw.sound for part in _parts(draw)]
            results.append([dist(found[rows], draw.sources[rows]) for rows in scored] + [seconds])
        training, fresh, seconds = np.transpose(results)
        failures = f"{np.sum(training > PAPER_DIST)} of {seeds}"
        typical = np.median([training, fresh, seconds], axis=1)
        row(case, typical[0], training.max(), failures, typical[1], fresh.max(), typical[2])


def noisy(cases: list[str] | None = None, seeds: int = 5, first_seed: int = 7000) -> None:
    """Median dist beside the limit, which is that of the posterior mode under the true model. The
    paper's recipe is scored on its training rows, and the other cases on fresh rows."""
    heading("Case", "dist", "Limit", "Median ratio", "Worst ratio", "Curves", "Seconds")
    for case in cases or simulated.NOISY:
        results, chosen = [], Counter()
        for seed in range(first_seed, first_seed + seeds):
            draw = simulated.NOISY[case](seed)
            found, kinds, seconds = _recovered(draw)
            rows = _parts(draw)[0 if case.startswith("paper") else 1]
            limit = dist(draw.best(draw.views)[rows], draw.sources[rows]) if draw.best else np.nan
            results.append([dist(found[rows], draw.sources[rows]), limit, seconds])
            chosen[kinds] += 1
        ours, limit, seconds = np.transpose(results)
        kinds = ", ".join(f"{kind} {count}" for kind, count in chosen.most_common())
        medians = np.median([ours, limit, ours / limit, seconds], axis=1)
        row(case, *medians[:3], np.max(ours / limit), kinds, medians[3])


def straight(seeds: int = 300, first_seed: int = 7000) -> None:
    """How often dist on fresh rows is 0.05 above linear CCA's, where straight lines are the truth:
    400 rows of one source in 8 + 6 noisy channels."""
    laws = {
        "Normal": lambda rng: rng.normal(size=2400),
        "Student, 2.5": lambda rng: rng.standard_t(2.5, 2400),
    }
    heading("Source", f"Behind, of {seeds}", "Worst gap", "Curves")
    for name, law in laws.items():
        gaps, chosen = [], Counter()
        for seed in range(first_seed, first_seed + seeds):
            source = law(rng := np.random.default_rng(seed))[:, None]
            views = [source * rng.normal(size=w) + rng.normal(size=(2400, w)) for w in (8, 6)]
            fits = [_fit([view[:400] for view in views], 1, model) for model in ("spline", "cca")]
            ours, linear = (dist(fit.shared(views)[400:], source[400:]) for fit in fits)
            gaps.append(ours - linear)
            chosen[fits[0].curves_[0]["kind"]] += 1
        row(
            name,
            np.sum(np.array(gaps) > 0.05),
            max(gaps),
            ", ".join(f"{k} {n}" for k, n in chosen.items()),
        )


def gaps(
    shares: tuple[float, ...] = (0.05, 0.1, 0.2),
    model: str = "spline",
    seeds: int = 6,
    first_seed: int = 7000,
) -> None:
    """Median dist on fresh rows after a fit to 7 + 9 channels with cells missing at random."""
    titles = "Complete rows", "The same, fitted to complete rows", "All rows", "Their limit"
    heading("Missing", *titles, "Seeds behind by over 0.01")
    for share in shares:
        results = []
        for seed in range(first_seed, first_seed + seeds):
            whole = simulated.FEW_SENSORS(seed)
            draw = simulated.with_gaps(whole, share, np.random.default_rng([seed, 2]))
            train, fresh = _parts(draw)
            complete = ~np.isnan(np.hstack(draw.views)).any(axis=1)
            fit, dropped = (
                _fit([view[rows] for view in draw.views], 3, model)
                for rows in (train, train & complete)
            )
            found = fit.shared(whole.views), dropped.shared(whole.views), fit.shared(draw.views)
            found += (draw.best(draw.views),)
            results.append([dist(own[fresh], draw.sources[fresh]) for own in found])
        behind = sum(ours > rival + 0.01 for ours, rival, *_ in results)
        row(f"{share:.0%}", *np.median(results, axis=0), f"{behind} of {seeds}")


def _scores(method: baselines.Method, study: tables.Study, train: np.ndarray) -> list[float]:
    """Pearson, Spearman and label accuracy on the other rows, and the seconds."""
    parts = [[view[rows] for view in study.views] for rows in (train, ~train)]
    (fitted, found), seconds = timed(method, *parts, study.n_components)
    accuracy = np.nan
    if len(study.labels):
        scales = np.std(fitted, axis=1, keepdims=True)
        inputs = [np.mean(part / scales, axis=0) for part in (fitted, found)]
        classifier = LogisticRegression(max_iter=1000).fit(inputs[0], study.labels[train])
        accuracy = classifier.score(inputs[1], study.labels[~train])
    return [mean_correlation(found), mean_correlation(rankdata(found, axis=1)), accuracy, seconds]


def _compare(
    rivals: dict[str, baselines.Method], data: Path, studies: list[str] | None, seeds: range
) -> None:
    methods, leads = {"Default": baselines.ours, **rivals}, []
    heading("Data", *methods, "Lead over the best", "Seconds")
    for name in studies or tables.STUDIES:
        study = tables.STUDIES[name](data)
        n_rows = len(study.views[0])
        trains = [np.random.default_rng(seed).permutation(n_rows) < 0.75 * n_rows for seed in seeds]
        scores = np.mean([[_scores(m, study, t) for m in methods.values()] for t in trains], axis=0)
        leads.append((scores[0] - scores[1:].max(axis=0))[:2])
        cells = ["{:.3f} / {:.3f} / {:.2f}".format(*own) for own in scores]
        row(name, *cells, "{:+.3f} / {:+.3f}".format(*leads[-1]), scores[0, 3])
    print("\nMean lead: {:+.3f} / {:+.3f}".format(*np.mean(leads, axis=0)))


def real(
    data: Path, studies: list[str] | None = None, splits: int = 5, first_seed: int = 7000
) -> None:
    """Pearson / Spearman / label accuracy on a random quarter of the rows that was not fitted,
    beside ridge CCA after a transform chosen by hand. ``data`` is the folder of the data sets."""
    _compare(baselines.BY_HAND, data, studies, range(first_seed, first_seed + splits))


def peers(
    data: Path, studies: list[str] | None = None, splits: int = 1, first_seed: int = 7000
) -> None:
    """As ``real``, beside cca-zoo and mofapy2 on log1p of the non-negative channels."""
    _compare(baselines.PEERS, data, studies, range(first_seed, first_seed + splits))


def drift(data: Path) -> None:
    """The correlation on the later hours of the air-quality data, after a fit to the first."""
    views = tables.air_quality(data)
    heading("Fitted to the first", "Default", "Ridge CCA")
    for share in (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8):
        train, test = zip(*[np.split(v, [int(share * len(v))]) for v in views], strict=True)
        methods = baselines.ours, partial(baselines.ours, model="cca")
        row(f"{share:.0%}", *[mean_correlation(m(list(train), list(test), 2)[1]) for m in methods])


COMMANDS = [exact, noisy, straight, gaps, unseen, real, peers, drift, picture]
