"""The rows of the tables. No method is tuned: each has the paper's settings or its defaults."""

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
        model, options, trainer, data: What it adds to each column's trials.
        score: The part of a trial's result that it shows, if the column does not say.
    """

    label: str
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    score: str = ""

    def but(self, label: str = "", **options: Any) -> "Method":
        return replace(self, label=label or self.label, options={**self.options, **options})


_PAPER = Method("Paper's algorithm", "nmca", _CONFIG["model"]["init_args"], _CONFIG["trainer"])
_OURS = {
    "spline": Method("SplineNMCA (default)", "spline"),
    "nmca": Method("NMCA (default)", "nmca"),
}
_DEEP = {name: Method(name.upper(), name) for name in ("dcca", "dccae")}
_SOLVED = {name: Method(name.upper(), name) for name in ("kcca", "cca", "pca")}

# The deep baselines get NMCA's networks: MLPs know nothing of the model, and do worse on it.
SIMULATED = {
    "paper": _PAPER,
    **_OURS,
    **{name: method.but(encoder="channelwise") for name, method in _DEEP.items()},
    **_SOLVED,
}
ABLATIONS = {
    "no-zero-mean": _PAPER.but("Paper's algorithm without zero mean", zero_mean=False),
    "dcca-mlp": _DEEP["dcca"].but("DCCA with MLPs"),
}

# Section V-C: plain MLPs that stop on the validation rows. The paper gives no dropout rate.
_PAPER_MLP = replace(_PAPER, trainer={}, data={"batch_size": PAPER_DATA["batch_size"]}).but(
    n_components=None,
    encoder="mlp",
    hidden=[256] * 3,
    dropout=0.1,
    reconstruction_weight=1e-6,
    input_noise=0.0,
    averaging_steps=1,
    keep_best=True,
)
REAL = {"paper": _PAPER_MLP, **_OURS, **_DEEP, **_SOLVED, "raw": Method("Raw channels")}
MANY_VIEWS = {"dgcca": Method("DGCCA", "dgcca")}

ISA = {
    "two-step": Method("Theorem's two steps", score="two_step"),
    "isa": Method("ISA (default)", score="isa"),
    "fastica": Method("FastICA, given the groups", score="fastica"),
    "groups": Method("Right groups, nothing given", score="right_groups"),
}
