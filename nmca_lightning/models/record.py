"""What a model remembers of the data that it was fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nmca_lightning.data.viewset import ViewSet
from nmca_lightning.errors import InputError
from nmca_lightning.notices import some


@dataclass
class Record:
    """Plain values, saved in the checkpoint.

    Attributes:
        names: The views' names.
        channels: Each view's channel names, where it had any.
        data, train: Fingerprints of all rows and of the training rows; empty before a fit.
        held_out: Each component's correlation on the rows that chose the model's settings.
        groups: Independent groups of components, once ISA has unmixed them.
    """

    names: list[str]
    channels: list[list[str] | None]
    data: str = ""
    train: str = ""
    held_out: list[float] = field(default_factory=list)
    groups: list[list[int]] | None = None

    def check_channels(self, data: ViewSet) -> None:
        for name, known, given in zip(data.names, self.channels, data.channels, strict=True):
            if known is None or given is None or known == given:
                continue
            if lacking := sorted(set(known) - set(given)):
                raise InputError(
                    f"{name} lacks channels that the model was fitted to: {some(lacking)}"
                )
            raise InputError(f"{name} must have its channels in the fitted order: {some(known)}")


def check_shapes(
    expected: Sequence[tuple[int, ...]], views: Sequence[object], names: Sequence[str]
) -> None:
    """Each of ``views`` is None, or has rows of the expected shape."""
    if len(views) != len(expected):
        raise InputError(f"The model takes {len(expected)} views, not {len(views)}")
    for view, shape, name in zip(views, expected, names, strict=True):
        if view is not None and (found := tuple(getattr(view, "shape", ())))[1:] != shape:
            wanted = ", ".join(map(str, shape))
            raise InputError(f"{name} has shape {found}, but the model takes (rows, {wanted})")
