"""The threads that decode and encode a worker's rows. Results come in order, so their number changes no batch."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")
_BATCHES_AHEAD = 8
_MOST_THREADS = 8


def default_threads(cores: int) -> int:
    """A thread holds Python's lock about an eighth of the time, so more would only keep it from the GPU's driver."""
    return max(min(cores, _MOST_THREADS), 1)


class Pool(ThreadPoolExecutor):
    def __init__(self, threads: int) -> None:
        super().__init__(threads, "stream")
        self.threads = threads

    def ahead(self, items: Iterator[T]) -> Iterator[T]:
        """The same items, none of which may be None. From now on, the next is made while the last is used."""

        def waited_for(coming: Future[T | None]) -> Iterator[T]:
            while (item := coming.result()) is not None:
                coming = self.submit(next, items, None)
                yield item

        return waited_for(self.submit(next, items, None))

    def spread(self, calls: Iterable[Callable[[], T]], at_once: int) -> Iterator[T]:
        """The calls' results. The caller makes any that no thread has begun, so the pool's work may call this."""
        if at_once <= 1:
            return map(operator.call, calls)
        begun = _early(((call, self.submit(call)) for call in calls), at_once)
        return (call() if future.cancel() else future.result() for call, future in begun)


@contextmanager
def streaming(steps: Callable[[Pool], Iterator[T]], threads: int, finish: Callable[[T], U]) -> Iterator[Iterator[U]]:
    """What `finish` makes of each step's rows. The caller's thread only cuts views; the pool does the rest."""
    pool = Pool(threads)
    try:
        yield map(Future.result, _early((pool.submit(finish, each) for each in steps(pool)), _BATCHES_AHEAD))
    finally:
        pool.shutdown(cancel_futures=True)


def _early(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, of which `count` have been drawn at any time."""
    drawn = deque(islice(items, count - 1))
    for item in items:
        drawn.append(item)
        yield drawn.popleft()
    while drawn:
        yield drawn.popleft()
