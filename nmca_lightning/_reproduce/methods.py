"""The rows of the tables: the paper's algorithm and baselines, and our defaults."""

from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

import yaml

_CONFIG = yaml.safe_load((files("nmca_lightning") / "configs" / "paper.yaml").read_text("utf-8"))
PAPER_DATA: dict[str, Any] = {k: v for k, v in _CONFIG["data"]["init_args"].items() if k != "seed"}


@dataclass(frozen=True)
class Method:
    """A table's row.

    Attributes:
        model, options, trainer, data, search: What it adds to each column's trials.
        score: The part of a trial's result that it shows, if the column does not say.
    """

    label: str
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    search: dict[str, list[Any]] = field(default_factory=dict)
    score: str = ""

    def but(self, label: str = "", **options: Any) -> "Method":
        return replace(self, label=label or self.label, options={**self.options, **options})


_PAPER = Method("Paper's algorithm", "nmca", _CONFIG["model"]["init_args"], _CONFIG["trainer"])
_OURS = {
    "spline": Method("SplineNMCA (default)", "spline"),
    "nmca": Method("NMCA (default)", "nmca"),
}
_SOLVED = {name: Method(name.upper(), name) for name in ("kcca", "cca", "pca")}


def _like(paper: Method, model: str, label: str) -> Method:
    """A deep baseline with the networks, the start and the steps of the paper's algorithm."""
    lacks = {"procrustes_every", *["reconstruction_weight"] * (model == "dcca")}
    options = {name: value for name, value in paper.options.items() if name not in lacks}
    return replace(paper, label=label, model=model, options=options)


SIMULATED = {"paper": _PAPER, **_OURS, **_SOLVED}
_CHANNELWISE = {
    f"{name}-channelwise": _like(_PAPER, name, f"{name.upper()}, channel-wise")
    for name in ("dcca", "dccae")
}
# The paper does not describe its baselines' networks here. These give its figures.
DEEP = {
    name: _like(_PAPER, name, f"{name.upper()}, fully connected").but(
        encoder="mlp", input_noise=0.0, averaging_steps=1
    )
    for name in ("dcca", "dccae")
} | _CHANNELWISE
_DEMO = replace(_PAPER, trainer={"max_steps": 20_000}, data={"n_samples": 2000}).but(
    "Paper's algorithm, demo's settings", hidden=[128], procrustes_every=200, scaling=None
)
DEMO = {"demo": _DEMO, "dcca-demo": _like(_DEMO, "dcca", "DCCA, channel-wise, demo's settings")}
ABLATION = {"no-zero-mean": _PAPER.but("Paper's algorithm without zero mean", zero_mean=False)}

# Section V-C: fully connected networks, whose best state the validation rows choose.
_PAPER_MLP = replace(_PAPER, trainer={}, data={"batch_size": PAPER_DATA["batch_size"]}).but(
    n_components=None, encoder="paper", hidden=None, reconstruction_weight=1e-6, keep_best=True
)
_CHANNELS = {
    "pca": Method("PCA, 90% of the energy", options={"standardise": True, "energy": 0.9}),
    "raw": Method("Raw channels"),
    "standardised": Method("Standardised channels", options={"standardise": True}),
}
_DEFAULTS = {name: Method(name.upper(), name) for name in ("dcca", "dccae", "dgcca")}
FACES = {"paper": _PAPER_MLP, **_OURS, **_DEFAULTS, **_SOLVED, **_CHANNELS}


def _searched(model: str, batch_size: int, **options: Any) -> Method:
    """The winner of ``python -m benchmarks training search``."""
    return Method(model.upper(), model, options, data={"batch_size": batch_size})


DIGITS = FACES | {
    "dcca": _searched("dcca", 256, hidden=[512], learning_rate=1e-3, input_noise=0.25),
    "dccae": _searched("dccae", 64, weight_decay=0.05, reconstruction_weight=0.03, input_noise=0.5),
    "dgcca": _searched(
        "dgcca", 64, dropout=0.1, learning_rate=1e-3, weight_decay=0.05, input_noise=0.5
    ),
    "paper": replace(
        _PAPER_MLP,
        trainer={"max_steps": 2000},
        search={
            # The paper's last is 50, but zer has 47 channels.
            "n_components": [2, 5, 10, 20, 47],
            "reconstruction_weight": [1e-3, 1e-4, 1e-5, 1e-6],
        },
    ),
}

ISA = {
    "two-step": Method("Theorem's two steps", score="two_step"),
    "isa": Method("ISA (default)", score="isa"),
    "fastica": Method("FastICA, given the groups", score="fastica"),
    "groups": Method("Right groups, nothing given", score="right_groups"),
}
