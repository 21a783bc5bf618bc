"""A pretrained text model, which takes its tokenizer's output, beside a table of measurements.

It needs ``pip install transformers``. The model's name or folder may be given as an argument.
"""

import sys

import numpy as np
import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, random_split
from transformers import AutoModel, AutoTokenizer

from nmca_lightning.models import NMCA

WEATHER = {"freezing": -8, "cold": 2, "cool": 10, "warm": 21, "hot": 30, "scorching": 38}
PLACES = ["by the sea", "in town", "up in the hills all afternoon", "at home"]


class Sentences(nn.Module):
    """The mean of a frozen model's token vectors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name).requires_grad_(False)

    def forward(self, tokens) -> torch.Tensor:
        mask = tokens["attention_mask"][..., None]
        return (self.model(**tokens).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)


def reports(n_rows: int = 300) -> list[tuple[str, torch.Tensor]]:
    """A sentence about each day, and that day's readings of four thermometers."""
    rng = np.random.default_rng(0)
    return [
        (f"it was {word} {rng.choice(PLACES)}", torch.tensor(rng.normal(WEATHER[word], 4, 4)))
        for word in rng.choice(list(WEATHER), n_rows)
    ]


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> float:
    tokenizer = AutoTokenizer.from_pretrained(name)

    def collate(rows):
        texts, readings = zip(*rows, strict=True)
        return [tokenizer(list(texts), padding=True, return_tensors="pt"), torch.stack(readings)]

    train, val = (
        DataLoader(p, 16, collate_fn=collate) for p in random_split(reports(), [0.8, 0.2])
    )
    model = NMCA([None, 4], 1, encoder=[Sentences(name), "mlp"], hidden=[16], learning_rate=0.01)
    Trainer(max_epochs=10, accelerator="cpu").fit(model, train, val)
    return model.record.held_out[0]


if __name__ == "__main__":
    print(f"Held-out correlation: {main(*sys.argv[1:]):.2f}")
