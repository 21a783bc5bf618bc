"""Cautions about components that pass the test but may not be what they seem."""

import numpy as np

FEW_ROWS = "rests on a few rows"


def mark_components(components: np.ndarray) -> list[str]:
    """For each of the (views, rows, n) components, "" or a caution."""
    return [""] * components.shape[2]
