"""Token ids of varying length through an embedding, beside a table."""

import torch
from lightning import Trainer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from nmca_lightning.models import NMCA


def texts(n_rows: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The higher a row's score, the more of its words have an odd id."""
    rows = []
    for score in torch.rand(n_rows):
        length = int(torch.randint(20, 60, ()))
        words = 2 * torch.randint(1, 10, (length,)) + (torch.rand(length) < score)
        rows.append((words, score + 0.1 * torch.randn(3)))
    return rows


def collate(rows: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, list[torch.Tensor]]:
    words, scores = zip(*rows, strict=True)
    return {"views": [pad_sequence(list(words), batch_first=True), torch.stack(scores)]}


def main() -> float:
    encoders = [nn.EmbeddingBag(20, 8, padding_idx=0), "mlp"]
    model = NMCA([None, 3], 1, encoder=encoders, scaling=[None, "channel"], learning_rate=0.02)
    loaders = [DataLoader(texts(n), 25, collate_fn=collate) for n in (400, 100)]
    Trainer(max_epochs=15, accelerator="cpu").fit(model, *loaders)
    return model.record.held_out[0]


if __name__ == "__main__":
    print(f"Held-out correlation: {main():.2f}")
