"""The way through a solved fit: what it imports, and what it does only once."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from nmca_lightning import SharedComponents
from nmca_lightning._data import rows
from nmca_lightning._pipeline import solved
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.errors import InputError

WITHOUT_LIGHTNING = """
import sys
import numpy as np
from nmca_lightning import SharedComponents

rng = np.random.default_rng(0)
views = list(rng.normal(size=(200, 1)) + rng.normal(size=(2, 200, 4)))
for model in ("spline", "cca", "kcca", "pca", "auto"):
    fit = SharedComponents("auto", model).fit(views)
    fit.shared(views), fit.predict_view([views[0], None], 1), fit.save("fit.ckpt")
assert not {"lightning", "torchmetrics", "torchvision"} & set(sys.modules)
assert fit.model_.n_components and "lightning" in sys.modules
"""


def test_a_solved_fit_imports_lightning_only_for_its_module(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_LIGHTNING], check=True, cwd=tmp_path)


@pytest.mark.parametrize("n_components", [2, "auto"])
def test_a_fit_holds_one_contest_and_searches_for_the_design_once(n_components):
    with (
        mock.patch.object(solved, "hold_contest", wraps=solved.hold_contest) as contest,
        mock.patch.object(rows, "find_design", wraps=rows.find_design) as search,
    ):
        SharedComponents(n_components).fit(Synthetic(400, n_held_out=0).data.views)
    assert (contest.call_count, search.call_count) == (1, 1)


def two_sources(n_rows=300):
    rng = np.random.default_rng(0)
    signal = rng.laplace(size=(n_rows, 2)) @ rng.normal(size=(2, 2, 6))
    return list(signal + rng.normal(size=signal.shape))


def test_a_failed_fit_leaves_nothing_that_passes_for_fitted():
    views = two_sources()
    fit = SharedComponents(2, "cca").fit(views)
    with pytest.raises(InputError):
        fit.fit([views[0], np.ones((300, 3))])
    with pytest.raises(NotFittedError):
        check_is_fitted(fit)


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_scikit_learns_global_output_changes_no_fit(output):
    views = two_sources()
    expected = SharedComponents(2, isa=True).fit(views).shared(views)
    with config_context(transform_output=output):
        found = SharedComponents(2, isa=True).fit(views).shared(views)
    np.testing.assert_allclose(found, expected)
