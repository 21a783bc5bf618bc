"""A sign of life for work that has no known length."""

from tqdm import tqdm


class Progress(tqdm):
    """Counts stages, and appears only once they have taken two seconds."""

    def __init__(self, title: str = "", shown: bool = False) -> None:
        layout = "{desc}: stage {n} [{elapsed}]"
        super().__init__(desc=title, disable=not shown, delay=2, leave=False, bar_format=layout)
