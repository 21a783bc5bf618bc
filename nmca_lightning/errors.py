"""Faults and doubts that the user can put right. The command line prints each as one line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Data, a file or a setting that cannot be used; the message names the place and the cause."""


class CollapseError(InputError):
    """The views' embeddings span fewer directions than there are components."""


class DataWarning(UserWarning):
    """Something about the user's data that was left out, inferred or found doubtful."""


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn a library's failure to get memory into a ``MemoryError`` that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        is_full = re.search("out of memory|allocate memory|not enough memory|bad_alloc", str(error))
        if not is_full and not isinstance(error, MemoryError):
            raise
        asked = re.search(r"allocate ([\d.]+ \w+)", str(error))
        raise MemoryError(
            f"Ran out of {'GPU ' * ('CUDA' in str(error))}memory"
            f"{f', asking for {asked[1]}' if asked else ''}. Use fewer channels, lags or rows or, "
            "for a trained model, a smaller batch_size or encoder"
        ) from error
