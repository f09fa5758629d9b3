"""The signals that ask a job to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from funnelrank.errors import Stopped

_signalled = threading.Event()


@contextmanager
def on_stop_signal(react: Callable[[], object]) -> Iterator[None]:
    """Calls `react` on SIGTERM or a first Ctrl-C. A second Ctrl-C interrupts, as usual."""
    if threading.current_thread() is not threading.main_thread():  # no other thread gets signals
        yield
        return
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in (signal.SIGTERM, signal.SIGINT)}

    def handle(number: int, _: object) -> None:
        signal.signal(signal.SIGINT, previous[signal.SIGINT])
        _signalled.set()
        react()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def stopping_on_signal(message: str) -> Iterator[Callable[[], None]]:
    """Raises `Stopped` in the block on a stop signal, and gives a function that raises it if there has been one.

    A launch inside the block takes the signals for itself, and its work may end as usual. Call the function after it.
    """

    def stop_if_signalled() -> None:
        if _signalled.is_set():
            raise Stopped(message)

    _signalled.clear()
    with on_stop_signal(stop_if_signalled):
        try:
            yield stop_if_signalled
        except Stopped:
            raise
        except Exception:
            stop_if_signalled()  # a library that was interrupted may raise an error of its own
            raise
