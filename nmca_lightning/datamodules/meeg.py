"""Views in MEG and EEG recordings."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nmca_lightning._data.lags import Lags
from nmca_lightning._data.viewset import ViewSet
from nmca_lightning._readers import read_views
from nmca_lightning._readers.meeg import RecordingViews, is_recording, read_recordings
from nmca_lightning._readers.source import Source
from nmca_lightning.datamodules.base import MultiviewDataModule
from nmca_lightning.views.gather import as_views


def _opened(item: Any) -> Any:
    """An array, a table or a file of one as a ``View``; a recording as it is."""
    if isinstance(item, str | Path):
        is_table = not is_recording(Source.parse(item))
        return read_views([item], missing=[], min_views=0)[0] if is_table else item
    is_array = hasattr(item, "shape") or (isinstance(item, list) and item and np.isscalar(item[0]))
    return as_views([item], ["stimulus"])[0] if is_array else item


class MNEViews(MultiviewDataModule):
    """Channel types of one recording, or separate recordings. A row is one sample in time.

    Projectors are applied. Bad channels and bad spans are left out. Splits keep
    each trial whole or, with under ten trials, each block of time.

    Args:
        source: A Raw, Epochs or Evoked object, a file that MNE reads, or an SPM file. A list is
            separate recordings, one view each, and then any arrays or files of a stimulus: (times,)
            or (times, features) beside a Raw, and (trials, times) or (trials, features, times)
            beside the others.
        ch_types: Each view's channels: types, names or patterns, joined by commas. The default is
            MEG and EEG for one recording, and all data channels for each of several. A view of
            stimulus channels alone has an indicator for each event code, and "annotations" has one
            for each description.
        block_seconds: Split by blocks of this length. The default is a twentieth of the
            recording, and at most 10 s.
        lags: Each view's time lags: None, a list of rows, or a span such as "0..24" or "0..0.4s".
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
        lags: Lags = None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed, lags)
        self.source, self.ch_types, self.block_seconds = source, ch_types, block_seconds

    @cached_property
    def recordings(self) -> RecordingViews:
        is_list = isinstance(self.source, list | tuple)
        source = [_opened(item) for item in self.source] if is_list else self.source
        return read_recordings(source, self.ch_types, self.block_seconds)

    def load(self) -> ViewSet:
        return self.recordings.data

    def to_mne(self, components: ArrayLike) -> Any:
        """(rows, K) components as a Raw, an Epochs or a list of Evoked, like the source."""
        return self.recordings.to_mne(components)

    def with_views(self, views: Sequence[ArrayLike | None]) -> Any:
        """A copy of the source whose views hold these (rows, channels) values, such as those of
        ``SharedComponents.remove``; a list for several recordings. Other channels, bad spans and
        annotations stay as they were, and so does a view that is None. A data frame's channels are
        matched by name."""
        return self.recordings.with_views(views)

    def patterns(self, components: ArrayLike) -> dict[str, Any]:
        """Each view's spatial patterns of (rows, K) components: an Evoked, with k at time k."""
        return self.recordings.patterns(components)
