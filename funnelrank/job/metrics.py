"""The metrics that a job can name."""

from collections.abc import Mapping

from funnelrank.errors import nearest
from funnelrank.job.section import Mistake
from funnelrank.job.sources import Data
from funnelrank.job.tasks import Task

HIGHER_IS_BETTER = {"auc": True, "gauc": True, "logloss": False, "mae": False, "rmse": False}
_METRICS = {
    "binary": ("auc", "gauc", "logloss"),
    "rate": ("logloss", "mae", "rmse"),
    "amount": ("mae", "rmse"),
}


def check_validation_metric(chosen: str, tasks: Mapping[str, Task], data: Data) -> None:
    metrics = ["loss"] + [
        f"{name}.{prefix}{metric}"
        for name, task in tasks.items()
        for prefix in (("", "joint_") if task.given else ("",))
        for metric in _METRICS[task.kind]
        if metric != "gauc" or data.group
    ]
    if chosen not in metrics:
        hint = "It needs data.group." if chosen.endswith("gauc") and not data.group else ""
        raise Mistake(
            "train.validate.metric",
            f'"{chosen}" is not measured in this job. {hint or nearest(chosen, metrics)}',
        )
