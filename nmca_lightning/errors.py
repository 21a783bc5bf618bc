"""Faults and doubts that the user can put right. The command line prints each as one line."""


class InputError(ValueError):
    """Data, a file or a setting that cannot be used; the message names the place and the cause."""


class CollapseError(InputError):
    """The views' embeddings span fewer directions than there are components."""


class DataWarning(UserWarning):
    """Something about the user's data that was left out, inferred or found doubtful."""
