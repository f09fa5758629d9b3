"""Keeps Gloo's network thread from interrupting the threads that it waits for.

When a message arrives for a connection whose lock is held, that thread tries again at once, without sleeping. If its
waking has just pushed the holder off the core, it spins for a whole time slice: milliseconds, for each exchange.
Linux never lets a thread of the batch class push another aside when it wakes.
"""

import os
from contextlib import suppress
from pathlib import Path


def quieten_gloo() -> None:
    """For the groups that exist. Only speed depends on it, so a sandbox may refuse."""
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
