"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 5


class Display:
    def __init__(self, step: int, last_step: int, visible: bool) -> None:
        console = Console(stderr=True)
        self._visible, self._last_step, self._line_at = visible, last_step, -float("inf")
        self._has_bar = visible and console.is_terminal and log.isEnabledFor(logging.INFO)
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
        self._bar = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            status,
            console=console,
            refresh_per_second=4,
            disable=not self._has_bar,
        )
        self._task = self._bar.add_task("", total=last_step, completed=step)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def advance(self, step: int) -> None:
        if self._has_bar:
            self._bar.update(self._task, completed=step)

    def trained(self, step: int, rows: int, seconds: float, losses: Mapping[str, float | None]) -> None:
        left = timedelta(seconds=round(seconds / step * (self._last_step - step)))
        status = f"{rows / seconds:,.0f} rows/s, {left} left; loss: {_numbers(losses)}"
        if self._has_bar:
            self._bar.update(self._task, description=status)
        elif self._visible and (time.monotonic() - self._line_at > _SECONDS_BETWEEN_LINES or step == self._last_step):
            self._line_at = time.monotonic()
            log.info("step %d/%d: %s", step, self._last_step, status)

    def validated(self, step: int, result: Mapping[str, Any], is_best: bool) -> None:
        headlines = {
            f"{name} {metric}": metrics[metric]
            for name, metrics in result["tasks"].items()
            for metric in ["auc" if "auc" in metrics else "mae"]
        }
        self.say(f"step {step} on data.valid: {_numbers({'loss': result['loss'], **headlines})}{' (best)' * is_best}")

    def spent(self, seconds: Mapping[str, float]) -> None:
        shares = ", ".join(f"{phase} {each / sum(seconds.values()):.0%}" for phase, each in seconds.items())
        self.say(f"Share of the steps' time: {shares}.")

    def say(self, message: str, level: int = logging.INFO) -> None:
        if self._visible:
            log.log(level, "%s", message)


def _numbers(named: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {'-' if value is None else f'{value:.4g}'}" for name, value in named.items())
