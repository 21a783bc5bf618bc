"""Time lags and the removal of components, beside meegkit and MNE.

meegkit is no dependency of the project: ``pip install meegkit`` for ``cvep`` and ``hour``.
"""

import time
from pathlib import Path
from typing import Any

import mne
import numpy as np
from scipy.signal import lfilter

from benchmarks.common import heading, isolated, peak_mebibytes, row, timed
from nmca_lightning import SharedComponents

CVEP = "cvep/thielen2021_sub-01.npz"


def _lagged(series: np.ndarray, lags: range) -> np.ndarray:
    """(times, channels * lags) copies made by hand, with zeros before the start."""
    padded = np.pad(series, [(lags[-1], 0), (0, 0)])
    copies = [padded[lags[-1] - lag :][: len(series)] for lag in lags]
    return np.stack(copies, axis=2).reshape(len(series), -1)


def _correlations(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(one.T, other.T, strict=True)])


def _meegkit(covariance: np.ndarray, width: int, count: int) -> list[np.ndarray]:
    from meegkit.cca import nt_cca

    return [own[:, :count] for own in nt_cca(None, None, None, covariance, width)[:2]]


def _cvep(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At 120 Hz: (trials, times, 8) EEG, (codes, times, 2) codes and onsets, each trial's code."""
    file = np.load(folder / CVEP)
    codes = np.tile(file["V"][:, ::2].astype(float), 5)
    onsets = np.diff(codes, prepend=0).clip(0)
    return file["X"][..., ::2].transpose(0, 2, 1) * 1e6, np.stack([codes, onsets], 2), file["y"]


def cvep(folder: Path, models: tuple[str, ...] = ("cca", "spline", "dcca")) -> None:
    """EEG against 36 lags of a flashing code: the first 30 trials train, and the last 40 test."""
    eeg, codes, shown = _cvep(folder)
    lags, n_times, short = range(36), eeg.shape[1], 252
    heading("Method", "Test rows", "Those with all lags", "Decoded from 2.1 s", "Curves", "Seconds")

    def report(name: str, of_eeg: Any, of_code: Any, *rest: Any) -> None:
        found = np.stack([of_eeg(trial) for trial in eeg[-40:]])
        expected = np.stack([of_code(code) for code in codes])
        scores = [
            _correlations(np.vstack(found[:, start:]), np.vstack(expected[shown[-40:], start:]))
            for start in (0, lags[-1])
        ]
        likeness = np.corrcoef(found[:, :short, 0], expected[:, :short, 0])[:40, 40:]
        decoded = np.mean(likeness.argmax(axis=1) == shown[-40:])
        row(name, *(" / ".join(f"{r:.3f}" for r in own) for own in scores), f"{decoded:.1%}", *rest)

    both = np.c_[np.vstack(eeg[:30]), np.vstack([_lagged(codes[n], lags) for n in shown[:30]])]
    (a, b), seconds = timed(lambda: _meegkit(np.cov(both.T), 8, 3))
    report("meegkit", lambda x: x @ a, lambda code: _lagged(code, lags) @ b, "", seconds)
    views, trials = [np.vstack(eeg[:30]), np.vstack(codes[shown[:30]])], np.arange(30)
    for model in models:
        fit = SharedComponents(3, model, 0, lags=[None, lags], progress=False)
        _, seconds = timed(fit.fit, views, groups=trials.repeat(n_times))
        report(
            model,
            lambda x, fit=fit: fit.transform([x, None])[0],
            lambda code, fit=fit: fit.transform([None, code])[1],
            fit.curves_[0]["kind"] if fit.curves_ else "",
            seconds,
        )


def _listening(n_rows: int, n_features: int) -> list[np.ndarray]:
    """64 channels of coloured noise that respond to the first of some features of a stimulus."""
    rng = np.random.default_rng(0)
    stimulus = lfilter([1], [1, -0.7], rng.standard_normal((n_rows, n_features)), axis=0)
    eeg, mixing = np.empty((n_rows, 64)), rng.normal(size=(64, 64))
    for part in np.array_split(eeg, 16):
        part[:] = lfilter([1], [1, -0.9], rng.standard_normal(part.shape), axis=0) @ mixing
        part += 5 * rng.standard_normal(part.shape)
    response = lfilter(np.sin(np.arange(24) / 2) * np.hanning(24), 1, stimulus[:, 0])
    for channel, gain in zip(eeg.T, 0.1 * rng.normal(size=64), strict=True):
        channel += gain * response
    return [eeg, stimulus]


def _hour(method: str, n_features: int) -> tuple[float, float, float]:
    """Seconds, peak MiB, and the first correlation in a further minute."""
    n_rows, lags = 3600 * 128, range(32)
    views = _listening(n_rows + 60 * 128, n_features)
    train, test = [view[:n_rows] for view in views], [view[n_rows:] for view in views]
    start = time.process_time()
    if method == "meegkit":
        from meegkit.utils import tscov

        # Its own lagged covariance, ten seconds at a time: the whole matrix would take 7 GiB.
        parts = np.array_split(np.hstack(train), 360)
        covariance = sum(tscov(part, np.array(lags))[0] for part in parts)
        weights = _meegkit(covariance, 64 * len(lags), 3)
        seconds = time.process_time() - start
        found = [_lagged(view, lags) @ own for view, own in zip(test, weights, strict=True)]
    else:
        fit = SharedComponents(3, method, lags=lags, progress=False).fit(train)
        seconds = time.process_time() - start
        found = fit.transform(test)
    return seconds, peak_mebibytes(), _correlations(*(own[len(lags) :] for own in found))[0]


def hour(n_features: int = 1, methods: tuple[str, ...] = ("cca", "spline", "meegkit")) -> None:
    """An hour of 64 channels at 128 Hz and of a stimulus, with 32 lags of both."""
    heading("Method", "Seconds", "Peak MiB", "Correlation in a further minute")
    for method in methods:
        row(method, *isolated(_hour, method, n_features))


def unrelated(pairs: int = 200, first_seed: int = 1000, model: str = "spline") -> None:
    """How often unrelated lagged series give a component. Seeds cycle through the memory of the
    series, which views have lags, and whether there are trials."""
    found = []
    for seed in range(first_seed, first_seed + pairs):
        rng = np.random.default_rng(seed)
        memory, n_rows = (0, 0.5, 0.9, 0.99)[seed % 4], 1500
        views = [lfilter([1], [1, -memory], rng.normal(size=(n_rows, n)), axis=0) for n in (4, 2)]
        lags: Any = [range(-4, 1) if seed // 4 % 2 else None, range(10)]
        trials = (None, np.arange(n_rows) // 60, np.arange(n_rows) // 250)[seed % 3]
        fit = SharedComponents("auto", model, lags=lags, predictor=False, progress=False)
        found.append(fit.fit(views, groups=trials).n_components_ > 0)
    heading("Model", "Pairs", "With a component")
    row(model, pairs, f"{sum(found)} ({np.mean(found):.1%})")


def online(folder: Path) -> None:
    """One ``transform`` of both views of a two-second trial of ``cvep``."""
    eeg, codes, shown = _cvep(folder)
    views, trial = [np.vstack(eeg[:10]), np.vstack(codes[shown[:10]])], [eeg[-1], codes[shown[-1]]]
    trial, groups = [own[:240] for own in trial], np.arange(10).repeat(eeg.shape[1])
    heading("Model", "Curves", "Median CPU ms")
    for model, bend in (("cca", 0), ("spline", 0), ("spline", 1)):
        # A distortion makes the default model keep its curves.
        given, one = ([np.exp(x / 6) if bend else x, code] for x, code in (views, trial))
        fit = SharedComponents(3, model, lags=[None, range(36)]).fit(given, groups=groups)
        times = [timed(fit.transform, one)[1] for _ in range(300)]
        row(model, fit.curves_[0]["kind"] if fit.curves_ else "", 1000 * np.median(times))


def _distorted(values: np.ndarray, kind: str) -> np.ndarray:
    """Each channel through a curve of its own, for values of about unit size between blinks."""
    scales = np.linspace(6, 12, values.shape[1])
    if kind == "saturating":
        return scales * np.arcsinh(2 * values / scales) / 2
    return scales * np.expm1(values / scales) if kind == "exponential" else values


def _blinking(eeg: np.ndarray, seed: int, leak: float, noise: float) -> tuple[Any, ...]:
    """(rows, channels) EEG with planted blinks, an EOG channel, and (rows,) where they are."""
    rng = np.random.default_rng(seed)
    onsets = (rng.random(len(eeg)) < 1 / 400) * rng.uniform(0.6, 1.4, len(eeg))
    blinks = np.convolve(onsets, np.hanning(36), "same")
    pattern = 12 * np.exp(-3 * rng.permutation(eeg.shape[1]) / eeg.shape[1])
    eog = 30 * blinks + leak * eeg[:, pattern.argmax()] + noise * rng.normal(size=len(eeg))
    return eeg + np.outer(blinks, pattern), eog[:, None], blinks > 0


def _regressed(eeg: np.ndarray, eog: np.ndarray) -> np.ndarray:
    info = mne.create_info(eeg.shape[1] + 1, 120, ["eeg"] * eeg.shape[1] + ["eog"])
    raw = mne.io.RawArray(np.c_[eeg, eog].T, info).set_eeg_reference([])
    return mne.preprocessing.EOGRegression().fit(raw).apply(raw).get_data("eeg").T


def blinks(folder: Path, seeds: int = 3, first_seed: int = 100, model: str = "spline") -> None:
    """Blinks planted in 105 s of real EEG. The error is the root mean square distance from the
    same channels without blinks, over those channels' own, once each has lost its mean."""
    mne.set_log_level("error")
    trials = _cvep(folder)[0]
    heading("Distortion", "EOG", "MNE: all, in blinks, between", "remove: all, in blinks, between")
    for kind in ("none", "saturating", "exponential"):
        for title, leak, noise in (("clean", 0, 0.3), ("with brain and noise", 1, 2)):
            errors = []
            for seed in range(first_seed, first_seed + seeds):
                brain = np.vstack(trials[10 * (seed % 10) :][:10])
                brain = (brain - brain.mean(axis=0)) / brain.std()
                eeg, eog, during = _blinking(brain, seed, leak, noise)
                truth, eeg = _distorted(brain, kind), _distorted(eeg, kind)
                fit = SharedComponents(1, model, progress=False).fit([eeg, eog])
                for cleaned in (_regressed(eeg, eog), fit.remove([eeg, eog], [0])[0]):
                    squares = np.square(cleaned - truth - np.mean(cleaned - truth, axis=0))
                    parts = squares, squares[during], squares[~during]
                    errors.append([(own.mean() / truth.var(axis=0).mean()) ** 0.5 for own in parts])
            means = np.reshape(errors, (seeds, 2, 3)).mean(axis=0)
            row(kind, title, *(", ".join(f"{e:.3f}" for e in own) for own in means))


COMMANDS = [cvep, hour, unrelated, blinks, online]
