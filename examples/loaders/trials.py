"""A 1-D convolution over trials of (channels, time), in tesla and in volts."""

import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nmca_lightning.models import DCCA


def trials(n_trials: int) -> TensorDataset:
    """Both views carry a rhythm of random phase, whose strength they share."""
    strength, time = torch.rand(n_trials, 1, 1) + 0.2, torch.arange(40)
    meg, eeg = (
        strength * (time + 7 * torch.rand(n_trials, 1, 1)).sin()
        + 0.1 * torch.randn(n_trials, 3, 40)
        for _ in range(2)
    )
    return TensorDataset(1e-13 * meg, 1e-6 * eeg)


def main() -> float:
    encoder = nn.Sequential(nn.Conv1d(3, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    model = DCCA([(3, 40), (3, 40)], n_components=1, encoder=encoder, tie_weights=True)
    loaders = DataLoader(trials(300), 50, shuffle=True), DataLoader(trials(100), 100)
    Trainer(max_epochs=10, accelerator="cpu").fit(model, *loaders)
    return model.record.held_out[0]


if __name__ == "__main__":
    print(f"Held-out correlation: {main():.2f}")
