"""What the steps add up between two lines of the log. It stays on the device until it is read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Tally:
    def __init__(self, tasks: list[str], device: torch.device) -> None:
        self._tasks = tasks
        self.by_task = {
            key: torch.zeros(len(tasks), device=device) for key in ("loss", "coefficient", "steps", "blamed")
        }
        self.by_task["orphans"] = torch.zeros(len(tasks), dtype=torch.int64)
        self.overall = {key: torch.zeros((), device=device) for key in ("norm", "kept")}
        self.overall |= {
            key: torch.zeros((), dtype=torch.int64, device=device) for key in ("dropped", "in_a_row", "longest")
        }

    def add(self, losses: Tensor, coefficients: Tensor, has_rows: Tensor, norm: Tensor, dropped: Tensor) -> None:
        counted = has_rows & ~dropped
        self.by_task["loss"] += losses.where(counted, 0)
        self.by_task["coefficient"] += coefficients.where(counted, 0)
        self.by_task["steps"] += counted
        self.by_task["blamed"] += ~losses.isfinite()
        self.overall["norm"] += norm.where(~dropped, 0)
        self.overall["kept"] += ~dropped
        self.overall["dropped"] += dropped
        self.overall["in_a_row"].add_(1).mul_(dropped)
        self.overall["longest"].clamp_(min=self.overall["in_a_row"])

    def add_orphans(self, counts: np.ndarray) -> None:
        self.by_task["orphans"].numpy()[:] += counts.astype(np.int64)

    def totals(self) -> dict[str, Any]:
        """Since the run began."""
        orphans = dict(zip(self._tasks, self.by_task["orphans"].tolist(), strict=True))
        return {"dropped_steps": int(self.overall["dropped"]), "orphans": {name: n for name, n in orphans.items() if n}}

    def take_means(self) -> dict[str, Any]:
        """Since the last call. A task that had no rows has null."""

        def means(key: str) -> dict[str, float | None]:
            values = zip(self._tasks, self.by_task[key].tolist(), self.by_task["steps"].tolist(), strict=True)
            return {name: _mean(total, steps) for name, total, steps in values}

        norm = _mean(float(self.overall["norm"]), float(self.overall["kept"]))
        result = {"loss": means("loss"), "weight": means("coefficient"), "gradient_norm": norm}
        for key in ("loss", "coefficient", "steps", "norm", "kept"):
            (self.by_task | self.overall)[key].zero_()
        return result


def _mean(total: float, count: float) -> float | None:
    return total / count if count and np.isfinite(total) else None
