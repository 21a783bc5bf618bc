"""Metrics against SciPy and hand-worked cases."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.stats import pearsonr

from nmca_lightning.metrics import (
    CanonicalCorrelation,
    ClusteringAccuracy,
    ComponentCorrelation,
    SubspaceDistance,
)


@pytest.fixture
def views():
    common = torch.randn(100, 3, dtype=torch.float64)
    return [common + noise * torch.randn_like(common) + 3 for noise in (0.2, 0.5, 1)]


def in_batches(metric, *parts):
    for batch in zip(*[part.split([1, 2, 60, 37]) for part in parts], strict=True):
        metric.update(*batch)
    return metric.compute().numpy()


def angles(first, second):
    return subspace_angles(first - first.mean(dim=0), second - second.mean(dim=0))


def test_distance_is_the_sine_of_the_widest_angle(views):
    x, y, _ = views
    assert in_batches(SubspaceDistance(), x, y) == pytest.approx(np.sin(angles(x, y).max()))
    uncentred = np.sin(subspace_angles(x, y).max())
    assert in_batches(SubspaceDistance(center=False), x, y) == pytest.approx(uncentred)


def test_distance_at_its_extremes(views):
    truth = views[0]
    assert SubspaceDistance()(truth @ torch.randn(3, 3).double() + 1, truth) < 1e-6
    assert SubspaceDistance()(truth[:, :2], truth) < 1e-6
    assert SubspaceDistance()(truth[:, [0, 1, 1]], truth) == 1
    assert SubspaceDistance()(torch.zeros_like(truth), truth) == 1
    assert SubspaceDistance()(truth, truth[:, :2]) == 1


def test_canonical_correlation_ignores_batches_units_and_mixing(views):
    expected = np.mean([np.cos(angles(*pair)) for pair in combinations(views, 2)])
    changed = [1e-13 * views[0], views[1] + 1e7, views[2] @ torch.randn(3, 3).double()]
    assert in_batches(CanonicalCorrelation(), *changed) == pytest.approx(expected)


def test_component_correlation_keeps_signs(views):
    views[2][:, 0] *= -1
    expected = np.mean([pearsonr(*pair).statistic for pair in combinations(views, 2)], axis=0)
    np.testing.assert_allclose(in_batches(ComponentCorrelation(), *views), expected)


def test_rows_that_lack_a_view_are_left_out(views):
    x, y, _ = views
    x[:10], y[90:] = torch.nan, torch.nan
    expected = pearsonr(x[10:90], y[10:90]).statistic
    np.testing.assert_allclose(in_batches(ComponentCorrelation(), x, y), expected)


def test_calling_a_metric_scores_the_batch_and_also_accumulates(views):
    x, y, _ = views
    metric = ComponentCorrelation()
    metric(x[:50], y[:50])
    np.testing.assert_allclose(metric(x[50:], y[50:]), pearsonr(x[50:], y[50:]).statistic)
    np.testing.assert_allclose(metric.compute(), pearsonr(x, y).statistic)


def test_clusters_are_matched_one_to_one_with_classes():
    # A greedy matching scores 3 of 7, and a majority vote 5.
    clusters, classes = torch.tensor([[0, 0, 0, 0, 0, 1, 1], [4, 4, 4, 9, 9, 4, 4]])
    assert ClusteringAccuracy()(clusters, classes).item() == pytest.approx(4 / 7)


def test_components_are_clustered_first():
    classes = torch.arange(100) % 4
    components = 30 * torch.eye(4)[classes] + torch.randn(100, 4)
    components[-20:] = torch.nan
    classes[:8] = (classes[:8] + 1) % 4
    assert in_batches(ClusteringAccuracy(), components, classes) == pytest.approx(72 / 80)
