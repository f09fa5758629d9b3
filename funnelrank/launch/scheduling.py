"""Tells Linux how to run a worker's threads. Only speed depends on it, so a sandbox may refuse."""

import os
from contextlib import suppress
from pathlib import Path

from funnelrank.data.schedule import share


def quieten_gloo() -> None:
    """Keeps the network threads of the groups that exist from interrupting the threads that they wait for.

    When a message arrives for a connection whose lock is held, Gloo's thread tries again at once, without sleeping. If
    its waking has just pushed the holder off the core, it spins for a whole time slice: milliseconds, for each
    exchange. A thread of the batch class never pushes another aside when it wakes.
    """
    for thread in _threads():
        with suppress(OSError):
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def take_own_cores(rank: int, workers: int, threads: int) -> None:
    """Shares out the cores, if there are enough. A waiting worker's messages then never queue behind another's work."""
    cores = sorted(os.sched_getaffinity(0))
    if workers * threads <= len(cores):
        mine = [cores[at] for at in share(len(cores), rank, workers)]
        for thread in _threads():
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), mine)


def _threads() -> list[Path]:
    return list(Path("/proc/self/task").glob("*"))
