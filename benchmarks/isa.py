"""Measure ISA's accuracy, its speed, and its use on shared components.

python benchmarks/isa.py accuracy [--rows 2000 20000] [--seeds 10] [--first-seed 0]
python benchmarks/isa.py speed [--rows 20000 200000 1000000] [--components 20]
python benchmarks/isa.py shapes [--rows 5000] [--seeds 10] [--picture docs/images/isa.png]
"""

import argparse
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

import nmca_lightning
from nmca_lightning import ISA
from nmca_lightning.datamodules.simulation import distort, draw_sources, mix_views
from nmca_lightning.isa.amari import amari_index
from nmca_lightning.isa.sources import draw_source_set
from nmca_lightning.isa.trial import SOURCE_NAMES, theorem_trial
from nmca_lightning.progress import Progress


def accuracy(n_rows: int, seeds: range) -> None:
    print(f"\n| {n_rows} rows | ISA | Two steps | FastICA | Ratio | Worst | Right groups |")
    print("|---" * 7 + "|")
    ratios = []
    for name in SOURCE_NAMES:
        trials = pd.DataFrame([theorem_trial(name, n_rows, seed) for seed in seeds])
        ours, plain, baseline = trials[["isa", "two_step", "fastica"]].apply(gmean)
        ratios.append(ours / baseline)
        print(
            f"| {name} | {ours:.4f} | {plain:.4f} | {baseline:.4f} | {ratios[-1]:.2f} "
            f"| {(trials.isa / trials.fastica).max():.2f} "
            f"| {trials.right_groups.sum():.0f}/{len(seeds)} |",
            flush=True,
        )
    print(f"Geometric mean ratio: {gmean(ratios):.2f}")


def speed(n_rows: int, size: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    sources, sizes = draw_source_set("letters", n_rows, rng, n_components=size)
    mixing = rng.standard_normal((size, size))
    data = sources @ mixing.T
    wall, cpu = time.perf_counter(), time.process_time()
    isa = ISA(random_state=seed).fit(data)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    error = amari_index(isa.components_ @ mixing, sizes, isa.groups_)
    transform = min(timeit.repeat(lambda: isa.transform(data), number=1, repeat=5))
    print(
        f"{n_rows} rows: fit {wall:.2f} s, {cpu:.2f} s of CPU, Amari {error:.4f}; "
        f"transform {transform * 1e3:.1f} ms",
        flush=True,
    )


def draw_stages(stages: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    for column, (title, points) in zip(figure.subplots(2, 4).T, stages.items(), strict=True):
        column[0].set_title(title)
        for axes, pair in zip(column, (points[:, :2], points[:, 2:4]), strict=True):
            axes.plot(*pair.T, ".", markersize=1.5, alpha=0.5)
            axes.set(xticks=[], yticks=[], box_aspect=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def shapes(n_rows: int, seed: int, picture: Path | None) -> None:
    """Two letters, mixed with interference into two views of eight distorted channels."""
    rng = np.random.default_rng(seed)
    sources = draw_sources("letters", n_rows, 4, rng)
    views = distort(mix_views(sources, [8, 8], rng), "paper", alpha=1, noise=0, rng=rng)
    fit = nmca_lightning.SharedComponents(n_components=4, random_state=seed).fit(views)
    shared = fit.shared(views)
    isa = ISA(random_state=seed).fit(shared)
    unmixed = isa.transform(shared)
    # No one mixing matrix spans the distortion, so the regression on the sources stands for it.
    product = np.linalg.lstsq(sources, unmixed)[0].T
    error = amari_index(product, [2, 2], isa.groups_) if len(isa.groups_) == 2 else np.nan
    print(f"seed {seed}: groups {isa.groups_}, Amari {error:.4f}", flush=True)
    if picture:
        stages = {"Sources": sources, "Second view": views[1], "Shared components": shared}
        draw_stages(stages | {"After ISA": unmixed}, picture)


def main() -> None:
    rows = {"accuracy": [2000, 20_000], "speed": [20_000, 200_000, 1_000_000], "shapes": [5000]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=rows)
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--components", type=int, default=20, help="for speed")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, help="where to draw the first seed's shapes")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for n_rows in options.rows or rows[options.task]:
        if options.task == "accuracy":
            accuracy(n_rows, seeds)
        elif options.task == "speed":
            speed(n_rows, options.components, seeds[0])
        else:
            for seed in seeds:
                shapes(n_rows, seed, options.picture if seed == seeds[0] else None)


if __name__ == "__main__":
    with Progress(shown=False):
        main()
