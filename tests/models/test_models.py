"""The LightningModules: closed forms, what training may do, and bad input."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Trainer
from scipy.linalg import block_diag, eigh, subspace_angles
from scipy.stats import pearsonr, zscore
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn
from torch.testing import assert_close

from nmca_lightning.datamodules import ArrayViews, Synthetic
from nmca_lightning.errors import CollapseError, InputError
from nmca_lightning.models import CCA, DCCA, DCCAE, DGCCA, KCCA, NMCA, PCA
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.models.encoding import BatchEncoder
from nmca_lightning.training.trainers import fit_quietly


def linear_views(widths=(5, 7), n_rows=300):
    rng = np.random.default_rng(0)
    common = rng.normal(size=(n_rows, 3))
    return [common @ rng.normal(size=(3, w)) + rng.normal(3, 1, (n_rows, w)) for w in widths]


def fit(model, views, **options):
    fit_quietly(model, ArrayViews(views, val_fraction=0, test_fraction=0), **options)
    return model


@torch.no_grad()
def components(model, views):
    return np.stack(model(views))


def correlation(model, data, part):
    return pearsonr(*components(model, data.rows(part).take().views)).statistic.mean()


@pytest.mark.parametrize("ridge", [0.0, 0.3])
@pytest.mark.parametrize("widths", [(5, 7), (7, 5), (4, 6, 5), (210,) * 8])
def test_cca_equals_the_closed_form(widths, ridge):
    views = linear_views(widths, 600)
    scaled = [zscore(view) for view in views]
    within = block_diag(*[np.corrcoef(view.T) for view in views])
    between = np.corrcoef(np.hstack(views).T) - within
    vectors = eigh(between, within + ridge * np.eye(sum(widths)))[1][:, :-4:-1]
    weights = np.split(vectors, np.cumsum(widths)[:-1])
    expected = np.stack([zscore(view @ w) for view, w in zip(scaled, weights, strict=True)])
    found = components(fit(CCA(widths, 3, ridge), views), views)
    expected = expected[..., np.argsort(-np.square(expected.sum(axis=0)).sum(axis=0))]
    signs = np.sign(np.sum(found[0] * expected[0], axis=0))
    np.testing.assert_allclose(found, expected * signs, atol=1e-6, rtol=0)


def test_pca_spans_each_views_leading_components():
    views = linear_views()
    for view, found in zip(views, components(fit(PCA([5, 7], 2), views), views), strict=True):
        assert subspace_angles(found, np.linalg.svd(zscore(view))[0][:, :2]).max() < 1e-6


def test_shrinkage_rescues_more_channels_than_rows():
    views = linear_views((100, 120), 260)
    model = fit(CCA([100, 120], 3), [view[:60] for view in views])
    assert pearsonr(*components(model, [view[60:] for view in views])).statistic.min() > 0.9


def test_a_trained_model_starts_as_well_on_wide_views():
    views = linear_views((2000, 80), 260)
    model = fit(DCCA([2000, 80], 3, hidden=[4]), [view[:60] for view in views], max_steps=1)
    assert pearsonr(*components(model, [view[60:] for view in views])).statistic.min() > 0.9


def test_plentiful_rows_get_too_little_noise_to_hide_a_faint_component():
    data = Synthetic(3000, distortion="none", scir_db=-20, n_held_out=300, batch_size=128)
    scores = []
    for noise in (None, 0.5):
        model = DCCA([5, 5], 2, hidden=[16], input_noise=noise, keep_best=False)
        fit_quietly(model, data, max_steps=300)
        scores.append(correlation(model, data, "test"))
    assert scores[0] > scores[1] + 0.1


def test_a_far_off_validation_row_does_not_choose_a_worse_model():
    rng = np.random.default_rng(6)
    common = rng.laplace(size=(1200, 2))
    mixed = [np.c_[common, rng.normal(size=(1200, 4))] @ rng.normal(size=(6, 6)) for _ in "ab"]
    views = [x / 2.5 + (x / 2.5) ** 3 / 10 + 0.1 * rng.normal(size=x.shape) for x in mixed]
    data, scores = ArrayViews(views, val_fraction=0.025, test_fraction=0.83), []
    for steps in (200, 1):
        model = DCCA([6, 6], 2, hidden=[128, 128])
        fit_quietly(model, data, max_steps=steps)
        scores.append(correlation(model, data, "test"))
    # Choosing by the correlation alone loses 0.11 here.
    assert scores[0] > scores[1] - 0.05


def rings():
    """Two views that share only their distance from the origin."""
    rng = np.random.default_rng(0)
    radius, angles = rng.uniform(0.2, 2, (600, 1)), rng.uniform(0, 2 * np.pi, (2, 600))
    return ArrayViews([radius * np.column_stack([np.cos(a), np.sin(a)]) for a in angles])


def test_nmca_turns_to_mlps_only_where_channels_mix():
    for data, channelwise in ((rings(), False), (Synthetic(300, n_held_out=50), True)):
        model = NMCA(data.view_shapes, 1, hidden=[8])
        fit_quietly(model, data, max_steps=1)
        assert model.record.encoder == ("channelwise" if channelwise else "mlp")


def test_the_papers_algorithm_learns_from_a_random_start():
    data = ArrayViews([np.tanh(zscore(view)) for view in linear_views(n_rows=600)])
    model = NMCA([5, 7], 1, hidden=[8], random_start=True, learning_rate=0.02, procrustes_every=10)
    fit_quietly(model, data, max_steps=150)
    assert correlation(model, data, "test") > 0.7


@pytest.mark.parametrize("kind", [KCCA, DCCA, DCCAE, DGCCA])
def test_nonlinear_models_find_what_linear_cca_cannot(kind):
    small = {"hidden": [32], "learning_rate": 0.02, "input_noise": 0.1}
    data, model = rings(), kind([2, 2], 1, **({"n_landmarks": 50} if kind is KCCA else small))
    fit_quietly(model, data, max_steps=100)
    assert correlation(model, data, "test") > 0.9


def test_nmca_minimises_equation_14():
    data = Synthetic(100, n_held_out=20)
    model = NMCA([5, 5], 2, hidden=[8], random_start=True, reconstruction_weight=0.3)
    fit_quietly(model, data, max_steps=1)
    batch, expected = next(iter(data.train_dataloader())), 0
    for tower, view in zip(model.towers, batch.views, strict=True):
        scaled = torch.from_numpy(zscore(view.numpy())).float()
        bent = tower.encoder(scaled)
        expected += (bent @ tower.project.weight.T - model.target.values[batch.rows]).square().sum()
        expected += 0.3 * (tower.decoder(bent) - scaled).square().sum()
    model.trainer = SimpleNamespace(training=True)
    encoded = BatchEncoder(model.predictor, model.processes, model.recipe)(batch)
    assert_close(sum(model.losses(encoded, batch).values()), expected / 100)


def test_nmca_starts_from_the_spline_solver_and_never_ends_worse():
    data, spline = Synthetic(300, n_held_out=200, noise=0.01), MODELS["spline"]([5, 5], 2)
    fit_quietly(spline, data)
    scores = []
    for options in ({}, {"learning_rate": 0.5}, {"learning_rate": 0.5, "keep_best": False}):
        model = NMCA([5, 5], 2, encoder="channelwise", hidden=[8], **options)
        fit_quietly(model, data, max_steps=15)
        scores.append(correlation(model, data, "val"))
    assert min(scores[:2]) >= correlation(spline, data, "val") - 1e-6 > scores[2]


@pytest.mark.parametrize(("n_rows", "n_val"), [(33, 2), (17, 1)])
def test_dcca_survives_a_last_row_few_validation_rows_and_wide_views(n_rows, n_val):
    views = linear_views((40, 50), n_rows + n_val)
    data = ArrayViews(views, batch_size=16, val_fraction=n_val / len(views[0]), test_fraction=0)
    model = DCCA([40, 50], 3, hidden=[8])
    fit_quietly(model, data, max_epochs=2, limit_val_batches=1.0)
    assert np.isfinite(components(model, views)).all()


def test_kernel_components_are_those_of_the_textbook_features():
    views = linear_views(n_rows=4500)
    model = fit(KCCA([5, 7], 2, n_landmarks=30), views)
    for view, kernel, head, found in zip(
        views,
        model.predictor.networks,
        model.predictor.heads,
        components(model, views),
        strict=True,
    ):
        gram = rbf_kernel(zscore(view), kernel["landmarks"], float(kernel["rate"]))
        expected = head(torch.from_numpy(gram) @ kernel["whitener"])
        np.testing.assert_allclose(found, expected, atol=1e-8)
        np.testing.assert_allclose(np.cov(found.T, bias=True).diagonal(), 1, atol=1e-6)


def test_importing_a_model_installs_no_filter():
    script = """
