"""Faults that the user can put right. The command line prints them without a traceback."""


class InputError(ValueError):
    """Data, a file or a setting that cannot be used; the message names the place and the cause."""


class CollapseError(InputError):
    """The views' embeddings span fewer directions than there are components."""
