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
from torch.utils._pytree import tree_leaves

from nmca_lightning import SharedComponents
from nmca_lightning._estimator import fitting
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


class OtherDevice(TorchFunctionMode):
    """Stands in for a GPU. Tensors that are sent to "meta" stay in memory, but are marked, and as
    on a GPU they mix neither with other tensors nor with NumPy.

    Attributes:
        strays: Where that was tried.
    """

    def __init__(self):
        super().__init__()
        self.strays, self.n_calls = set(), 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, meta = dict(options or {}), torch.device("meta")
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **options)
        given = [x for x in tree_leaves([arguments, options]) if isinstance(x, torch.Tensor)]
        marks = [hasattr(tensor, "is_away") for tensor in given]
        is_away, name = any(marks), function.__name__
        self.n_calls += is_away
        if name == "__get__" and is_away:
            answers = {"device": meta, "is_cpu": False}
            return answers.get(function.__self__.__name__) or (
                function.__self__.__name__ != "is_cpu" and self.mark(function(*arguments), True)
            )
        places = [x for x in (*arguments, options.get("device")) if isinstance(x, torch.device)]
        if places or name == "cpu" or isinstance(options.get("device"), str):
            is_away = meta in places
            arguments = [
                torch.device("cpu") if isinstance(x, torch.device) else x for x in arguments
            ]
            options |= {"device": "cpu"} if "device" in options else {}
        elif name == "to":
            is_away = marks[-1]
        elif (name in ("numpy", "__array__") and is_away and not options.get("force")) or (
            is_away
            and not (marks[0] and "item__" in name)
            and any(x.ndim and not mark for x, mark in zip(given, marks, strict=True))
        ):
            frames = [f for f in traceback.extract_stack() if "nmca_lightning" in f.filename]
            self.strays.add(f"{frames[-1].filename}:{frames[-1].lineno}")
        found = function(*arguments, **options)
        if given and found is given[0] and marks[0] != is_away:
            found = found.clone()
        return self.mark(found, is_away)

    def mark(self, found, is_away):
        for tensor in tree_leaves(found) if is_away else ():
            if isinstance(tensor, torch.Tensor):
                tensor.is_away = True
        return found


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("fine", "pca")])
def test_the_solvers_make_no_tensor_elsewhere(case, monkeypatch):
    monkeypatch.setattr(fitting, "_checked_device", torch.device)
    views, options, given = CASES[case]()
    with OtherDevice() as device:
        fit = SharedComponents("auto", device="meta", **options).fit(views, **given)
        n_calls = device.n_calls
        fit.shared(views, **given)
    assert not device.strays, "\n".join(device.strays)
    assert device.n_calls == n_calls > 0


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