import logging, warnings, lightning, scipy.linalg, scipy.sparse.linalg, scipy.stats, sklearn.cluster
speaker = logging.getLogger("lightning.pytorch.utilities.rank_zero")
before = list(warnings.filters)
import nmca_lightning.models
assert not speaker.filters
assert not [new for new in warnings.filters if new not in before and new[0] == "ignore"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_images_pair_with_tables():
    images, table = linear_views((36, 5))
    views = [images.reshape(-1, 1, 6, 6), table]
    model = fit(DCCAE([(1, 6, 6), 5], 2, hidden=[8]), views, max_steps=20)
    assert pearsonr(*components(model, views)).statistic.min() > 0.5


def test_the_trainer_reports_the_test_rows_own_scores():
    data, model = Synthetic(100, n_held_out=300), CCA([5, 5], 2)
    trainer = Trainer(accelerator="cpu", max_epochs=5, logger=False, enable_progress_bar=False)
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    batch = data.rows("test").take()
    pair = [part - part.mean(dim=0) for part in (model.shared(batch.views), batch.sources)]
    assert trainer.global_step == 1
    assert scores["test/correlation"] == pytest.approx(correlation(model, data, "test"), abs=1e-5)
    assert scores["test/dist"] == pytest.approx(np.sin(subspace_angles(*pair).max()), abs=1e-5)


def test_an_encoder_that_gives_a_constant_is_reported():
    dead = nn.Sequential(nn.Linear(5, 4), nn.Threshold(1e9, 1.0))
    with pytest.raises(CollapseError, match="collapsed"):
        fit(NMCA([5, 5], 2, encoder=dead), linear_views((5, 5)), max_steps=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CCA([5]), "two or more views"),
        (lambda: CCA([5, 3], 4), "view1, has only 3 channels"),
        (lambda: CCA([5, 5], 0), "positive whole number"),
        (lambda: CCA([5, 5], 1.5), "positive whole number"),
        (lambda: CCA([5, 5], ridge=-1), "ridge must be"),
        (lambda: KCCA([5, 5], 2, n_landmarks=2), "more landmarks"),
        (lambda: MODELS["spline"]([5, (3, 4, 4)]), "view1 holds images"),
        (lambda: DCCA([5, 5], 3, hidden=[2]), "2 features, too few"),
        (lambda: DCCA([5, 5], encoder=["mlp"]), "1 encoders for 2 views"),
        (lambda: DCCA([5, 5], learning_rate=-1), "learning_rate must be"),
        (lambda: DCCA([5, 5], dropout=1), "dropout must be"),
        (lambda: NMCA([5, 5], reconstruction_weight=-1), "reconstruction_weight must be"),
        (lambda: fit(CCA([5, 5]), linear_views()), r"view1 has shape \(300, 7\)"),
        (lambda: fit(DCCA([5, 7]), linear_views(), accumulate_grad_batches=2), "batch_size"),
        (lambda: fit(DCCA([5, 7]), linear_views(), precision="bf16-true"), "precision"),
    ],
)
def test_unusable_settings_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_an_encoder_of_ones_own_aims_at_shared_components_from_the_first_step():
    data = Synthetic(300, distortion="none", scir_db=0, n_held_out=50)
    model = NMCA([5, 5], 2, encoder=nn.Linear(5, 4))
    fit_quietly(model, data, max_steps=1)
    first_source = data.rows("train").take().sources[:, 0].numpy()
    assert abs(pearsonr(model.target.values[:, 0].numpy(), first_source).statistic) > 0.8
