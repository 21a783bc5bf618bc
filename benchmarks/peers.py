"""cca-zoo's fastest model for each of our jobs. Each has ``fit`` and ``transform``."""

import warnings
from itertools import pairwise

import torch
from cca_zoo import deep, gam, linear, nonparametric
from lightning import Trainer
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader

from nmca_lightning.training import quiet_lightning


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
    """None where cca-zoo has no such model, or would need over 10 GiB or many minutes."""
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
