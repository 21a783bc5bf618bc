"""What each table varies, and the figures that Lyu and Fu (2020) publish for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from nmca_lightning._reproduce import methods
from nmca_lightning._reproduce.methods import Method
from nmca_lightning.isa.trial import SOURCE_NAMES


@dataclass(frozen=True)
class Column:
    """One setting.

    Attributes:
        score: The part of a trial's result that it shows.
        data, options: Arguments of the DataModule and of the models.
        only: The methods that it applies to, if not all.
    """

    label: str
    score: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    only: Sequence[str] = ()


@dataclass(frozen=True)
class PaperTable:
    """Methods by settings.

    Attributes:
        seeds: How many the paper averages over.
        published: The paper's means by method, one a column from the left.
        decimals: Of each figure; None gives two significant digits.
    """

    title: str
    task: str
    methods: dict[str, Method]
    columns: list[Column]
    published: dict[str, Sequence[float]]
    seeds: int = 10
    decimals: int | None = None


def _simulated(label: str, score: str = "training", **changes: Any) -> Column:
    data = {**methods.PAPER_DATA, **changes}
    return Column(label, score, data, {"n_components": data["n_components"]})


def _dist_table(
    title: str, columns: list[Column], more: dict[str, Method], **published: Sequence[float]
) -> PaperTable:
    return PaperTable(title, "synthetic", methods.SIMULATED | more, columns, published)


def _network(*hidden: int) -> Column:
    column = _simulated(" × ".join(map(str, hidden)))
    if list(hidden) == methods.SIMULATED["paper"].options["hidden"]:
        return column
    options = {**column.options, "encoder": "channelwise", "hidden": list(hidden)}
    return replace(column, options=options, only=("paper", "nmca"))


_SAMPLES = _dist_table(
    "Table II: dist by number of training rows",
    [_simulated(f"{n:,}", n_samples=n) for n in (500, 1000, 2000, 5000, 10_000)],
    methods.DEEP,
    paper=(0.101, 0.035, 0.030, 0.017, 0.009),
    dcca=(0.799, 0.523, 0.316, 0.165, 0.129),
    dccae=(0.817, 0.530, 0.310, 0.183, 0.118),
    kcca=(0.998, 0.998, 0.999, 0.989, 0.986),
    cca=(0.987, 0.993, 0.988, 0.998, 0.978),
    pca=(0.987, 0.999, 0.993, 0.998, 0.992),
)
# The paper repeats its first experiment in Tables II to IV.
_FIRST = {name: figures[1] for name, figures in _SAMPLES.published.items()}
_WEAK = {"paper": 0.064, "dcca": 0.999, "dccae": 0.998, "kcca": 0.999, "cca": 0.998, "pca": 0.997}
_DIGIT_VIEWS = ["fou", "kar", "zer"]
_TWO_VIEW_ROWS = [name for name in methods.DIGITS if name != "dgcca"]

TABLES = {
    "1": PaperTable(
        "Table I: dist on the paper's simulation",
        "synthetic",
        methods.SIMULATED | methods.DEEP | methods.ABLATION,
        [
            _simulated("Authors' matrices"),
            _simulated("The same, test rows", "fresh"),
            replace(
                _simulated("Random matrices", mixing="random"),
                only=[*methods.SIMULATED, "dcca-channelwise"],
            ),
        ],
        {name: (mean,) for name, mean in {**_FIRST, "no-zero-mean": 0.998}.items()},
    ),
    "2": _SAMPLES,
    "3": _dist_table(
        "Table III: dist by shared component to interference ratio",
        [_simulated("-10 dB"), _simulated("-20 dB", scir_db=-20)],
        methods.DEEP | methods.DEMO,
        **{name: (mean, _WEAK[name]) for name, mean in _FIRST.items()},
    ),
    "4": _dist_table(
        "Table IV: dist by each channel's hidden layers",
        [_network(n) for n in (256, 1024, 4096)] + [_network(n, n, n) for n in (16, 32, 64)],
        {},
        paper=(_FIRST["paper"], 0.039, 0.053, 0.058, 0.048, 0.058),
    ),
    "5": _dist_table(
        "Table V: dist by number of shared components",
        [_simulated(f"K = {k}", n_components=k) for k in (1, 2, 3, 4)],
        {},
        paper=(0.032, 0.016, 0.015, 0.015),
    ),
    "6": PaperTable(
        "Table VI: classification error (%) on the face data, as the mean of EEG's and MEG's",
        "faces",
        {name: row for name, row in methods.FACES.items() if name != "dgcca"},
        [
            Column(f"{split} {name}", name.lower(), {"test_fraction": test}, {"n_components": 5})
            for split, test in (("90/5/5", 0.05), ("80/5/15", 0.15))
            for name in ("SVM", "logistic")
        ],
        {
            "paper": (28.91, 28.44, 32.20, 31.19),
            "dcca": (40.55, 38.61, 39.43, 40.47),
            "dccae": (41.40, 38.58, 40.06, 41.01),
            "kcca": (43.65, 43.46, 39.99, 40.67),
            "cca": (47.59, 46.84, 40.79, 41.30),
            "pca": (47.07, 46.48, 41.47, 42.29),
            "raw": (45.79, 46.58, 43.70, 41.73),
        },
        seeds=5,
        decimals=1,
    ),
    "7": PaperTable(
        "Table VII: spectral clustering accuracy (%) of each view of the test digits",
        "digits",
        methods.DIGITS,
        [
            Column(f"{view} (+ {other})", view, {"views": list(pair)}, only=_TWO_VIEW_ROWS)
            for pair in combinations(_DIGIT_VIEWS, 2)
            for view, other in (pair, pair[::-1])
        ]
        + [Column(f"{view} (all three)", view, {"views": _DIGIT_VIEWS}) for view in _DIGIT_VIEWS],
        {
            "paper": (73.40, 72.90, 71.15, 71.05, 70.35, 66.15, 74.20, 77.05, 73.60),
            "dcca": (72.90, 72.10, 69.70, 72.00, 60.55, 62.15),
            "dccae": (69.80, 71.30, 67.35, 68.80, 62.15, 59.20),
            "kcca": (71.80, 71.65, 73.55, 72.80, 63.65, 59.45),
            "cca": (69.45, 65.55, 72.70, 68.05, 68.60, 64.15, 62.85, 71.50, 66.20),
            "pca": (52.10, 65.75, 52.10, 51.05, 65.75, 51.05, 52.10, 65.75, 51.05),
            "raw": (51.55, 64.15, 51.55, 50.05, 64.15, 50.05, 51.55, 64.15, 50.05),
        },
        seeds=5,
        decimals=1,
    ),
    "figure5": _dist_table(
        "Figure 5: dist by strength of the distortion αx³ + x",
        [
            _simulated(f"α = {a}", n_components=3, sources="gaussian", distortion="cubic", alpha=a)
            for a in (0.01, 0.05, 0.1, 0.5, 1.0)
        ],
        {},
        paper=(0.011, 0.014, 0.019, 0.158, 0.345),
    ),
    "isa": PaperTable(
        "The separation theorem: Amari index on 2,000 rows of each class of sources",
        "isa",
        methods.ISA,
        [Column(name, data={"source_name": name, "n_rows": 2000}) for name in SOURCE_NAMES],
        {},
    ),
}
