"""Studies drawn at random from every option, each with one strong source."""

import io
import json
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from nmca_lightning import SharedComponents, load
from nmca_lightning.cli import analyze
from nmca_lightning.datamodules import ArrayViews
from nmca_lightning.errors import InputError
from nmca_lightning.models import SplineNMCA
from nmca_lightning.training.trainers import fit_quietly


def draw(seed: int) -> tuple[list[np.ndarray], dict, dict, list[str]]:
    """The views, the estimator's options, the arguments of its fit, and the features drawn."""
    rng, drawn = np.random.default_rng(seed), []

    def has(feature: str, chance: float = 0.25) -> bool:
        drawn.extend([feature] * (rng.random() < chance))
        return feature in drawn

    n_rows, options, given = int(rng.integers(150, 500)), {}, {}
    widths = rng.choice([3, 8, 20, 60], rng.choice([2, 2, 3, 4]))
    source = rng.normal(size=n_rows)
    has_lags = has("lags", 0.15)
    source = np.sort(source) if has("sorted") else source
    views = [
        source[:, None] * rng.choice([-1, 1], n) * rng.uniform(1, 2, n)
        + rng.normal(size=(n_rows, n))
        for n in widths
    ]
    if has("groups", 0.4):
        groups = rng.integers(rng.integers(1, 41), size=n_rows)
        # Lags stop where a group ends.
        given["groups"] = groups = np.sort(groups) if has_lags else groups
        views = [view + rng.normal(0, 0.5, (40, view.shape[1]))[groups] for view in views]
    if has("covariates"):
        age, site = rng.normal(size=n_rows), rng.integers(3, size=n_rows)
        given["covariates"] = pd.DataFrame({"age": age, "site": [f"site {n}" for n in site]})
        views = [view + np.c_[age, site] @ rng.normal(0, 0.5, (2, view.shape[1])) for view in views]
    if has("counts"):
        views = [rng.poisson(np.exp(2 + view / 2)).astype(float) for view in views]
        options["depth"] = [bool(n >= 20) for n in widths] if has("depth", 0.5) else False
    if has("outlier"):
        views[0][rng.integers(n_rows), 0] = 100 * np.abs(views[0]).max()
    if has("gaps"):
        views = [np.where(rng.random(view.shape) < 0.05, np.nan, view) for view in views]
    if has("missing views"):
        for view in views:
            view[rng.random(n_rows) < 0.1] = np.nan
    if has("sparse", 0.15):
        options["n_selected"] = 3
    if has_lags:
        options["lags"] = [range(3), *[None] * (len(views) - 1)]
    if not has("analyze", 0.1):
        has("Trainer", 0.1)
    return views, options, given, drawn


def _analyze(views: list, options: dict, given: dict, folder: Path) -> SharedComponents:
    paths = [folder / f"view{number}.npy" for number in range(len(views))]
    for path, view in zip(paths, views, strict=True):
        np.save(path, view)
    arguments = [*paths, "--out", folder / "out", "--overwrite"]
    for name, values in given.items():
        table = pd.DataFrame({"subject": values} if name == "groups" else values)
        table.to_csv(path := folder / f"{name}.csv", index=False)
        arguments += [f"--{name}", f"{path}:{','.join(table)}"]
    for name, value in options.items():
        arguments += [f"--{name}", json.dumps(value, default=list)]
    command, sink = ["nmca", "analyze", *map(str, arguments)], io.StringIO()
    with patch.object(sys, "argv", command), redirect_stdout(sink), redirect_stderr(sink):
        analyze.run()
    return SharedComponents.load(folder / "out" / "model.ckpt")


def _train(views: list, options: dict, given: dict, folder: Path) -> None:
    """A Trainer has no depth, and gives no p-values or shares."""
    data = ArrayViews(views, lags=options.get("lags"), **given)
    model = SplineNMCA(data.view_shapes, 1, options.get("n_selected"))
    fit_quietly(model, data, enable_progress_bar=False)
    assert model.record.score > 0.5, "the source was missed"
    model.save(folder / "model.ckpt")
    found = (m.shared(views, given.get("covariates")) for m in (model, load(folder / "model.ckpt")))
    np.testing.assert_array_equal(*found)


def check(seed: int, folder: Path) -> None:
    """The source is found, the shares are possible, and a saved fit gives the same answers."""
    views, options, given, drawn = draw(seed)
    if "Trainer" in drawn:
        return _train(views, options, given, folder)
    if "analyze" in drawn:
        fit = _analyze(views, options, given, folder)
    else:
        fit = SharedComponents("auto", progress=False, **options).fit(views, **given)
    assert fit.n_components_, f"the verdict is {fit.evidence_.verdict}"
    shares = fit.variance_split_.to_numpy()
    assert ((shares >= 0) & (shares <= 1)).all(), "a share is impossible"
    fit.save(path := folder / f"{seed}.ckpt")
    saved = SharedComponents.load(path)
    np.testing.assert_array_equal(saved.shared(views, **given), fit.shared(views, **given))


def random_studies(cases: int = 500, seed: int = 1000) -> None:
    """List the random studies whose strong source is missed, or in which anything else fails."""
    failures = refusals = 0
    with tempfile.TemporaryDirectory() as folder:
        for case in range(seed, seed + cases):
            try:
                check(case, Path(folder))
            except Exception as error:
                refusals += isinstance(error, InputError)
                failures += not isinstance(error, InputError)
                print(case, draw(case)[3], repr(error)[:200], flush=True)
    print(f"{failures} of {cases} failed, and {refusals} were refused with an InputError")
