"""Two faults of Gloo's threads, mended through what Linux tells of them."""

import os
import time
from contextlib import suppress
from pathlib import Path

from funnelrank.launch.scheduling import threads

_POLL_SECONDS, _MOST_POLLS = 0.002, 1000


def quieten_gloo() -> None:
    """Keeps the network threads of the groups that exist from interrupting the threads that they wait for.

    When a message arrives for a connection whose lock is held, Gloo's thread tries again at once, without sleeping. If
    its waking has just pushed the holder off the core, it spins for a whole time slice: milliseconds, for each
    exchange. A thread of the batch class never pushes another aside when it wakes.
    """
    for thread in threads():
        with suppress(OSError):
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def let_gloo_finish() -> None:
    """Waits until the threads that ran the last exchanges are asleep.

    They let go of their tensors after the caller has gone on, and need the GIL to do so. If Python has begun to exit
    by then, the process aborts. Destroying the group ends them only if nothing else refers to it.
    """
    for _ in range(_MOST_POLLS):
        time.sleep(_POLL_SECONDS)  # which wakes one that waits for the GIL
        if not any(map(_is_at_work, threads())):
            return


def _is_at_work(thread: Path) -> bool:
    try:
        return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()
    except OSError:  # it has ended
        return False
