"""Where a step's time goes, by the host's clock. On a GPU, which the host does not wait for, work that
is queued in one phase may be charged to the next phase that has to wait."""

import time
from typing import Literal, get_args

Phase = Literal["data", "lookup", "dense", "exchange"]


class Clock:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Begins a step. The time since the last one ended is charged to nothing."""
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._charged_to = time.perf_counter()

    def charge(self, phase: Phase) -> None:
        """Gives the phase the time since the last call."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._charged_to
        self._charged_to = now
