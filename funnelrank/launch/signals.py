"""The signals that ask a job to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop_signal(react: Callable[[], object]) -> Iterator[None]:
    """Calls `react` on SIGTERM or a first Ctrl-C. A second Ctrl-C interrupts, as usual."""
    if threading.current_thread() is not threading.main_thread():  # no other thread gets signals
        yield
        return
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in (signal.SIGTERM, signal.SIGINT)}

    def handle(number: int, _: object) -> None:
        signal.signal(signal.SIGINT, previous[signal.SIGINT])
        react()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
