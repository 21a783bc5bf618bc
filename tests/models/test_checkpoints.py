"""Checkpoints are self-contained, resume exactly, and never choose what code runs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from nmca_lightning import load
from nmca_lightning.datamodules import ArrayViews, Synthetic
from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA, DCCA, NMCA, GradientModel
from nmca_lightning.models.catalog import MODELS
from nmca_lightning.training.trainers import fit_quietly

PATH, MARKER = Path("model.ckpt"), Path("marker")


class Marker:
    """Leaves a file behind if it is ever made or unpickled."""

    def __init__(self):
        MARKER.touch()

    def __reduce__(self):
        return Marker, ()


def synthetic(seed=0):
    return Synthetic(80, n_held_out=40, batch_size=16, seed=seed)


def saved(model):
    fit_quietly(model, synthetic(), max_steps=3)
    model.save(PATH)
    return model


def assert_same_predictions(first, second):
    views = synthetic().rows("test").take().views
    assert_close(first.predict_views(views), second.predict_views(views), rtol=0, atol=0)


def rewrite(**header):
    checkpoint = torch.load(PATH, weights_only=True)
    checkpoint["nmca"].update(header)
    torch.save(checkpoint, PATH)


@pytest.mark.parametrize("kind", MODELS.values())
def test_a_loaded_model_predicts_exactly_as_before(kind):
    options = {"hidden": [8]} if issubclass(kind, GradientModel) else {}
    model = saved(kind([5, 5], np.int64(2), **options))
    state = torch.get_rng_state()
    loaded = load(PATH)
    assert type(loaded) is kind
    assert loaded.record == model.record
    assert not loaded.training
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_predictions(loaded, model)
    assert_same_predictions(kind.load_from_checkpoint(PATH), model)


def test_an_encoder_of_ones_own_must_be_passed_again():
    model = saved(DCCA([5, 5], 2, encoder=nn.Linear(5, 4)))
    with pytest.raises(InputError, match="Pass it again"):
        load(PATH)
    with pytest.raises(InputError, match="does not fit DCCA"):
        load(PATH, encoder=nn.Linear(5, 3))
    assert_same_predictions(load(PATH, encoder=nn.Linear(5, 4)), model)


ROUTES = ["load", "load_from_checkpoint"] + [
    f"{interface} {stage}"
    for interface in ("Trainer", "nmca")
    for stage in ("fit", "validate", "test", "predict")
]


@pytest.fixture(params=ROUTES)
def read(request, nmca):
    """Reads a resumable DCCA at PATH by one route."""
    train(DCCA([5, 5], hidden=[4]), synthetic(), callbacks=[ModelCheckpoint(".", PATH.stem)])
    interface, _, stage = request.param.partition(" ")
    data = "--data Synthetic --data.n_samples 80 --data.n_held_out 40 --data.batch_size 16"
    options = {"datamodule": synthetic(), "ckpt_path": PATH, "weights_only": False}
    return {
        "load": lambda: load(PATH),
        "load_from_checkpoint": lambda: DCCA.load_from_checkpoint(PATH),
        "Trainer": lambda: getattr(Trainer(accelerator="cpu", logger=False, max_steps=15), stage)(
            DCCA([5, 5], hidden=[4]), **options
        ),
        "nmca": lambda: nmca(f"{stage} --ckpt_path {PATH} {data} --trainer.max_steps 15"),
    }[interface]


def test_a_pickled_object_is_refused_unmade(read):
    rewrite(extra=object.__new__(Marker))
    with pytest.raises((InputError, SystemExit), match="Refused"):
        read()
    assert not MARKER.exists()


def test_a_class_path_among_the_hyper_parameters_is_refused_unmade(read):
    name, checkpoint = f"{__name__}.Marker", torch.load(PATH, weights_only=True)
    checkpoint["hyper_parameters"] = {"_instantiator": name, "encoder": {"class_path": name}}
    torch.save(checkpoint, PATH)
    with pytest.raises((InputError, SystemExit), match="Refused"):
        read()
    assert not MARKER.exists()


@pytest.mark.parametrize("place", ["model", "encoder"])
def test_a_class_named_in_the_file_is_never_made(place, nmca):
    arguments, name = saved(DCCA([5, 5], hidden=[4])).arguments(), f"{__name__}.Marker"
    arguments["encoder"][0] = {"name": name, "options": {}}
    rewrite(**({"model": name} if place == "model" else {"arguments": arguments}))
    with pytest.raises(InputError, match="Marker"):
        load(PATH)
    with pytest.raises(SystemExit, match="Marker"):
        nmca(f"fit --ckpt_path {PATH} --data Synthetic")
    assert not MARKER.exists()


def test_a_file_cannot_make_a_backbone_fetch_weights(monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", lambda *_, **__: Marker())
    arguments = saved(DCCA([5, 5], hidden=[4])).arguments()
    arguments["view_shapes"][0] = [3, 32, 32]
    arguments["encoder"][0] = {"name": "backbone", "options": {"weights": "DEFAULT"}}
    rewrite(arguments=arguments)
    with pytest.raises(InputError, match="cannot set 'weights'"):
        load(PATH)
    assert not MARKER.exists()


def flip_a_weight(model):
    stored = model.predictor.heads[0]["weights"].numpy().tobytes()[:8]
    PATH.write_bytes(PATH.read_bytes().replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: PATH.unlink(), "Cannot read"),
        (lambda _: PATH.write_bytes(PATH.read_bytes()[:500]), "damaged"),
        (flip_a_weight, "checksum"),
        (lambda model: torch.save(model.state_dict(), PATH), "not a checkpoint of"),
        (lambda _: rewrite(format=99), "format version 99"),
        (lambda _: rewrite(model="KCCA"), "does not fit KCCA"),
    ],
)
def test_an_unusable_file_is_explained(damage, message):
    damage(saved(CCA([5, 5])))
    with pytest.raises(InputError, match=message):
        load(PATH)


def test_a_failed_save_leaves_the_earlier_file(monkeypatch):
    model = saved(CCA([5, 5]))

    def full_disk(path, _):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(InputError, match="No space"):
        model.save(PATH)
    assert list(Path().iterdir()) == [PATH]
    assert_same_predictions(load(PATH), model)


def train(model, data, resume=None, callbacks=()):
    Trainer(
        accelerator="cpu",
        max_steps=14,
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, datamodule=data, ckpt_path=resume)
    return model.eval()


@pytest.mark.parametrize(
    "make",
    [
        lambda: NMCA([5, 5], 2, hidden=[8], random_start=True, procrustes_every=4, keep_best=False),
        lambda: DCCA([5, 5], 2, hidden=[8], dropout=0.2, keep_best=False),
    ],
    ids=["NMCA", "DCCA"],
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(make):
    keeper = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = train(make(), synthetic(), callbacks=[keeper])
    for step in (5, 7):
        assert_same_predictions(train(make(), synthetic(), f"step={step}.ckpt"), unbroken)
    with pytest.raises(InputError, match="other data"):
        train(make(), synthetic(seed=1), "step=7.ckpt")


def test_a_run_that_stopped_by_itself_gains_no_step_when_resumed(nmca):
    fit = "fit --data Synthetic --data.n_samples 80 --data.n_held_out 40 --patience 1"
    nmca(f"{fit} --model DCCA --model.hidden [4]")
    printed = nmca(f"{fit} --ckpt_path lightning_logs/version_0/checkpoints/last.ckpt")
    assert "nothing was trained" in printed
    assert "Saved" not in printed
    steps = {torch.load(path)["global_step"] for path in Path().rglob("last.ckpt")}
    assert len(steps) == 1


def test_rows_that_trained_a_model_cannot_pass_as_its_test_rows():
    views, model = synthetic().data.views, CCA([5, 5])
    fit_quietly(model, ArrayViews(views, seed=0))
    model.save(PATH)
    with pytest.raises(InputError, match="split differently"):
        Trainer(accelerator="cpu", logger=False).test(load(PATH), ArrayViews(views, seed=1))
