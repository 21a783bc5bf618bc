"""A sign of life for work that has no known length."""

import os
import shutil
import sys
import time
from contextvars import ContextVar
from threading import Event, Thread
from typing import Self

_DELAY, _TERMINAL_PERIOD, _LOG_PERIOD = 2.0, 0.25, 10.0
# The work in progress that is to be shown, outermost first.
_open: list["Progress"] = []
# Of a machine's training processes, only the first shows any.
_visible = ContextVar("visible", default=os.environ.get("LOCAL_RANK", "0") == "0")


class Progress:
    """Names a piece of work on stderr once it has taken two seconds.

    Nested pieces share the line and the clock of the outermost. A terminal has that line redrawn
    and finally erased; a pipe or a file gets a plain one every ten seconds. tqdm would not do, as
    it draws only when it is updated, and a read or a solve is one long call.

    Args:
        shown: False also hides all the work inside this piece.

    Attributes:
        detail: Follows the title.
    """

    def __init__(self, title: str = "", shown: bool = True) -> None:
        self.title, self.shown, self.detail = title, shown, ""
        self._stages = 0
        self._clock: tuple[Thread, Event] | None = None

    def update(self) -> None:
        """Count a stage."""
        self._stages += 1
        self.detail = f"stage {self._stages}"

    def __str__(self) -> str:
        return f"{self.title}: {self.detail}" if self.detail else self.title

    def __enter__(self) -> Self:
        self._outer_visible = _visible.get()
        _visible.set(self.shown and self._outer_visible)
        if _visible.get():
            _open.append(self)
            if len(_open) == 1:
                done = Event()
                thread = Thread(target=_show, args=[time.monotonic(), done], daemon=True)
                self._clock = thread, done
                thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._clock is not None:
            (thread, done), self._clock = self._clock, None
            done.set()
            thread.join()
        if self in _open:
            _open.remove(self)
        _visible.set(self._outer_visible)


def _show(start: float, done: Event) -> None:
    stream, wait, width = sys.stderr, _DELAY, 0
    while not done.wait(wait):
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        line = f"[{minutes}:{seconds:02}] {' | '.join(map(str, _open[-2:]))}"
        if stream.isatty():
            line = line[: shutil.get_terminal_size().columns - 1].ljust(width)
            # The cursor waits at the start, so that a notice writes over the line.
            wait, width, end = _TERMINAL_PERIOD, len(line), "\r"
        else:
            wait, end = _LOG_PERIOD, "\n"
        print(line, end=end, file=stream, flush=True)
    if width:
        print(" " * width, end="\r", file=stream, flush=True)
