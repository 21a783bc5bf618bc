"""Exported models give the original's answers for any number of rows."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nmca_lightning import SharedComponents, load
from nmca_lightning.datamodules import Synthetic

CASES = {
    "fine curves": ("spline", {}),
    "noisy sensors": ("spline", {"noise": 0.05}),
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
    views = [torch.tensor(view) for view in views]
    views[0][3, 1] = views[1][5] = torch.nan
    return path, views


def test_torch_export(exported):
    model, views = load(exported[0]), [view.float() for view in exported[1]]
    rows = ([{0: torch.export.Dim("rows")}] * 2,)
    program = torch.export.export(model, ([view[10:14] for view in views],), dynamic_shapes=rows)
    for some in (views, [view[:1] for view in views]):
        assert_close(program.module()(some), model(some), atol=1e-5, rtol=0, equal_nan=True)


def test_onnx(exported):
    runtime = pytest.importorskip("onnxruntime")
    model, views = load(exported[0]), [view.float() for view in exported[1]]
    model.to_onnx("model.onnx", [view[10:14] for view in views])
    session = runtime.InferenceSession("model.onnx")
    for some in (views, [view[:1] for view in views]):
        found = session.run(None, {f"view{n}": view.numpy() for n, view in enumerate(some)})
        np.testing.assert_allclose(found, torch.stack(model(some)).detach(), atol=1e-5)
