"""ISA's accuracy, its behaviour on untidy data and recordings, and its speed."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from scipy.stats import gmean
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import nmca_lightning
from benchmarks.common import timed
from benchmarks.isa_cases import CASES, draw_case
from nmca_lightning import ISA
from nmca_lightning.datamodules.simulation import distort, draw_sources, mix_views
from nmca_lightning.isa.amari import amari_index
from nmca_lightning.isa.ica import fast_ica
from nmca_lightning.isa.trial import SOURCE_NAMES, theorem_trial, true_groups
from nmca_lightning.progress import Progress


def _fit(data: np.ndarray, seed: int, **options: int | None) -> ISA:
    return ISA(random_state=seed, progress=False, **options).fit(data)


def accuracy(rows: int = 2000, seeds: int = 10, first_seed: int = 0) -> None:
    """The Amari index on the package's own source sets, beside FastICA's."""
    print("| Sources | ISA | Two steps | FastICA | Ratio | Worst | Right groups |")
    ratios = []
    for name in SOURCE_NAMES:
        with Progress(shown=False):
            trials = pd.DataFrame([theorem_trial(name, rows, first_seed + s) for s in range(seeds)])
        ours, plain, baseline = trials[["isa", "two_step", "fastica"]].apply(gmean)
        ratios.append(ours / baseline)
        print(
            f"| {name} | {ours:.4f} | {plain:.4f} | {baseline:.4f} | {ratios[-1]:.2f} "
            f"| {(trials.isa / trials.fastica).max():.2f} "
            f"| {trials.right_groups.sum():.0f}/{seeds} |"
        )
    print(f"Geometric mean ratio: {gmean(ratios):.2f}")


def _judge(name: str, rows: int, seed: int) -> dict[str, float]:
    data, mixing, sizes = draw_case(name, seed, rows)
    isa = _fit(data, seed)
    product = isa.components_ @ mixing
    right = len(product) == sum(sizes) and isa.groups_ == true_groups(product, sizes)
    result = {"right": right, "unsure": isa.unsure_.any(), "amari": np.nan, "fastica": np.nan}
    if name.startswith("gaussian"):
        result["right"] = not isa.identifiable_
    elif right:
        result["amari"] = amari_index(product, sizes, isa.groups_)
        baseline = fast_ica(data.T, seed, n_components=sum(sizes), max_iter=500, tol=1e-6) @ mixing
        result["fastica"] = amari_index(baseline, sizes, true_groups(baseline, sizes))
    return result


def untidy(
    cases: tuple[str, ...] = CASES, rows: int = 5000, seeds: int = 50, first_seed: int = 3000
) -> None:
    """How often the groups are right on other shapes, time series, counts, outliers and noise."""
    print("| Input | Right | Right but unsure | Wrong in silence | Amari | Ratio to FastICA |")
    for name in cases:
        runs = pd.DataFrame([_judge(name, rows, first_seed + s) for s in range(seeds)])
        ours, baseline = np.exp(np.log(runs[["amari", "fastica"]]).mean())
        print(
            f"| {name} | {runs.right.sum()} | {(runs.right & runs.unsure).sum()} "
            f"| {(~runs.right & ~runs.unsure).sum()} | {ours:.4f} | {ours / baseline:.2f} |"
        )


def speed(rows: int = 20_000, components: int = 20, seed: int = 0) -> None:
    """Seconds to fit and to transform a mixture of shapes."""
    data, mixing, sizes = draw_case("clean", seed, rows, components)
    isa, seconds = timed(_fit, data, seed)
    error = amari_index(isa.components_ @ mixing, sizes, isa.groups_)
    print(
        f"fit {seconds:.1f} s, transform {timed(isa.transform, data)[1]:.3f} s, Amari {error:.5f}"
    )


def patches(rows: int = 20_000, seed: int = 0) -> None:
    """Seconds for 40 dimensions of a photograph's patches, by default and in ten groups."""
    image = load_sample_image("china.jpg").mean(axis=2)
    data = extract_patches_2d(image, (8, 8), max_patches=rows, random_state=seed).reshape(-1, 64)
    data -= data.mean(axis=1, keepdims=True)
    for count in (None, 10):
        isa, seconds = timed(_fit, data, seed, n_components=40, n_subspaces=count)
        print(f"n_subspaces={count}: {seconds:.1f} s, sizes {[*map(len, isa.groups_)]}")


