"""The same search for each deep baseline that NMCA's settings for MLPs came from."""

from statistics import fmean

from sklearn.model_selection import ParameterSampler

from benchmarks.common import heading, row
from nmca_lightning._reproduce.trials import Trial, fit_trial, score_digits
from nmca_lightning.datamodules import Digits

SPACE = {
    "learning_rate": [1e-3, 3e-3],
    "weight_decay": [0.0, 0.05, 0.15, 0.5],
    "input_noise": [0.25, 0.5, 0.75, 1.0],
    "hidden": [[256] * 3, [256] * 2, [512]],
    "dropout": [0.0, 0.1],
    "batch_size": [64, 128, 256],
}
DECODERS = {"reconstruction_weight": [0.01, 0.03, 0.1, 0.3]}


def accuracy(model, settings, seed, steps=None):
    """Clustering accuracy on the validation rows of one split, averaged over the three views."""
    options = dict(settings)
    data = Digits(batch_size=options.pop("batch_size", 128), seed=seed)
    trainer = {"enable_progress_bar": False, "max_steps": steps}
    trial = Trial("digits", {}, seed, model, options, trainer)
    return fmean(score_digits(fit_trial(trial, data), data, "val").values())


def search(
    models: tuple[str, ...] = ("dcca", "dccae", "dgcca"),
    count: int = 20,
    steps: int | None = None,
    seed: int = 100,
):
    """``count`` settings on one split of the digits; the best three and the default on two more.

    Args:
        steps: Of the fits to the first split. By default every fit stops by itself.
    """
    heading("Model", "Settings", "Validation accuracy on three splits")
    for model in models:
        space = SPACE | (DECODERS if model in ("dccae", "nmca") else {})
        drawn = [{}, *ParameterSampler(space, count - 1, random_state=seed)]
        first = [accuracy(model, settings, seed, steps) for settings in drawn]
        for n in {0, *sorted(range(count), key=first.__getitem__)[-3:]}:
            more = [accuracy(model, drawn[n], seed + split) for split in (1, 2)]
            row(model, drawn[n] or "default", fmean([first[n], *more]))
