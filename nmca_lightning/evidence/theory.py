"""Whether the sizes of a problem meet the conditions under which Lyu and Fu prove recovery."""

from collections.abc import Sequence
from dataclasses import dataclass

from nmca_lightning.errors import InputError


@dataclass(frozen=True)
class Condition:
    """A theorem's ``name``, whether its condition ``holds``, and a ``sentence`` that says why."""

    name: str
    holds: bool
    sentence: str


def theory_conditions(widths: Sequence[int], n_components: int, n_rows: int) -> list[Condition]:
    """The conditions on sizes in Theorems 2 and 3, and in Corollary 1, of the paper.

    A view of M channels has R private directions, which cannot be observed. R is taken to be
    M - K, the most that the theorems allow. Nothing here checks that the data follows the model.
    """
    if len(widths) < 2 or min(widths) < 1 or n_components < 0:
        raise InputError(
            f"Give two or more positive widths and K of 0 or more; got {list(widths)} and "
            f"{n_components}"
        )
    private = [max(0, width - n_components) for width in widths]
    # Equation 13 asks for R (R + 1) / 2 >= M, which is hardest on the narrowest view.
    width, spare = min(widths), min(private)
    pairs, needed = spare * (spare + 1) // 2, n_components + sum(private)
    room, diverse, enough = width >= n_components, pairs >= width, n_rows >= needed
    return [
        Condition(
            "Theorem 2",
            room and spare > 0,
            f"The narrowest view has {width} channels for {n_components} shared components, "
            + (
                f"which leaves room for {spare} of its own. Distortions can be removed if no "
                "shared component is a function of the others."
                if spare
                else "so it has no room for anything of its own."
            ),
        ),
        Condition(
            "Theorem 3",
            diverse,
            f"With R = {spare} private directions in the narrowest view, R(R + 1)/2 = {pairs} "
            + (
                f"reaches its {width} channels, so shared components may depend on each other."
                if diverse
                else f"is below its {width} channels, so shared components that are functions "
                "of each other are not covered."
            ),
        ),
        Condition(
            "Corollary 1",
            enough,
            f"There are {n_rows:,} rows, and the shared subspace is determined only from "
            f"{needed:,}: one for each shared or private direction.",
        ),
    ]
