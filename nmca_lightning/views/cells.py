"""What the text in a table's cell stands for."""

import re
from collections.abc import Iterable

from nmca_lightning.errors import InputError

MISSING_TEXT = frozenset(
    {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "null", "none"}
    | {"missing", "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)

_SPACES = " \u00a0\u202f'"
_GROUPING = {".": f",{_SPACES}", ",": f".{_SPACES}"}
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[-+−]?\d+)?|[-+−]?inf(?:inity)?",
        re.IGNORECASE,
    )
    for mark, grouping in _GROUPING.items()
}
_PLAIN = {
    mark: str.maketrans({**dict.fromkeys(grouping), mark: ".", "−": "-"})
    for mark, grouping in _GROUPING.items()
}


def is_missing(text: str) -> bool:
    return text.strip().casefold() in MISSING_TEXT


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text))


def to_number(text: str, decimal: str) -> float | None:
    """The number written, which may have its thousands grouped; None for other text."""
    return float(text.translate(_PLAIN[decimal])) if _NUMBER[decimal].fullmatch(text) else None


def decimal_mark(cells: Iterable[str], origin: str, separator: str = "") -> str:
    """The mark of the first cell that can be read in only one way."""
    unsettled = None
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if _NUMBER[mark].fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            # Semicolons are the sign of a locale in which 1.234 is over a thousand.
            if marks and ("," in cell or separator == ";"):
                unsettled = cell
    if unsettled:
        raise InputError(
            f"{origin}: the mark in {unsettled!r} could be decimal or could group thousands; "
            "set decimal to '.' or ','"
        )
    return "."
