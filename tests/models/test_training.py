"""Optimisers, monitoring and settings behave as they do in plain Lightning."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from scipy.signal import lfilter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

from nmca_lightning import SharedComponents, load
from nmca_lightning.datamodules import ArrayViews, Synthetic
from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA, DCCA, NMCA
from nmca_lightning.training.trainers import fit_quietly

DATA = "--data Synthetic --data.n_samples 80 --data.n_held_out 40 --data.batch_size 16"
LAST = "lightning_logs/version_{}/checkpoints/last.ckpt"


def synthetic():
    return Synthetic(80, n_held_out=40, batch_size=16, distortion="none", noise=0.02)


def trainer(**options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"], False
    )
    return Trainer(**{"accelerator": "cpu", "max_steps": 6, **quiet, **options})


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(6)])
def test_a_model_that_a_trainer_leaves_gives_the_same_answer_every_time(layer):
    model, views = (
        DCCA([5, 5], 2, encoder=nn.Sequential(nn.Linear(5, 6), layer)),
        synthetic().data.views,
    )
    trainer().fit(model, synthetic())
    first = model.shared(views)
    model([100 * view for view in views])
    assert_close(model.shared(views), first, rtol=0, atol=0)
    assert_close(model.shared([view[:3] for view in views]), first[:3], rtol=0, atol=1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_a_parameter_of_a_subclass_is_trained(nested):
    class Own(DCCA):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.extra = nn.Linear(1, 1).apply(lambda layer: nn.init.zeros_(layer.bias))
            self.offset = nn.Parameter(torch.zeros(1))

        def losses(self, views, batch):
            return {"own": ((self.extra.bias if nested else self.offset) - 1).square().sum()}

    model = Own([5, 5], 2, hidden=[4], learning_rate=0.1, weight_decay=0, keep_best=False)
    trainer(max_steps=60).fit(model, synthetic())
    assert (model.extra.bias if nested else model.offset).item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "make", [partial(NMCA, hidden=[4]), partial(DCCA, hidden=[4], dropout=0.3)]
)
def test_training_leaves_the_users_random_stream_alone(make):
    model = make([5, 5], 2)
    state = torch.get_rng_state()
    trainer().fit(model, synthetic())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("model", ["dcca", "nmca"])
def test_a_correlation_on_training_rows_is_never_called_held_out(nmca, model):
    np.savez("noise.npz", *np.random.default_rng(0).normal(size=(2, 60, 8)))
    data = "--data FileViews --data.paths noise.npz --data.val_fraction 0"
    printed = nmca(f"fit --model {model} --model.hidden [4] {data} --trainer.max_steps 2")
    assert printed.startswith("No rows were held out. Training correlation")
    assert load(LAST.format(0)).record.held_out == []


def test_early_stopping_holds_out_the_latest_rows_of_a_series():
    rng = np.random.default_rng(0)
    series = list(lfilter([1], [1, -0.95], rng.normal(size=(2, 500, 4)), axis=1))
    split = ArrayViews(series).split
    assert [*split.train, *split.val, *split.test] == list(range(500))
    order = rng.permutation(500)
    assert ArrayViews([view[order] for view in series]).split.val.min() < 100


def test_a_checkpoint_brings_back_the_split_that_it_was_fitted_under():
    series = list(
        lfilter([1], [1, -0.95], np.random.default_rng(0).normal(size=(2, 500, 4)), axis=1)
    )
    data, again, model = ArrayViews(series), ArrayViews(series), CCA([4, 4], 2)
    data.resplit(False)
    fit_quietly(model, data)
    trainer().test(model, again, verbose=False)
    np.testing.assert_array_equal(again.split.test, data.split.test)


def test_a_backbone_has_a_rate_of_its_own():
    optimizer = partial(torch.optim.SGD, lr=0.5)
    model = DCCA(
        [5, 5],
        2,
        encoder=nn.Linear(5, 4),
        encoder_learning_rate=[0.0, None],
        optimizer=optimizer,
        keep_best=False,
    )
    before = [tower.encoder.weight.clone() for tower in model.towers]
    trainer().fit(model, synthetic())
    assert [
        torch.equal(t.encoder.weight, w) for t, w in zip(model.towers, before, strict=True)
    ] == [True, False]


@pytest.mark.parametrize(
    ("first", "then", "rate"),
    [
        ("--model.learning_rate 0.02", "", 0.02),
        ("", "--model DCCA --model.learning_rate 0.02", 0.02),
        (
            "--optimizer SGD --optimizer.lr 0.1 --lr_scheduler StepLR --lr_scheduler.step_size 1",
            "--config lightning_logs/version_0/config.yaml --optimizer.lr 0.4",
            0.004,
        ),
    ],
)
def test_a_resumed_run_takes_a_new_rate(nmca, first, then, rate):
    short = f"{DATA} --trainer.limit_train_batches 2"
    nmca(f"fit --model DCCA --model.hidden [4] {short} --trainer.max_epochs 1 {first}")
    nmca(f"fit {then} {short} --trainer.max_epochs 2 --ckpt_path {LAST.format(0)}")
    (group,) = torch.load(LAST.format(1))["optimizer_states"][0]["param_groups"]
    assert group["lr"] == pytest.approx(rate)


def test_resuming_with_another_optimiser_is_refused(nmca):
    nmca(f"fit --model DCCA --model.hidden [4] {DATA} --trainer.max_steps 2 --optimizer SGD")
    with pytest.raises(SystemExit, match="the run had SGD"):
        nmca(f"fit {DATA} --trainer.max_steps 4 --ckpt_path {LAST.format(0)}")


@pytest.mark.parametrize("kind", [NMCA, DCCA])
def test_the_tuners_searches_set_what_the_fit_uses(kind):
    model, data, own = kind([5, 5], 2, hidden=[4]), synthetic(), trainer()
    size = Tuner(own).scale_batch_size(model, datamodule=data, init_val=8, max_trials=2)
    rate = Tuner(own).lr_find(model, datamodule=data, num_training=30, max_lr=0.1).suggestion()
    own.fit(model, data)
    assert (own.global_step, own.train_dataloader.batch_size) == (6, size)
    assert own.optimizers[0].param_groups[0]["lr"] == rate


def test_the_values_really_used_reach_tensorboard_with_the_score():
    model = NMCA([5, 5], 2, encoder="mlp", hidden=[4])
    trainer(logger=TensorBoardLogger(".", default_hp_metric=False), val_check_interval=3).fit(
        model, synthetic()
    )
    run = Path("lightning_logs/version_0")
    used = yaml.safe_load((run / "hparams.yaml").read_text())
    assert (used["learning_rate"], used["weight_decay"], used["procrustes_every"]) == (
        3e-3,
        0.15,
        100,
    )
    events = EventAccumulator(str(run)).Reload()
    assert b"weight_decay" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert events.Scalars("score")[-1].value == pytest.approx(np.mean(model.record.held_out))
    assert np.isfinite([event.value for event in events.Scalars("val/loss")]).all()


def test_the_validation_loss_is_the_models_own():
    model, data = DCCA([5, 5], 2, hidden=[4]), synthetic()
    fit_quietly(model, data, max_steps=2)
    (scores,) = trainer().validate(model, data, verbose=False)
    first, second = (
        np.linalg.qr(e - e.mean(0))[0]
        for e in torch.stack(model(data.rows("val").take().views)).detach().numpy()
    )
    assert scores["val/loss"] == pytest.approx(
        2 - np.linalg.svdvals(first.T @ second).sum(), abs=0.01
    )


def test_overfit_batches_repeats_them():
    seen = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, model, batch, _):
            seen.append(tuple(batch.rows.tolist()))

    data = Synthetic(3000, n_held_out=40, batch_size=16)
    model = NMCA([5, 5], 2, hidden=[4], random_start=True, procrustes_every=3)
    trainer(max_steps=8, overfit_batches=2, callbacks=Watch()).fit(model, data)
    assert len(set(seen)) == 2


def test_the_users_early_stopping_decides():
    stopper = EarlyStopping("val/loss", min_delta=99, patience=12)
    options = {"callbacks": stopper, "limit_train_batches": 1}
    SharedComponents(1, "dcca", 0, {"hidden": [4], "learning_rate": 0}, options, assess=False).fit(
        synthetic().data
    )
    assert stopper.stopped_epoch == 12


def test_a_solved_model_takes_or_refuses_its_trainer_options():
    class Note(Callback):
        def on_fit_end(self, *_):
            Path("ran").touch()

    SharedComponents(1, "cca", trainer_options={"callbacks": Note()}).fit(synthetic().data)
    assert Path("ran").exists()
    with pytest.raises(InputError, match="no option 'max_step'"):
        SharedComponents(1, "cca", trainer_options={"max_step": 3}).fit(synthetic().data)


@pytest.mark.parametrize("setting", [{"hidden": [4]}, {"dropout": 0.1}])
def test_a_setting_that_an_encoder_of_ones_own_cannot_take_is_refused(setting):
    with pytest.raises(InputError, match="given by name"):
        DCCA([5, 5], encoder=nn.Linear(5, 4), **setting)


def test_tied_weights_stay_tied_through_a_checkpoint():
    model, data = (
        DCCA([5, 5, 5], 2, hidden=[4], tie_weights=[0, 2]),
        Synthetic(80, n_views=3, n_held_out=20),
    )
    fit_quietly(model, data, max_steps=3)
    model.save("tied.ckpt")
    first, second, third = (tower.encoder for tower in load("tied.ckpt").towers)
    assert first is third is not second
    with pytest.raises(InputError, match=r"view1 .* fails on a batch of shape \(3, 6\)"):
        DCCA([5, 6], tie_weights=True)


class Louder(DCCA):
    def __init__(self, view_shapes, n_components=None, gain=2.0):
        super().__init__(view_shapes, n_components, hidden=[4])


def test_a_class_of_ones_own_gets_p_values_and_loads_again(nmca):
    fit = SharedComponents(1, Louder, 0, trainer_options={"max_steps": 2}).fit(synthetic().data)
    assert fit.p_values_[0] < 0.01
    options = "--n_components 1 --trainer_options '{max_steps: 2}'"
    assert "Found 1" in nmca(f"analyze {DATA} --model {__name__}.Louder {options} --out out")
    assert type(Louder.load_from_checkpoint("out/model.ckpt")) is Louder
