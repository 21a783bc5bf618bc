"""Views in MEG and EEG recordings."""

from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from nmca_lightning.data.viewset import ViewSet
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.readers.meeg import RecordingViews, read_recordings


class MNEViews(MultiviewDataModule):
    """Channel types of one recording, or separate recordings. A row is one sample in time.

    Projectors are applied. Stimulus channels, bad channels and bad spans are left out. Splits
    keep each trial whole or, with under ten trials, each block of time.

    Args:
        source: A Raw, Epochs or Evoked object, a file that MNE reads, or an SPM file. A list is
            separate recordings, one view each.
        ch_types: Each view's channels: types, names or patterns, joined by commas. The default is
            MEG and EEG for one recording, and all data channels for each of several.
        block_seconds: Split by blocks of this length. The default is a twentieth of the
            recording, and at most 10 s.
    """

    def __init__(
        self,
        source: Any,
        ch_types: list[str] | str | None = None,
        block_seconds: float | None = None,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed)
        self.source, self.ch_types, self.block_seconds = source, ch_types, block_seconds

    @cached_property
    def recordings(self) -> RecordingViews:
        return read_recordings(self.source, self.ch_types, self.block_seconds)

    def load(self) -> ViewSet:
        return self.recordings.data

    def to_mne(self, components: ArrayLike) -> Any:
        """(rows, K) components as a Raw, an Epochs or a list of Evoked, like the source."""
        return self.recordings.to_mne(components)

    def patterns(self, components: ArrayLike) -> dict[str, Any]:
        """Each view's spatial patterns of (rows, K) components: an Evoked, with k at time k."""
        return self.recordings.patterns(components)
