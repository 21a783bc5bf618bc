"""Whatever a Trainer can be fed, every model can be fitted to."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy.stats import pearsonr
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from nmca_lightning import load
from nmca_lightning.datamodules import ArrayViews
from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA, DCCA, NMCA
from nmca_lightning.models.catalog import MODELS

QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"], False
)


def trainer(**options):
    return Trainer(**{"accelerator": "cpu", "max_steps": 10, **QUIET, **options})


def make_views(n_rows=200, seed=0):
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(2, 2, 4))
    common = rng.normal(size=(n_rows, 2))
    return [torch.tensor(common @ m + 0.1 * rng.normal(size=(n_rows, 4))).float() for m in mixing]


def loader(views, **options):
    return DataLoader(TensorDataset(*views), batch_size=32, **options)


@torch.no_grad()
def correlation(model, views):
    return pearsonr(*model(views)).statistic.mean()


def small(kind, **options):
    own = (
        {"n_landmarks": 30} if kind is MODELS["kcca"] else {} if kind.is_solved else {"hidden": [8]}
    )
    return kind([4, 4], 2, **own, **options)


@pytest.mark.parametrize("kind", MODELS.values())
def test_a_dataloader_gives_what_arrays_give(kind):
    views, fresh, models = make_views(), make_views(seed=1), [small(kind), small(kind)]
    trainer().fit(models[0], loader(views), loader(fresh))
    trainer().fit(models[1], ArrayViews(views, batch_size=32, val_fraction=0, test_fraction=0))
    if kind.is_solved:
        assert_close(models[0].shared(fresh), models[1].shared(fresh))
    assert correlation(models[0], fresh) == pytest.approx(correlation(models[1], fresh), abs=0.02)
    (scores,) = trainer().test(models[0], loader(fresh), verbose=False)
    assert scores["test/correlation"] == pytest.approx(correlation(models[0], fresh), abs=1e-5)
    predicted = torch.cat([part["shared"] for part in trainer().predict(models[0], loader(fresh))])
    assert_close(predicted, models[0].shared(fresh), atol=1e-5, rtol=0)


def test_a_loaders_u_is_that_of_equation_19():
    views, models = make_views(), []
    for data in (DataLoader(TensorDataset(*views), 200), ArrayViews(views, None, None, 200, 0, 0)):
        torch.manual_seed(0)
        models.append(small(NMCA, random_start=True, procrustes_every=5, keep_best=False))
        trainer(max_steps=22).fit(models[-1], data)
    for first, second in zip(models[0].parameters(), models[1].parameters(), strict=True):
        assert_close(first, second, atol=1e-4, rtol=0)


def test_every_step_reads_its_rows_afresh():
    class Counted(Dataset):
        views, reads = make_views(64), 0

        def __len__(self):
            return 64

        def __getitem__(self, row):
            self.reads += 1
            return {"views": [view[row] for view in self.views], "name": "ignored"}

    data = Counted()
    trainer(max_steps=20).fit(small(NMCA), DataLoader(data, 32))
    assert data.reads >= 20 * 32


def test_a_stream_without_end(monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            return (make_views(50, seed) for seed in itertools.count(2))

    monkeypatch.setattr("nmca_lightning.datamodules.feed._MOST_STREAMED", 500)
    model = small(NMCA, random_start=True, learning_rate=0.02, procrustes_every=10)
    trainer(max_steps=120).fit(model, DataLoader(Endless(), None))
    assert correlation(model, make_views(seed=1)) > 0.9


def test_a_long_loader_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr("nmca_lightning.datamodules.feed._MOST_VALUES", 8 * 400)
    views, model = make_views(2000), CCA([4, 4], 2)
    views = [view[views[0][:, 0].argsort()] for view in views]
    trainer().fit(model, loader(views))
    assert model.linearize(views)[0][:, 0].mean().abs() < 0.2


def scramble(batch):
    return batch._replace(views=[batch.views[0].flip(1).mul_(-5).add_(9), batch.views[1]])


class HookedData(ArrayViews):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return scramble(batch)


@pytest.mark.parametrize("kind", [CCA, NMCA, DCCA])
@pytest.mark.parametrize("owner", ["data", "model"])
def test_every_pass_sees_what_the_hooks_make(kind, owner):
    class Hooked(kind):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return scramble(batch) if owner == "model" else batch

    model, fresh = small(Hooked), make_views(seed=1)
    trainer().fit(
        model, (HookedData if owner == "data" else ArrayViews)(make_views(), batch_size=500)
    )
    assert correlation(model, [9 - 5 * fresh[0].flip(1), fresh[1]]) > 0.95


class Own(LightningDataModule):
    def train_dataloader(self):
        return loader(make_views(), shuffle=True)

    def val_dataloader(self):
        return loader(make_views(40, 1))

    predict_dataloader = val_dataloader


def test_any_datamodule_from_the_command_line(nmca):
    nmca(f"fit --model DCCA --model.hidden [4] --data {__name__}.Own --trainer.max_epochs 1")
    best = Path("lightning_logs/version_0/checkpoints/best.ckpt")
    nmca(f"predict --ckpt_path {best} --data {__name__}.Own --out found.csv")
    expected = load(best).shared(make_views(40, 1)).detach()
    np.testing.assert_allclose(pd.read_csv("found.csv").iloc[:, 1:3], expected, atol=1e-5)


@pytest.mark.parametrize("route", ["arrays", "loader"])
@pytest.mark.parametrize("scaling", ["auto", [None, "channel"]])
def test_ids_reach_an_embedding_as_they_are(route, scaling):
    ids, table, seen = torch.randint(500, (64, 6)), torch.randn(64, 4), []

    class Words(nn.EmbeddingBag):
        def forward(self, view):
            seen.append(view)
            return super().forward(view)

    model = NMCA([6, 4], 2, encoder=[Words(500, 4), "mlp"], hidden=[4], scaling=scaling)
    trainer(max_steps=2).fit(
        model, ArrayViews([ids, table]) if route == "arrays" else loader([ids, table])
    )
    model([ids[:8], None])
    assert torch.equal(seen[-1], ids[:8])
    assert all(view.dtype == torch.long for view in seen)


def test_scaling_is_by_channel_by_view_or_not_at_all():
    view = torch.randn(100, 3, 5).double() * torch.tensor([1e-13, 1e-6, 4])[:, None] + 1e-14
    model = CCA([(3, 5)] * 3, 1, scaling=["channel", "global", None])
    trainer().fit(model, ArrayViews([view, view.flip(0), view.roll(1, 0)], None, None, 50, 0, 0))
    each, pooled, same = model.linearize([view] * 3)
    assert_close(each.std(dim=(0, 2), correction=0), torch.ones(3).double())
    assert_close(pooled, (view - view.mean()) / view.std(correction=0))
    assert torch.equal(same, view)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(torch.randn(40, 4), 8), "A batch must be"),
        (loader([*make_views(), torch.zeros(200)]), "takes 2 views, not 3"),
        (loader([view[:, :3] for view in make_views()]), r"view0 has shape \(200, 3\)"),
        (iter([make_views()]), "used this iterator up"),
    ],
)
def test_an_unusable_loader_is_explained(data, message):
    with pytest.raises(InputError, match=message):
        trainer().fit(small(DCCA), data)


def test_a_checkpoint_holds_the_weights_that_its_monitor_measured(tmp_path):
    saver, val = ModelCheckpoint(tmp_path, monitor="val/loss"), loader(make_views(64, 1))
    fitting = trainer(max_steps=42, enable_checkpointing=True, callbacks=saver)
    fitting.fit(small(NMCA, encoder="mlp"), loader(make_views()), val)
    (scores,) = trainer().validate(load(saver.best_model_path), val, verbose=False)
    assert scores["val/loss"] == pytest.approx(float(saver.best_model_score), rel=1e-4)


def test_several_loaders_are_scored_apart():
    model, good = small(CCA), make_views(100, 1)
    noise = [good[0], good[1].flip(0)]
    trainer().fit(model, loader(make_views()), {"good": loader(good), "noise": loader(noise)})
    scores = trainer().test(model, [loader(good), loader(noise)], verbose=False)[0]
    for index, views in enumerate((good, noise)):
        found = scores[f"test/correlation/loader_{index}"]
        assert found == pytest.approx(correlation(model, views), abs=1e-4)


def test_a_loss_sees_the_other_entries_of_a_dict():
    seen = []

    class Weighted(DCCA):
        def losses(self, views, batch):
            seen.extend(batch.extras["weight"].tolist())
            return sum(super().losses(views, batch).values())

    one, other = make_views(64)
    rows = [{"views": [one[n], other[n] > 0], "weight": n} for n in range(64)]
    trainer(max_steps=2).fit(small(Weighted), DataLoader(rows, batch_size=32))
    assert seen == list(range(64))


def test_infinite_values_and_labels_in_place_of_a_view_are_named():
    one, other = make_views()
    with pytest.raises(InputError, match="view1 holds infinite"):
        trainer().fit(small(CCA), loader([one, other / 0]))
    with pytest.raises(InputError, match=r"\(views, labels\)"):
        trainer().fit(small(CCA), loader([one, other, torch.arange(200)]))


def test_a_plateau_is_watched_when_it_is_measured():
    plateau, train = torch.optim.lr_scheduler.ReduceLROnPlateau, loader(make_views(64))
    fitting = trainer(max_steps=8, check_val_every_n_epoch=2)
    fitting.fit(small(DCCA, lr_scheduler=plateau), train, train)
    assert fitting.lr_scheduler_configs[0].scheduler.last_epoch == 2
    with pytest.raises(InputError, match="mode='max'"):
        trainer().fit(small(DCCA, lr_scheduler=plateau), train)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_rows_that_a_loader_draws_twice_are_never_on_both_sides(is_weighted):
    rows, data = torch.utils.data.TensorDataset(*torch.randn(2, 200, 100)), torch.utils.data
    sampler = (
        data.WeightedRandomSampler(torch.rand(200) + 0.5, 600)
        if is_weighted
        else data.RandomSampler(rows, replacement=True, num_samples=600)
    )
    trainer().fit(model := MODELS["cca"]([100, 100], 1), data.DataLoader(rows, 50, sampler=sampler))
    assert model.record.held_out[0] < 0.3
