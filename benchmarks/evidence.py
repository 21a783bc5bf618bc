"""False alarms on unrelated views, the choice of K on planted ones, and real data.

Usage: python benchmarks/evidence.py unrelated [--cases 200] [--only NAME]
       python benchmarks/evidence.py planted [--cases 60] [--noise 0 0.01 0.05]
       python benchmarks/evidence.py real DATA_FOLDER
       python benchmarks/evidence.py cost
"""

import argparse
import time
from collections import Counter
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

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


def unrelated(args):
    for number, (name, draw) in enumerate(UNRELATED.items()):
        if args.only not in (None, name):
            continue
        alarms = serial = 0
        for case in range(args.cases):
            rng = np.random.default_rng([args.seed, number, case])
            found = auto([draw(rng), draw(rng)], GROUPS if name == "grouped" else None).evidence_
            alarms, serial = alarms + (found.p_values.min() < LEVEL), serial + found.serial
        print(
            f"{name:13} any component in {alarms} of {args.cases} ({alarms / args.cases:.1%}); "
            f"{serial} taken for time series",
            flush=True,
        )


def planted(args):
    for noise in args.noise:
        errors = Counter()
        cases = islice(cycle(product(PLANTED, (2, 3), (1, 2, 3, 4))), args.cases)
        for case, ((distortion, sources), n_views, k) in enumerate(cases):
            options = {"distortion": distortion, "sources": sources, "noise": noise}
            data = Synthetic(
                1000, k, n_views, k + 4, n_held_out=0, seed=args.seed + case, **options
            )
            errors[int(np.sign(auto(data.data.views).n_components_ - k))] += 1
        print(
            f"noise {noise:.0%}: the right K in {errors[0]} of {args.cases}; too few in "
            f"{errors[-1]}, too many in {errors[1]}",
            flush=True,
        )


def describe(name, views):
    start = time.process_time()
    fit = auto(views)
    found = fit.evidence_
    print(
        f"{name}: K = {fit.n_components_} in {time.process_time() - start:.1f} s. {found.scheme}\n"
        f"  first correlation {found.correlations[0]:.3f} {found.intervals[0].round(2)}, linear "
        f"{found.linear[0]:.3f}, p {found.p_values[0]:.1g}; marks {[m for m in found.marks if m]}",
        flush=True,
    )


def real(args):
    mice = read_views([args.root / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid")])
    describe("nutrimouse", mice)
    gene, lipid = map(np.asarray, mice)
    rng = np.random.default_rng(args.seed)
    alarms = sum(auto([gene, rng.permutation(lipid)]).n_components_ > 0 for _ in range(args.cases))
    print(f"nutrimouse, one view shuffled: any component in {alarms} of {args.cases}", flush=True)
    digits = Digits().data.views
    describe("digits, sorted by class", digits)
    order = rng.permutation(len(digits[0]))
    describe("digits, in random order", [view[order] for view in digits])


def cost(args):
    print(f"{'CPU seconds':32}assess=False   default      auto")
    for n_rows, k, width in [(200, 2, 5), (1000, 2, 5), (2000, 4, 10), (100_000, 2, 8)]:
        views = Synthetic(n_rows, k, 2, width, n_held_out=0, seed=args.seed).data.views
        print(f"{f'{n_rows:,} rows, {width} + {width}, K = {k}':34}", end="")
        for options in ({"assess": False}, {}, {"n_components": "auto"}):
            start = time.process_time()
            SharedComponents(k).set_params(**options).fit(views)
            print(f"{time.process_time() - start:10.2f}", end="", flush=True)
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands, parsers = parser.add_subparsers(required=True), {}
    for command, n_cases in [(unrelated, 200), (planted, 60), (real, 50), (cost, 1)]:
        parsers[command] = commands.add_parser(command.__name__)
        parsers[command].set_defaults(run=command)
        parsers[command].add_argument("--cases", type=int, default=n_cases)
        parsers[command].add_argument("--seed", type=int, default=1000)
    parsers[unrelated].add_argument("--only", choices=UNRELATED)
    parsers[planted].add_argument("--noise", type=float, nargs="+", default=[0, 0.01, 0.05])
    parsers[real].add_argument("root", type=Path)
    arguments = parser.parse_args()
    arguments.run(arguments)