def _agreement(data: np.ndarray, fits: list[list[np.ndarray]]) -> str:
    """The sizes and overlaps of matched groups of filters from two fits, on all rows."""
    centred = data - data.mean(axis=0)
    first, second = ([np.linalg.qr(centred @ group.T)[0] for group in fit] for fit in fits)
    overlaps = np.array(
        [[np.sum((a.T @ b) ** 2) / max(a.shape[1], b.shape[1]) for b in second] for a in first]
    )
    matched = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    found = sorted(((overlaps[i, j], len(fits[0][i]), len(fits[1][j])) for i, j in matched))
    return ", ".join(f"{value:.2f} ({a} and {b})" for value, a, b in reversed(found))


def recordings(folder: Path, seed: int = 0) -> None:
    """Agreement between separate fits of each half of a recording. Needs python-picard."""
    from picard import picard

    trials = np.load(folder / "cvep" / "thielen2021_sub-01.npz")["X"].astype(float)
    for name, data in {
        "foetal_ecg": np.loadtxt(folder / "foetal_ecg" / "foetal_ecg.dat")[:, 1:],
        "cvep": trials.transpose(0, 2, 1).reshape(-1, 8),
    }.items():
        halves, whole = np.array_split(data, 2), _fit(data, seed)
        fits = [_fit(half, seed) for half in halves]
        ours = [[fit.components_[group] for group in fit.groups_] for fit in fits]
        results = [picard(half.T, ortho=False, extended=True, random_state=seed) for half in halves]
        theirs = [list((unmixing @ whitener)[:, None]) for whitener, unmixing, _ in results]
        print(f"{name}: sizes {[*map(len, whole.groups_)]}, stability_ {whole.stability_.round(2)}")
        print(f"  ISA    {_agreement(data, ours)}\n  picard {_agreement(data, theirs)}")


def _draw_stages(stages: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    for column, (title, points) in zip(figure.subplots(2, 4).T, stages.items(), strict=True):
        column[0].set_title(title)
        for axes, pair in zip(column, (points[:, :2], points[:, 2:4]), strict=True):
            axes.plot(*pair.T, ".", markersize=1.5, alpha=0.5)
            axes.set(xticks=[], yticks=[], box_aspect=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _letters(n_rows: int, seed: int, picture: Path | None) -> None:
    rng = np.random.default_rng(seed)
    sources = draw_sources("letters", n_rows, 4, rng)
    views = distort(mix_views(sources, [8, 8], rng), "paper", alpha=1, noise=0, rng=rng)
    fit = nmca_lightning.SharedComponents(n_components=4, random_state=seed).fit(views)
    shared = fit.shared(views)
    isa = _fit(shared, seed)
    unmixed = isa.transform(shared)
    # No one mixing matrix spans the distortion, so the regression on the sources stands for it.
    product = np.linalg.lstsq(sources, unmixed)[0].T
    error = amari_index(product, [2, 2], isa.groups_) if len(isa.groups_) == 2 else np.nan
    print(f"seed {seed}: groups {isa.groups_}, Amari {error:.4f}")
    if picture:
        stages = {"Sources": sources, "Second view": views[1], "Shared components": shared}
        _draw_stages(stages | {"After ISA": unmixed}, picture)


def shapes(rows: int = 5000, seeds: int = 10, picture: Path | None = None) -> None:
    """Two letters, mixed with interference into two views of eight distorted channels."""
    for seed in range(seeds):
        _letters(rows, seed, None if seed else picture)


COMMANDS = [accuracy, untidy, speed, patches, recordings, shapes]
