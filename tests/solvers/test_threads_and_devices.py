"""Where the solvers run: on the user's threads and on the device that is asked for."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from recovery import dist
from threadpoolctl import threadpool_info
from torch.overrides import TorchFunctionMode

from nmca_lightning import SharedComponents
from nmca_lightning._numerics import threads
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.errors import InputError


def noisy(n_rows=400, n_views=2, width=8, noise=0.05, **options):
    return Synthetic(n_rows, 2, n_views, width, noise=noise, n_held_out=0, **options).data.views


def linear(n_rows, *widths):
    rng = np.random.default_rng(0)
    source = rng.normal(size=(n_rows, 2))
    return [source @ rng.normal(size=(2, n)) + rng.normal(size=(n_rows, n)) for n in widths]


def with_gaps(views):
    rng = np.random.default_rng(0)
    return [np.where(rng.random(view.shape) < 0.05, np.nan, view) for view in views]


PEOPLE = pd.DataFrame({"age": np.sin(np.arange(300.0)), "site": list("abc") * 100})
CASES = {
    "fine": lambda: (noisy(noise=0), {}, {}),
    "joint sensors": lambda: (noisy(), {}, {}),
    "arrays with gaps": lambda: (with_gaps(map(np.tanh, linear(300, 20, 20, 20))), {}, {}),
    "kernel": lambda: (with_gaps(linear(300, 5, 5)), {"model": "auto"}, {}),
    "wide": lambda: (linear(700, 800, 10), {"model": "cca"}, {}),
    "pca": lambda: (linear(50, 80, 10), {"model": "pca"}, {}),
    "covariates": lambda: (
        linear(300, 5, 5),
        {},
        {"covariates": PEOPLE, "groups": PEOPLE.index % 4},
    ),
    "sparse counts": lambda: (
        [np.exp(view / 2).round() for view in linear(200, 30, 30)],
        {"n_selected": 5, "depth": True},
        {},
    ),
    "lags": lambda: (linear(400, 3, 3), {"lags": [range(3), None]}, {}),
}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def settings():
    return torch.get_num_threads(), [pool["num_threads"] for pool in threadpool_info()]


def test_threads_change_no_result(two_threads, monkeypatch):
    views = CASES["arrays with gaps"]()[0]
    alone = SharedComponents("auto").fit(views)
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    together = SharedComponents("auto").fit(views)
    np.testing.assert_array_equal(together.shared(views), alone.shared(views))
    np.testing.assert_array_equal(together.p_values_, alone.p_values_)


def test_the_users_threads_are_left_as_they_were(two_threads):
    views = linear(200, 4, 4)
    SharedComponents(1).fit(views)
    before = settings()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda k: SharedComponents(k).fit(views).shared(views), [1, 2, 3]))
    with pytest.raises(InputError):
        SharedComponents(50).fit(views)
    assert settings() == before
    assert before[0] == 2


class Strays(TorchFunctionMode):
    """Notes where a solver leaves for NumPy, or asks for the CPU."""

    def __init__(self):
        super().__init__()
        self.callers = set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.Tensor.numpy, torch.Tensor.cpu) or options.get("device") == "cpu":
            frame = traceback.extract_stack(limit=2)[0]
            if "nmca_lightning/solvers" in frame.filename or "_numerics" in frame.filename:
                self.callers.add(frame.name)
        return function(*arguments, **options)


@pytest.mark.parametrize("case", ["joint sensors", "wide", "sparse counts"])
def test_the_solvers_make_no_tensor_elsewhere(case):
    views, options, given = CASES[case]()
    with Strays() as strays:
        SharedComponents(2, assess=False, predictor=False, **options).fit(views, **given)
    # One sorts a tensor that is on the CPU anyway, and one draws the same numbers for any device.
    assert strays.callers
    assert strays.callers <= {"sort_rows", "seeded_normal"}


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="device must be one of 'cpu'"):
        SharedComponents(device="cuda:99").fit(linear(50, 3, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_finds_what_the_cpu_finds(case, tmp_path):
    views, options, given = CASES[case]()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cpu, gpu = (
        SharedComponents(2, device=d, **options).fit(views, **given) for d in ("cpu", "cuda")
    )
    assert torch.cuda.max_memory_allocated() > before
    gpu.save(tmp_path / "fit.ckpt")
    found = SharedComponents.load(tmp_path / "fit.ckpt").shared(views, **given)
    assert dist(found[3:], cpu.shared(views, **given)[3:]) < 0.05
    np.testing.assert_allclose(gpu.correlations_, cpu.correlations_, atol=0.02)
