"""Exported models give the original's answers for any number of rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from nmca_lightning import SharedComponents, load
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.views import covariate_codes

CASES = {
    "fine curves": ("spline", {}),
    "noisy sensors": ("spline", {"noise": 0.05, "n_channels": 3}),
    "dcca": ("dcca", {"noise": 0.3, "distortion": "none"}),
    "nmca": ("nmca", {"noise": 0.3, "distortion": "none"}),
    "kcca": ("kcca", {"noise": 0.3}),
}


@pytest.fixture(scope="module", params=CASES)
def exported(request, tmp_path_factory):
    """A model that has just been loaded, and views with gaps."""
    name, data = CASES[request.param]
    views = Synthetic(300, n_held_out=0, **data).data.views
    options = ({"hidden": [4]}, {"max_steps": 2}) if name in ("dcca", "nmca") else ()
    path = tmp_path_factory.mktemp("export") / "model.ckpt"
    SharedComponents(2, name, 0, *options, assess=False, predictor=False).fit(views).model_.save(
        path
    )
    assert (tolerance(load(path)) > 1e-5) == (request.param == "noisy sensors")
    views = [torch.tensor(view) for view in views]
    views[0][3, 1] = views[1][5] = torch.nan
    return path, views


def tolerance(model):
    """A sensor model infers in single precision, and its graph in double."""
    return 1e-3 if any(choice["kind"] == "sensor" for choice in model.record.curves) else 1e-5


def test_torch_export(exported):
    model, views = load(exported[0]), [view.float() for view in exported[1]]
    rows = ([{0: torch.export.Dim("rows")}] * 2,)
    program = torch.export.export(model, ([view[10:14] for view in views],), dynamic_shapes=rows)
    for some in (views, [view[:1] for view in views]):
        assert_close(
            program.module()(some), model(some), atol=tolerance(model), rtol=0, equal_nan=True
        )


def test_onnx(exported):
    runtime = pytest.importorskip("onnxruntime")
    model, views = load(exported[0]), [view.float() for view in exported[1]]
    model.to_onnx("model.onnx", [view[10:14] for view in views])
    session = runtime.InferenceSession("model.onnx")
    for some in (views, [view[:1] for view in views]):
        found = session.run(None, {f"view{n}": view.numpy() for n, view in enumerate(some)})
        np.testing.assert_allclose(found, torch.stack(model(some)).detach(), atol=tolerance(model))


def counts():
    rng = np.random.default_rng(0)
    source, depth = rng.normal(size=(2, 150, 1))
    return [rng.poisson(np.exp(2 + depth / 3 + source * rng.normal(size=w) / 2)) for w in (4, 3)]


def run_exported(fit, sample, views, **more):
    runtime = pytest.importorskip("onnxruntime")
    fit.model_.to_onnx("model.onnx", sample)
    inputs = {f"view{n}": np.asarray(view) for n, view in enumerate(views)}
    return runtime.InferenceSession("model.onnx").run(None, inputs | more)


def small(name="cca", **options):
    return SharedComponents(1, name, assess=False, predictor=False, **options)


def test_onnx_with_lags_takes_the_series():
    views = [view.astype(np.float32) for view in counts()]
    fit = small("spline", lags=[[-2, 0, 3], None]).fit(views)
    views[0][20] = views[0][30, 1] = np.nan
    found = run_exported(fit, None, views)
    np.testing.assert_allclose(found, fit.transform(views), atol=1e-5)


def test_onnx_from_counts_and_data_frames():
    first, second = counts()
    frame, second = pd.DataFrame(first).add_prefix("gene"), second.astype(np.int32)
    fit = small("spline", depth=[False, True]).fit([frame, second])
    found = run_exported(fit, [frame.assign(id="a")[:1], second], [first, second])
    np.testing.assert_allclose(found, fit.transform([first, second]), atol=1e-5)


def test_onnx_with_covariates_and_the_offsets_of_groups():
    views, rng = [view.astype(float) for view in counts()], np.random.default_rng(1)
    people = pd.DataFrame({"site": rng.choice([*"abc"], 150), "age": rng.uniform(20, 70, 150)})
    groups = np.arange(150) // 30
    offsets = [30 * rng.normal(size=(10, view.shape[1]))[groups] for view in views]
    views = [
        x + people[["age"]].to_numpy() / 5 + own for x, own in zip(views, offsets, strict=True)
    ]
    fit = small().fit(views, groups=groups, covariates=people)
    assert fit.model_.record.centres_groups
    people.loc[3, "age"] = np.nan
    found = run_exported(fit, views, views, covariates=covariate_codes(people))
    np.testing.assert_allclose(found, fit.transform(views, people), atol=1e-5)
