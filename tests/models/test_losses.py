"""The CCA objectives against their papers' formulas, in NumPy."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power, orth, subspace_angles
from torch.testing import assert_close

from nmca_lightning.models.losses import cca_loss, gcca_loss


def embeddings(n_views, n_rows=60):
    common = torch.randn(n_rows, 3, dtype=torch.float64)
    mixings = torch.randn(n_views, 3, 3, dtype=torch.float64)
    return [(common @ m + torch.randn_like(common) + 2).requires_grad_() for m in mixings]


def centred(views):
    return [(view - view.mean(dim=0)).detach().numpy() for view in views]


def test_value_and_gradient_follow_andrew_et_al():
    views = embeddings(2)
    x, y = centred(views)
    white_x, white_y = (fractional_matrix_power(h.T @ h, -0.5) for h in (x, y))
    left, correlations, right = np.linalg.svd(white_x @ x.T @ y @ white_y)
    a, b = white_x @ left, white_y @ right.T
    loss = cca_loss(views, ridge=0)
    loss.backward()
    assert loss.item() == pytest.approx(-correlations.sum(), abs=1e-10)
    np.testing.assert_allclose(views[0].grad, (x @ a * correlations - y @ b) @ a.T, atol=1e-10)
    np.testing.assert_allclose(views[1].grad, (y @ b * correlations - x @ a) @ b.T, atol=1e-10)


def test_three_views_average_their_pairs():
    views = embeddings(3)
    sums = [np.cos(subspace_angles(*pair)).sum() for pair in combinations(centred(views), 2)]
    assert cca_loss(views).item() == pytest.approx(-np.mean(sums), abs=1e-3)


def test_gcca_is_the_error_of_predicting_the_best_common_target():
    views = embeddings(3)
    bases = [orth(view) for view in centred(views)]
    target = np.linalg.svd(np.hstack(bases))[0][:, :3]
    error = sum(np.sum((target - basis @ basis.T @ target) ** 2) for basis in bases)
    assert gcca_loss(views, ridge=0).item() == pytest.approx(error, abs=1e-10)


@pytest.mark.parametrize("loss", [cca_loss, gcca_loss])
class TestEveryLoss:
    def test_gradient_matches_finite_differences(self, loss):
        assert torch.autograd.gradcheck(lambda *views: loss(views), embeddings(3, 12))

    def test_scale_and_offset_do_not_matter(self, loss):
        x, y = embeddings(2)
        assert_close(loss([1e-9 * x, 1e6 * y + 1e7]), loss([x, y]))

    @pytest.mark.parametrize("case", ["repeated", "one row", "two rows", "constant", "missing"])
    def test_degenerate_batches_stay_finite(self, loss, case):
        x, y = torch.randn(2, 8, 4)
        white = torch.cat([torch.eye(4), -torch.eye(4)])
        views = {
            "repeated": [white, white],
            "one row": [x[:1], y[:1]],
            "two rows": [x[:2], y[:2]],
            "constant": [x, torch.ones_like(y)],
            "missing": [x, y * torch.nan],
        }[case]
        views = [view.clone().requires_grad_() for view in views]
        value = loss(views)
        assert value.isfinite()
        assert all(part.isfinite().all() for part in torch.autograd.grad(value, views))

    def test_a_missing_row_counts_as_the_mean_and_gets_no_gradient(self, loss):
        x, y = embeddings(2)
        lacking, filled = y.detach().clone(), y.detach().clone()
        lacking[:5], filled[:5] = torch.nan, filled[5:].mean(dim=0)
        value = loss([x, lacking.requires_grad_()])
        value.backward()
        assert_close(value, loss([x, filled]))
        assert not lacking.grad[:5].any()
