"""PNG files, augmented afresh at each read, beside a table. Two workers load them."""

from pathlib import Path

import numpy as np
import torch
from lightning import Trainer
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset, random_split
from torchvision.transforms import v2

from nmca_lightning.models import NMCA


class Discs(Dataset):
    """Pictures of discs, and noisy measurements of each disc's radius."""

    def __init__(self, folder: Path, n_rows: int = 400) -> None:
        rng = np.random.default_rng(0)
        radii = rng.uniform(2, 7, (n_rows, 1))
        self.table = torch.tensor(radii + rng.normal(0, 0.5, (n_rows, 4)), dtype=torch.float32)
        self.paths = [folder / f"{row}.png" for row in range(n_rows)]
        for path, (radius,) in zip(self.paths, radii, strict=True):
            picture = Image.new("L", (16, 16))
            ImageDraw.Draw(picture).circle(tuple(rng.uniform(7, 9, 2)), radius, fill=255)
            picture.save(path)
        self.augment = v2.Compose([v2.PILToTensor(), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> list[torch.Tensor]:
        return [self.augment(Image.open(self.paths[row])), self.table[row]]


def main(folder: Path = Path("discs")) -> float:
    folder.mkdir(exist_ok=True)
    train, val = random_split(Discs(folder), [0.8, 0.2])
    loader = DataLoader(train, 32, shuffle=True, num_workers=2, persistent_workers=True)
    model = NMCA([(1, 16, 16), 4], n_components=1, encoder=["conv", "mlp"], hidden=[8, 8])
    Trainer(max_epochs=8, accelerator="cpu").fit(model, loader, DataLoader(val, 80))
    return model.record.held_out[0]


if __name__ == "__main__":
    print(f"Held-out correlation: {main():.2f}")
