"""Encoders as a deep-learning researcher brings them, beside what plain Lightning does."""

import warnings
from collections import UserDict

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from pandas import read_csv
from scipy.spatial.distance import cdist
from sklearn.cross_decomposition import CCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from nmca_lightning import load
from nmca_lightning.datamodules import ArrayViews
from nmca_lightning.errors import InputError
from nmca_lightning.metrics import CrossViewRecall, LinearProbe
from nmca_lightning.models import DCCA, DCCAEY, NMCA, InfoNCE, VICReg


def trainer(steps=20, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(
        accelerator="cpu", max_steps=steps, enable_model_summary=False, **quiet | options
    )


def tables(n_rows=200, width=4):
    generator = torch.Generator().manual_seed(0)
    source = torch.randn(n_rows, 2, generator=generator)
    mixed = source @ torch.randn(2, 2, width, generator=generator)
    return list(mixed + 0.3 * torch.randn(mixed.shape, generator=generator))


def data(batch_size=32):
    views = tables()
    return ArrayViews(views, (views[0][:, 0] > 0).long().numpy(), batch_size=batch_size)


def partly_frozen():
    backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).eval().requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(8, 8), nn.BatchNorm1d(8))


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = partly_frozen()

    def training_step(self, batch):
        return self.encoder(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def tracked(encoder):
    return [int(norm.num_batches_tracked) for norm in (encoder[0][1], encoder[2])]


def test_each_submodule_keeps_its_mode_and_a_frozen_part_its_weights():
    trainer().fit(plain := Plain(), DataLoader(tables()[0], 32))
    given = partly_frozen()
    (run := trainer()).fit(model := NMCA([4, 4], 2, encoder=given, keep_best=False), data())
    assert tracked(model.encoders[0]) == tracked(plain.encoder) == [0, 20]
    assert_close(model.encoders[1][0].state_dict(), given[0].state_dict(), atol=0, rtol=0)
    run.save_checkpoint("last.ckpt")
    trainer(30).fit(resumed := load("last.ckpt", encoder=given), data(), ckpt_path="last.ckpt")
    assert tracked(resumed.encoders[0]) == [0, 30]


def test_resuming_a_loaded_model_warns_of_no_mode():
    (run := trainer()).fit(DCCA([4, 4], 2, hidden=[8]), data())
    run.save_checkpoint("last.ckpt")
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer(30).fit(load("last.ckpt"), data(), ckpt_path="last.ckpt")
    assert not [each for each in caught if "eval mode" in str(each.message)]


SIZES = []


class Counting(nn.Linear):
    def forward(self, view):
        SIZES.append(len(view))
        return super().forward(view)


@pytest.mark.parametrize("is_loader", [False, True])
def test_an_encoder_never_gets_more_rows_than_a_batch(is_loader):
    SIZES.clear()
    source = DataLoader(list(zip(*tables(), strict=True)), 8) if is_loader else data(8)
    (run := trainer()).fit(model := NMCA([4, 4], 2, encoder=Counting(4, 8)), source)
    run.predict(model, source)
    assert max(SIZES) == 8


class Masked(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.embedding = kind, nn.Embedding(5, 6)

    def forward(self, view):
        assert type(view) is self.kind
        ids, mask = view if self.kind is tuple else (view["ids"], view["mask"])
        assert (ids.dtype, mask.dtype) == (torch.long, torch.bool)
        return (self.embedding(ids) * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


@pytest.mark.parametrize("kind", [dict, tuple, UserDict])
@pytest.mark.parametrize("model_class", [NMCA, InfoNCE])
def test_a_dict_or_tuple_of_tensors_reaches_its_encoder_as_it_is(kind, model_class):
    words = torch.arange(120) % 5
    table = nn.functional.one_hot(words) + 0.1 * torch.randn(120, 5)

    def collate(rows):
        length = 3 + rows[0] % 4
        parts = words[rows, None].repeat(1, length), torch.ones(len(rows), length, dtype=bool)
        view = parts if kind is tuple else kind(zip(("ids", "mask"), parts, strict=True))
        return {"views": [view, table[rows]]}

    loader, encoder = DataLoader(range(120), 15, collate_fn=collate), [Masked(kind), "mlp"]
    model = model_class([None, 5], 2, encoder=encoder, hidden=[16], learning_rate=0.02)
    trainer(60).fit(model, loader, loader)
    assert model.record.held_out[0] > 0.9
    views = collate([1, 2, 3])["views"]
    assert_close(model.features([views[0], None])[0], model.encoders[0](views[0]))
    model.save("model.ckpt")
    assert_close(
        load("model.ckpt", encoder=encoder, hidden=[16]).shared(views), model.shared(views)
    )


def test_a_dict_without_views_is_told_which_keys_it_has():
    with pytest.raises(InputError, match="a dict with the keys 'text', 'image'"):
        trainer().fit(DCCA([4, 4], 1), DataLoader([{"text": 1, "image": 2}] * 20))


@pytest.mark.parametrize("model_class", [NMCA, DCCA])
def test_components_may_outnumber_a_views_channels(model_class):
    trainer().fit(model := model_class([4, 4], 6, hidden=[32]), data())
    assert model(tables())[0].shape == (200, 6)


def test_tied_weights_serve_crops_of_two_sizes():
    pooled = nn.Sequential(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.randn(100, 1, 1, 1) + torch.randn(100, 1, 8, 8)
    model = DCCA([(1, 8, 8), (1, 5, 5)], 1, encoder=pooled, tie_weights=True)
    trainer().fit(model, ArrayViews([images, images[..., :5, :5]]))
    assert model.encoders[0] is model.encoders[1]
    assert model.record.held_out[0] > 0.9


def test_a_compiled_model_trains_as_a_plain_one_in_few_graphs():
    graphs, found = [], []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    for wrap in (lambda model: model, lambda model: torch.compile(model, backend=backend)):
        torch.manual_seed(0)
        trainer(5).fit(model := wrap(NMCA([4, 4], 2, encoder="mlp", hidden=[8])), data())
        found.append(model(tables()))
    assert_close(*found)
    assert 1 <= len(graphs) <= 12


def test_a_checkpoint_of_a_compiled_encoder_loads_into_the_plain_one_and_back():
    compiled = torch.compile(nn.Linear(4, 8), backend="eager")
    trainer(3).fit(model := DCCA([4, 4], 2, encoder=compiled), data())
    model.save("model.ckpt")
    for encoder in (nn.Linear(4, 8), compiled):
        assert_close(load("model.ckpt", encoder=encoder)(tables()), model(tables()))


class Weights(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, model, *_):
        self.seen.append(model.towers[0].project.weight.detach().clone())


@pytest.mark.parametrize("encoder", ["auto", "mlp"])
def test_lightnings_weight_averaging_leaves_the_mean_of_the_weights(encoder):
    model, weights = NMCA([4, 4], 2, encoder=encoder, hidden=[8], keep_best=False), Weights()
    (run := trainer(callbacks=[weights, WeightAveraging()])).fit(model, data())
    assert_close(model.towers[0].project.weight, torch.stack(weights.seen).mean(dim=0))
    run.save_checkpoint("last.ckpt")
    assert_close(load("last.ckpt")(tables()), model(tables()))


@pytest.mark.parametrize("model_class", [DCCAEY, InfoNCE, VICReg])
def test_a_baseline_with_linear_encoders_finds_linear_ccas_components(model_class):
    views = tables(400)
    model = model_class([4, 4], 2, encoder=nn.Linear(4, 8), learning_rate=0.03, input_noise=0)
    trainer(150).fit(model, ArrayViews(views, val_fraction=0, test_fraction=0))
    scores = CCA(2).fit_transform(*views)
    best = np.mean([np.corrcoef(scores[0][:, k], scores[1][:, k])[0, 1] for k in range(2)])
    # Cosines do not aim at correlation.
    assert np.mean(model.record.in_sample) > best - (0.1 if model_class is InfoNCE else 0.02)


def test_recall_and_the_probe_match_plain_answers():
    first, second = (view[:, :2].double() for view in tables())
    ranks = [
        d.argsort(1).argsort(1).diagonal() for d in (cdist(first, second), cdist(second, first))
    ]
    assert CrossViewRecall()([first, second]) == pytest.approx(np.mean(np.less(ranks, 10)))
    assert CrossViewRecall()([0 * first, 0 * second]) == 0
    labels = torch.arange(200) // 50
    moved = first + labels[:, None]
    hits = [
        LinearDiscriminantAnalysis()
        .fit(moved[n::2], labels[n::2])
        .score(moved[1 - n :: 2], labels[1 - n :: 2])
        for n in (0, 1)
    ]
    assert LinearProbe()([moved], labels) == pytest.approx(np.mean(hits), abs=0.011)


@pytest.mark.parametrize("monitor", ["correlation", "recall", "probe"])
def test_any_logged_score_can_choose_the_best_state(monitor):
    model = DCCA([4, 4], 2, hidden=[8], random_start=True, monitor=monitor)
    (run := trainer(200, logger=CSVLogger("."))).fit(model, data())
    logged = read_csv(f"{run.logger.log_dir}/metrics.csv")
    assert {"val/correlation_2", "train/learning_rate"} <= set(logged)
    assert logged.dropna(subset="score")["step"].is_unique
    np.testing.assert_allclose(
        logged["score"].dropna(), logged[f"val/{monitor}"].dropna(), atol=1e-5
    )
    (final,) = trainer().validate(model, data(), verbose=False)
    assert final[f"val/{monitor}"] >= logged["score"].max() - 1e-5


def test_only_an_untrained_encoder_is_regularised():
    trainer(100).fit(first := DCCAEY([4, 4], 2, encoder=nn.Linear(4, 8), keep_best=False), data())
    assert first.recipe.weight_decay > 0
    for encoder in (first.encoders[0], partly_frozen()):
        recipe = DCCAEY([4, 4], 2, encoder=encoder).recipe
        assert (recipe.weight_decay, recipe.input_noise, recipe.learning_rate) == (0, 0, 1e-3)
