"""How many rows a step may look at. Every sample in a fit has one of these sizes."""

# Enough rows to settle a sign, a scale or a quantile.
FEW_ROWS = 2000
# Beyond this many rows, further ones no longer change a setting or a p-value.
MANY_ROWS = 20_000
# The values of a sample that is passed over hundreds of times, and of one that is held just once.
QUICK_VALUES, AMPLE_VALUES = 2**22, 2**25


def quick_rows(width: int) -> int:
    return min(MANY_ROWS // 2, max(FEW_ROWS // 4, QUICK_VALUES // width))


def ample_rows(width: int) -> int:
    return min(MANY_ROWS, max(FEW_ROWS, AMPLE_VALUES // width))
