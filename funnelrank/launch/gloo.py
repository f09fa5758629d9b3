"""Keeps Gloo's threads from aborting the process at its exit."""

import time
from pathlib import Path

_POLL_SECONDS, _MOST_POLLS = 0.002, 1000


def let_gloo_finish() -> None:
    """Waits until the threads that ran the last exchanges are asleep.

    They release their tensors after the caller has continued, and need the GIL to do so. If Python has begun to exit
    by then, the process aborts. Destroying the group ends them only if nothing else refers to it.
    """
    for _ in range(_MOST_POLLS):
        time.sleep(_POLL_SECONDS)  # which wakes one that waits for the GIL
        if not any(map(_is_at_work, Path("/proc/self/task").glob("*"))):
            return


def _is_at_work(thread: Path) -> bool:
    try:
        return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()
    except OSError:  # it has ended
        return False
