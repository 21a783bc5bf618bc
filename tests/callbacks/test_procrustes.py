"""Equation 19, and when it is solved."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback
from scipy.linalg import polar
from torch.testing import assert_close

from nmca_lightning.callbacks.procrustes import ProcrustesUpdate
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.errors import CollapseError, InputError
from nmca_lightning.models import NMCA
from nmca_lightning.solvers.procrustes import solve_procrustes
from nmca_lightning.training.trainers import fit_quietly


@given(st.integers(10, 200), st.integers(1, 6), st.integers(0, 2**31))
def test_target_meets_both_constraints_and_is_the_optimum(n_rows, n_components, seed):
    rng = np.random.default_rng(seed)
    summed = rng.normal(5, rng.uniform(0.1, 10, n_components), (n_rows, n_components))
    target = solve_procrustes(torch.from_numpy(summed)).numpy()
    np.testing.assert_allclose(target.mean(axis=0), 0, atol=1e-10)
    np.testing.assert_allclose(target.T @ target / n_rows, np.eye(n_components), atol=1e-10)
    # By von Neumann's trace inequality, no feasible U exceeds this.
    bound = n_rows**0.5 * np.linalg.norm(summed - summed.mean(axis=0), "nuc")
    assert np.sum(target * summed) == pytest.approx(bound, rel=1e-10)


def test_the_ablation_keeps_the_mean():
    summed = torch.randn(50, 3, dtype=torch.float64) + 4
    target = solve_procrustes(summed, zero_mean=False)
    np.testing.assert_allclose(target, 50**0.5 * polar(summed.numpy())[0], atol=1e-10)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (torch.zeros_like, "spans 0 directions"),
        (lambda x: 1 + 1e-7 * x, "spans 0 directions"),
        (lambda x: x[:, [0, 1, 1]], "spans 2 directions"),
        (lambda x: x / 0, "no longer finite"),
    ],
)
def test_a_collapsed_embedding_is_refused(damage, message):
    with pytest.raises(CollapseError, match=message):
        solve_procrustes(damage(torch.randn(50, 3)))


def test_the_interval_must_be_positive():
    with pytest.raises(InputError, match="1 or more steps"):
        NMCA([5, 5], procrustes_every=0)


class TargetWatch(Callback):
    """Notes the step of each new U, and checks it on the rows that it was solved for."""

    def __init__(self):
        self.steps, self.seen = [], None

    def on_before_backward(self, trainer, model, *_):
        if model.target is self.seen:
            return
        self.seen, rows = model.target, model.target.rows
        self.steps.append(trainer.global_step)
        views = trainer.datamodule.rows("train").take(None if rows is None else rows.numpy()).views
        with torch.no_grad():
            parts = [
                (tower, model.predictor.inputs(n, views)) for n, tower in enumerate(model.towers)
            ]
            summed = sum(tower(view.float()) for tower, view in parts)
        expected = len(summed) ** 0.5 * polar((summed - summed.mean(dim=0)).numpy())[0]
        assert_close(model.target.values, torch.from_numpy(expected), atol=1e-4, rtol=0)

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if (rows := model.target.rows) is not None:
            assert torch.isin(batch.rows, rows).all()
            assert len(rows) <= 1000 * trainer.accumulate_grad_batches


def update_steps(max_steps, accumulate=1, callbacks=(), n_rows=230, **options):
    # An epoch of 23 batches lines up with neither the interval nor the accumulation.
    data, watch = Synthetic(n_rows, n_held_out=50, batch_size=10), TargetWatch()
    model = NMCA([5, 5], 2, hidden=[4], random_start=True, reconstruction_weight=0, **options)
    fit_quietly(
        model,
        data,
        max_steps=max_steps,
        accumulate_grad_batches=accumulate,
        callbacks=[watch, *callbacks],
    )
    return watch.steps


@pytest.mark.parametrize("accumulate", [1, 3])
def test_updates_fall_on_every_hundredth_optimiser_step(accumulate):
    assert update_steps(205, accumulate) == [0, 100, 200]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_on_many_rows_u_covers_the_rows_of_the_next_hundred_steps(accumulate):
    assert update_steps(420, accumulate, n_rows=3970) == [0, 100, 200, 300, 400]


def test_the_interval_comes_from_the_model_or_the_users_callback():
    assert update_steps(20, procrustes_every=7) == [0, 7, 14]
    assert update_steps(20, callbacks=[ProcrustesUpdate(9)], procrustes_every=7) == [0, 9, 18]
