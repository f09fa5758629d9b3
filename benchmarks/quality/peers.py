"""The default settings, beside XGBoost and torch-rechub on the same features. All stop early on `valid`."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import funnelrank
from benchmarks import workloads
from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.rechub import Rechub
from benchmarks.workloads import JobDict, example
from funnelrank.job.sources import Source

_MOST_EPOCHS, _BATCH = 10, 1024
# The peers know no funnel, so every task is unconditional.
_KUAIRAND_TASKS = {"click": {"label": "is_click"}, "long_view": {"label": "long_view"}, "like": {"label": "is_like"}}


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    contenders = {
        "funnelrank": _ours,
        "funnelrank without counts": partial(_ours, overrides=[runs.NO_COUNTS]),
        "XGBoost": _xgboost,
        "torch-rechub MMoE": _rechub,
    }
    for dataset, title in (("census", "Census"), ("kuairand", "KuaiRand")):
        for name, contender in contenders.items():
            yield Trial(f"{title}, test AUC", name, seed, partial(_trial, dataset, name, contender, toy))


def _trial(
    dataset: str, name: str, contender: Callable[[JobDict, Path], dict[str, float]], toy: bool, folder: Path, seed: int
) -> Result:
    logs, began = runs.real_logs(dataset, folder, toy), time.perf_counter()
    job = example(f"{dataset}/job") | ({"tasks": _KUAIRAND_TASKS} if dataset == "kuairand" else {})
    aucs = contender(runs.on(job, logs, folder, seed), logs["test"])
    return {name: aucs | {"seconds on one core": time.perf_counter() - began}}


def _ours(job: JobDict, test: Path, overrides: Sequence[str] = ()) -> dict[str, float]:
    return _figures(funnelrank.evaluate(runs.train(job, *overrides), test))


def _xgboost(job: JobDict, test: Path) -> dict[str, float]:
    return _figures(funnelrank.baseline(job, data=test))


def _figures(result: dict[str, Any]) -> dict[str, float]:
    names = {"auc": "{}", "gauc": "{} GAUC", "calibration": "{} calibration"}
    tasks = result["tasks"].items()
    return {name.format(task): each[key] for key, name in names.items() for task, each in tasks if each.get(key)}


def _rechub(job: JobDict, test: Path) -> dict[str, float]:
    """It is given our encoder's bins and values, and keeps the epoch with the best mean AUC."""
    loaded, encoding = workloads.fitted(job)
    (training,), (valid,), (testing,) = (
        workloads.in_memory(loaded, encoding, sources)
        for sources in (loaded.data.train, loaded.data.valid, [Source(path=[str(test)])])
    )
    torch.manual_seed(loaded.run.seed)
    rival = Rechub(encoding, len(loaded.tasks), _BATCH, known=training)
    loader, best, weights = rival.loader(training), 0.0, {}
    for _ in range(_MOST_EPOCHS):
        rival.train_an_epoch(loader)
        if (auc := roc_auc_score(valid.own, rival.predict(valid))) <= best:
            break
        best, weights = auc, copy.deepcopy(rival.model.state_dict())
    rival.model.load_state_dict(weights)
    aucs: np.ndarray = roc_auc_score(testing.own, rival.predict(testing), average=None)
    return dict(zip(loaded.graph.names, aucs.tolist(), strict=True))
