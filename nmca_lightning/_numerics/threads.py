"""How the solvers use a processor's cores.

A library's own threads meet at a barrier in each of thousands of small operations, and spin while
they wait, which starves other libraries and other processes. So each operation gets one thread, and
the cores take whole views, folds or blocks of rows.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from threading import Lock
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

# Operations on fewer values than this are too short to outlast a handover of Python's lock.
_WORTH_A_THREAD = 2**15

# The threads that this piece of work may start; None outside ``one_thread_each``.
_spare: ContextVar[int | None] = ContextVar("spare", default=None)
_libraries = cache(ThreadpoolController)


class _Limit:
    """The libraries' settings belong to the process, so the last fit to end restores them."""

    def __init__(self) -> None:
        self._lock, self._restore, self._users, self.allowed = Lock(), ExitStack(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self.allowed = torch.get_num_threads()
                self._restore.enter_context(_libraries().limit(limits=1))
            self._users += 1
            torch.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()
            torch.set_num_threads(self.allowed)


_limit = _Limit()


@contextmanager
def one_thread_each() -> Iterator[None]:
    """``in_parallel`` gets the threads that torch had. The settings are left as they were found."""
    with ExitStack() as stack:
        if _spare.get() is None:
            stack.enter_context(_limit)
            stack.callback(_spare.reset, _spare.set(_limit.allowed))
        yield


def in_parallel[T](function: Callable[..., T], *arguments: Iterable[Any], size: int) -> list[T]:
    """As ``map``. The results do not depend on the number of threads.

    Args:
        size: About how many values one operation of one call works on.
    """
    calls, spare = list(zip(*arguments, strict=True)), _spare.get() or 1
    count = min(spare, len(calls))
    if count < 2 or size < _WORTH_A_THREAD or torch.get_default_device().type != "cpu":
        return [function(*call) for call in calls]
    context, has_grad = copy_context(), torch.is_grad_enabled()

    def run(call: tuple[Any, ...]) -> T:
        _spare.set(spare // count)
        with torch.set_grad_enabled(has_grad):
            return function(*call)

    with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(lambda call: context.copy().run(run, call), calls))
