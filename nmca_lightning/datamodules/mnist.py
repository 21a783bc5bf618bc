"""Noisy MNIST, the two-view benchmark of Wang, Arora, Livescu and Bilmes (2015)."""

from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._design.design import Split, split_units
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.errors import InputError
from nmca_lightning.views import pair_views


def _read_mnist(root: Path, train: bool, download: bool) -> tuple[Tensor, Tensor]:
    """(images, 28, 28) bytes and their (images,) digits."""
    from torchvision.datasets import MNIST

    folder = root / "MNIST" / "raw"
    try:
        dataset = MNIST(root, train=train, download=download)
    # torchvision meets a damaged file with any of these.
    except (RuntimeError, OSError, HTTPException, ValueError, TypeError, AssertionError) as error:
        if len(list(folder.glob("*-ubyte"))) >= len(MNIST.resources):
            raise InputError(f"The MNIST files in {folder} are damaged; delete them") from error
        cause = " ".join(str(error).strip().split("\n")[-1].split())[:120]
        problem = f"Cannot download MNIST ({cause})" if download else "MNIST is missing"
        raise InputError(f"{problem}. Put its four unzipped *-ubyte files in {folder}") from error
    if len(dataset.data) != len(dataset.targets):
        raise InputError(f"The MNIST files in {folder} hold unequal numbers of images and labels")
    return dataset.data, dataset.targets


def _partners(kinds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(images,) another image of each one's kind, using each once; itself if there is no other."""
    partners = np.arange(len(kinds))
    for kind in np.unique(kinds):
        ring = rng.permutation(np.flatnonzero(kinds == kind))
        partners[ring] = np.roll(ring, 1)
    return partners


class NoisyMNIST(MultiviewDataModule):
    """One view is a rotated digit. The other is a different image of that digit, with noise.

    The views share only the digit, so the pairing carries the label. Images are therefore split
    first and paired within their part. MNIST's test images are the test rows. Views are
    (rows, 1, 28, 28) in [0, 1], and a row's id is its two images' numbers.

    Args:
        root: The folder that holds ``MNIST/raw``, as torchvision lays it out.
        download: Fetch the files if they are not there.
        max_angle: Rotations are whole degrees, up to this many either way.
        noise: Each pixel gains a uniform value up to this, and is then cut off at 1.
        val_fraction: Share of MNIST's training images that decides when training stops.
        seed: Draws the split, the pairs, the angles and the noise, and orders the batches.
    """

    def __init__(
        self,
        root: str | Path = "data",
        download: bool = True,
        max_angle: int = 45,
        noise: float = 1.0,
        batch_size: int = 128,
        val_fraction: float = 1 / 6,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, val_fraction, 0.0, seed)
        if not 0 <= max_angle <= 180 or not 0 <= noise < np.inf:
            raise InputError(
                f"max_angle must be 0 to 180 and noise 0 or more, not {max_angle} and {noise}"
            )
        self.root, self.download = Path(root).expanduser(), download
        self.max_angle, self.noise = max_angle, noise

    def load(self) -> ViewSet:
        from torchvision.transforms.v2 import InterpolationMode, functional

        files = [_read_mnist(self.root, train, self.download) for train in (True, False)]
        images, digits = (torch.cat(both) for both in zip(*files, strict=True))
        n_known, labels = len(files[0][0]), digits.numpy()
        parts = np.where(np.arange(len(labels)) < n_known, 0, 2)
        parts[split_units(np.arange(n_known), self.val_fraction, 0, self.seed).val] = 1
        rng = np.random.default_rng(self.seed)
        partners = _partners(3 * labels + parts, rng)
        own = np.flatnonzero(partners != np.arange(len(labels)))
        self._parts = parts[own]

        rotated, noisy = (
            functional.to_dtype(images[torch.from_numpy(rows), None], torch.float32, scale=True)
            for rows in (own, partners[own])
        )
        angles = rng.integers(-self.max_angle, self.max_angle + 1, len(own))
        # One call an angle, as one an image would take many seconds.
        for angle in np.unique(angles).tolist():
            rows = np.flatnonzero(angles == angle)
            rotated[rows] = functional.rotate(rotated[rows], angle, InterpolationMode.BILINEAR)
        noisy.add_(torch.from_numpy(rng.random(noisy.shape, np.float32)), alpha=self.noise)
        views = [view.clamp_(0, 1) for view in (rotated, noisy)]
        ids = np.array([f"{first}:{partners[first]}" for first in own], object)
        return replace(pair_views(views, ["rotated", "noisy"], labels[own]), row_ids=ids)

    def make_split(self) -> Split:
        rows = np.arange(len(self.data))
        return Split(*(rows[self._parts == part] for part in range(3)))
