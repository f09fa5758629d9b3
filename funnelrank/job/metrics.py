"""The metrics that a job can name."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from funnelrank.errors import nearest
from funnelrank.job.section import Mistake
from funnelrank.job.sources import Data
from funnelrank.job.tasks import Task

DEFAULT_CUTOFF = 10
ERRORS = {"binary": ("logloss",), "rate": ("logloss", "mae", "rmse"), "amount": ("mae", "rmse")}
"""For each kind of task, the metrics for which lower is better. All the others measure ranking."""


class Metric(NamedTuple):
    """`like.joint_ndcg@5` is `("like", True, "ndcg@5")`."""

    task: str
    joint: bool
    key: str

    @classmethod
    def parse(cls, name: str) -> Self:
        task, _, key = name.rpartition(".")
        return cls(task, key.startswith("joint_"), key.removeprefix("joint_"))

    @property
    def field(self) -> str:
        """Its key among the task's results."""
        return "joint_" * self.joint + self.key

    def __str__(self) -> str:
        return f"{self.task}.{self.field}"


def higher_is_better(key: str) -> bool:
    return key not in ("loss", *ERRORS["rate"])


def cutoffs_in(names: Iterable[str]) -> list[int]:
    """The default K, and each that one of the names ends in."""
    return sorted({DEFAULT_CUTOFF, *(int(at[1]) for name in names if (at := re.search(r"@([1-9][0-9]{0,8})$", name)))})


def ranking_keys(kind: str, cutoffs: Iterable[int]) -> list[str]:
    """The metrics of the top of a list. Only NDCG can take a rate or an amount as its gain."""
    if kind != "binary":
        return [f"ndcg@{at}" for at in cutoffs]
    return [*(f"{name}@{at}" for name in ("ndcg", "recall", "hit") for at in cutoffs), "mrr"]


def order_metrics(tasks: Mapping[str, Task], like: Iterable[str]) -> list[str]:
    """The ranking metrics, at each K that the names in `like` have."""
    keys = {kind: ["auc", "gauc"] * (kind == "binary") + ranking_keys(kind, cutoffs_in(like)) for kind in ERRORS}
    return _names(tasks, keys)


def check_validation_metric(chosen: str, tasks: Mapping[str, Task], data: Data) -> None:
    metrics = ["loss", *_names(tasks, ERRORS), *order_metrics(tasks, [chosen])]
    if chosen not in metrics:
        raise Mistake("train.validate.metric", f'"{chosen}" is not measured in this job. {nearest(chosen, metrics)}')
    require_groups("train.validate.metric", chosen, data)


def require_groups(key: str, name: str, data: Data) -> None:
    metric = Metric.parse(name).key
    if metric == "gauc" and not data.group:
        raise Mistake(key, f'"{name}" is not measured in this job. It needs data.group.')
    if (metric == "mrr" or "@" in metric) and not (data.group or data.request):
        raise Mistake(key, f'"{name}" is not measured in this job. It needs data.request or data.group.')


def _names(tasks: Mapping[str, Task], keys: Mapping[str, Iterable[str]]) -> list[str]:
    return [
        str(Metric(name, joint, key))
        for name, task in tasks.items()
        for joint in ((False, True) if task.given else (False,))
        for key in keys[task.kind]
    ]
