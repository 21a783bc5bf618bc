"""What we are timed against: cca-zoo's models, and NMCA's networks as plain convolutions."""

import time
import warnings
from itertools import pairwise

import numpy as np
import torch
from cca_zoo import deep, gam, linear, nonparametric
from lightning import Callback, Trainer
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader

from nmca_lightning.encoders import Encoder
from nmca_lightning.training import quiet_lightning


class StepClock(Callback):
    """Times steps from one's end to the next one's, so that fetching the batch counts."""

    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, trainer, model, *_):
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    @property
    def milliseconds(self):
        return 1000 * np.median(np.diff(self.ends))


class GroupedConvolutions(Encoder):
    """The same networks, with each row as one sample of length 1."""

    def build(self, shape):
        width, units = shape[0], 256 * shape[0]
        self.layers = nn.Sequential(
            nn.Conv1d(width, units, 1, groups=width),
            nn.ReLU(),
            nn.Conv1d(units, width, 1, groups=width),
        )

    def forward(self, view):
        return self.layers(view[..., None])[..., 0]

    def make_decoder(self, n_features, shape):
        decoder = type(self)()
        decoder.build(shape)
        return decoder


class RowsAsLength(GroupedConvolutions):
    """The quickest layout for those convolutions: the batch as one long sample."""

    def forward(self, view):
        return self.layers(view.T[None])[0].T


class DeepPeer:
    """Its DCCA, DCCAE or DGCCA, with the scaling and the final CCA that it leaves to the user."""

    def __init__(self, name, n_components, hidden, batch_size, steps):
        self.name, self.n_components, self.hidden = name, n_components, hidden
        self.batch_size, self.steps = batch_size, steps

    def _network(self, n_in, n_out):
        pairs = pairwise([n_in, *self.hidden])
        layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(self.hidden[-1], n_out))

    def _scaled(self, views):
        return [s.transform(v).astype("f4") for s, v in zip(self.scalers, views, strict=True)]

    @torch.no_grad()
    def _embed(self, views):
        parts = zip(self.model.encoders, self._scaled(views), strict=True)
        return [
            torch.cat([encoder(block) for block in torch.from_numpy(view).split(4096)]).double()
            for encoder, view in parts
        ]

    def fit(self, views, callbacks=(), accelerator="cpu"):
        self.scalers, k = [StandardScaler().fit(view) for view in views], self.n_components
        parts = [[self._network(view.shape[1], k) for view in views]]
        if self.name == "DCCAE":
            parts.append([self._network(k, view.shape[1]) for view in views])
        self.model = getattr(deep, self.name)(k, *parts, learning_rate=1e-3)
        rows = deep.MultiviewDataset(self._scaled(views))
        loader = DataLoader(rows, self.batch_size, shuffle=True, drop_last=True)
        off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        options = {"max_steps": self.steps, "callbacks": [*callbacks], **dict.fromkeys(off, False)}
        with quiet_lightning(), warnings.catch_warnings(action="ignore"):
            Trainer(accelerator=accelerator, **options).fit(self.model, loader)
        embedded = self._embed([view[:10_000] for view in views])
        self.align = linear.MCCA(k).fit([view.numpy() for view in embedded])
        return self

    def transform(self, views):
        return self.align.transform([view.numpy() for view in self._embed(views)])


def peer_for(name, n_components, n_rows, widths, steps):
    """cca-zoo's fastest model; None if it has none, or would need over 10 GiB or many minutes."""
    values = n_rows * sum(widths)
    if name == "cca":
        kind = linear.RidgeCCA if len(widths) == 2 else linear.MCCA
        return kind(n_components, shrinkage=0.01)
    # Its fit also ranks each channel by transforming the rows again.
    if name == "kcca" and n_rows * len(widths) <= 6000 and sum(widths) <= 100:
        return nonparametric.KCCA(n_components, kernel="rbf", shrinkage=0.01)
    if name == "spline" and values <= 2e7 and sum(widths) <= 1000:
        return gam.GAMCCA(n_components)
    if values <= 2e7 and (name == "dgcca" or (name in ("dcca", "dccae") and len(widths) == 2)):
        return DeepPeer(name.upper(), n_components, [256] * 3, 128, steps)
    return None


def peer_grids(k, widths, n_rows):
    """cca-zoo's settings to choose from. Its kernel and spline problems grow with the cube."""
    models = {"MCCA": [linear.MCCA(k, shrinkage=s) for s in (0.01, 0.1, 0.5, 0.9, 0.99)]}
    if n_rows * len(widths) <= 4000:
        gamma = [0.5 / width for width in widths]
        models["KCCA"] = [
            nonparametric.KCCA(k, kernel="rbf", gamma=gamma, shrinkage=s) for s in (1e-3, 0.01, 0.1)
        ]
    if sum(widths) <= 700:
        models["GAMCCA"] = [gam.GAMCCA(k, k=5, sp=penalty) for penalty in (0.01, 1.0, 100.0)]
    return models
