"""Models on a GPU, and what can be checked of that without one."""

import numpy as np
import pytest
import torch
from fit_all import CASES, uneven_data
from lightning import Callback, Trainer

from nmca_lightning import SharedComponents, load
from nmca_lightning._predictor.towers import InputNoise
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.models import NMCA, GradientModel
from nmca_lightning.models.encoding import BatchEncoder
from nmca_lightning.models.self_supervised import PairwiseModel
from nmca_lightning.training.trainers import fit_quietly

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
TRAINED = [name for name, (kind, _) in CASES.items() if issubclass(kind, GradientModel)]


def fitted(name, trainer=None, **model_options):
    torch.manual_seed(0)
    (kind, options), data = CASES[name], uneven_data()
    model = kind(data.view_shapes, 2, **options, **model_options)
    settings = {"accelerator": "cpu", "devices": 1, "max_steps": 20, **(trainer or {})}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
    Trainer(**quiet, **settings).fit(model, data)
    return model.eval(), data


@pytest.mark.parametrize("name", TRAINED)
def test_a_step_stays_on_its_device_and_reads_no_value(name):
    # Meta tensors have no values to read, and do not mix with the CPU's.
    model, data = fitted(name)
    batch = data.transfer_batch_to_device(
        next(iter(data.train_dataloader())), torch.device("meta"), 0
    )
    model.to("meta").train()
    model.trainer.training = True
    # The pairwise losses pick the rows that have both views, if any may lack one.
    may_lack = not isinstance(model, PairwiseModel)
    encode = BatchEncoder(model.predictor, model.processes, model.recipe, None, may_lack)
    if model.recipe.input_noise:
        encode.noises = {0: InputNoise(torch.randn(9, 5)).to("meta")}
    if isinstance(model, NMCA):
        model.target = model.target.to(next(model.parameters()))
    sum(model.losses(encode(batch), batch).values()).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("name", CASES)
def test_prediction_makes_its_tensors_where_the_model_is(name):
    model, data = fitted(name)
    views = [*data.rows("test").take().views[:2], None]
    expected = model.predict_views(views)
    with torch.device("meta"):
        found = model.predict_views(views)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [
        ("cpu", "bf16-mixed"),
        pytest.param("cuda", "bf16-mixed", marks=gpu),
        pytest.param("cuda", "16-mixed", marks=gpu),
    ],
)
@pytest.mark.parametrize("name", TRAINED)
def test_mixed_precision_learns_as_much_as_full(name, accelerator, precision):
    mixed = fitted(name, {"accelerator": accelerator, "precision": precision})[0]
    assert mixed.record.held_out == pytest.approx(fitted(name)[0].record.held_out, abs=0.05)


@gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_cpus_answer(name):
    # The two devices draw different random numbers.
    quiet = {"input_noise": 0} if name in TRAINED else {}
    answers = []
    for accelerator in ("cpu", "cuda"):
        model, data = fitted(name, {"accelerator": accelerator, "precision": "64-true"}, **quiet)
        views = data.rows("test").take().views
        answers.append(model.to(accelerator).predict_views(views).cpu())
    torch.testing.assert_close(*answers, rtol=1e-5, atol=1e-5, equal_nan=True)


class ForbidSynchronising(Callback):
    def on_train_batch_start(self, trainer, *_):
        # The first step makes the optimiser's state.
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@gpu
@pytest.mark.parametrize("encoder", ["channelwise", "mlp"])
def test_a_step_of_nmca_never_waits_for_the_gpu(encoder):
    model = NMCA([5, 5], 2, encoder=encoder, random_start=True, keep_best=False)
    try:
        fit_quietly(
            model, Synthetic(), accelerator="cuda", max_steps=20, callbacks=[ForbidSynchronising()]
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.best.step == 20


@gpu
@pytest.mark.parametrize("name", TRAINED)
def test_a_run_resumed_on_a_gpu_ends_as_the_whole_one_and_opens_on_a_cpu(name):
    def run(steps, start=None):
        torch.manual_seed(0)
        (kind, options), data = CASES[name], uneven_data()
        model = kind(data.view_shapes, 2, **options)
        trainer = Trainer(accelerator="cuda", devices=1, max_steps=steps, logger=False)
        trainer.fit(model, data, ckpt_path=start)
        return model.eval().predict_views(data.rows("test").take().views), trainer

    whole, trainer = run(200)
    stored = load(trainer.checkpoint_callback.best_model_path)
    resumed = run(200, run(100)[1].checkpoint_callback.best_model_path)[0]
    for found in (resumed, stored.predict_views(uneven_data().rows("test").take().views)):
        torch.testing.assert_close(found, whole, rtol=0, atol=1e-3, equal_nan=True)


@gpu
@pytest.mark.parametrize("name", ["nmca", "dccae"])
def test_the_estimator_trains_images_on_a_gpu(name):
    views = Synthetic(600, n_channels=[36, 5], distortion="none", scir_db=0).data.views
    views = [views[0].reshape(-1, 1, 6, 6), views[1]]
    options = {"accelerator": "cuda", "max_steps": 200}
    fit = SharedComponents(2, name, 0, trainer_options=options, isa=True).fit(views)
    assert fit.score(views) > 0.8
    assert fit.p_values_.max() < 0.01
    assert np.isfinite(fit.predict_view(views, 1)).all()
