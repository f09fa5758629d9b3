"""Each sharing structure against two single-task models, as the tasks grow less related.

The rows follow the MMoE paper (Ma et al., KDD 2018): each task is one wavy function of a direction in the
input, and the cosine between the two directions is their relatedness. Here the labels are binary, and one is rare.
"""

from bisect import bisect
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import funnelrank
from benchmarks import workloads
from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.workloads import JobDict
from funnelrank.job.load import load_job
from funnelrank.models.ranker import Ranker
from funnelrank.models.sharing import STRUCTURES

COSINES = (1.0, 0.5, 0.0)
ALONE = "single-task models"
_INPUTS, _PARAMETERS = 32, 12_000
_OFFSETS = {"common": -1.0, "rare": -4.5}


def table_name(cosine: float) -> str:
    return f"Simulated tasks at cosine {cosine}"


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    for cosine in COSINES[:1] if toy else COSINES:
        yield Trial(table_name(cosine), "all", seed, partial(_trial, cosine, toy))


def _write(log: Path, rows: int, cosine: float, random: np.random.Generator) -> None:
    """The inputs are isotropic, so any two directions at this angle would do."""
    inputs = random.normal(size=(rows, _INPUTS)).astype(np.float32)
    along = {"common": inputs[:, 0], "rare": cosine * inputs[:, 0] + np.sqrt(1 - cosine**2) * inputs[:, 1]}
    columns = {"inputs": pa.FixedSizeListArray.from_arrays(inputs.ravel(), _INPUTS), "site": np.zeros(rows, np.int8)}
    for task, each in along.items():
        logit = _OFFSETS[task] + 0.5 * each + np.sin(2 * each + 1) + np.sin(3 * each + 2)
        columns[task] = random.random(rows) < 1 / (1 + np.exp(-logit))
    pq.write_table(pa.table(columns), log)


def _sized(job: JobDict, sharing: str, parameters: int) -> JobDict:
    """With the widest layers that keep the dense model within `parameters`."""

    def at(width: int) -> JobDict:
        below = {} if sharing in ("embedding", "gated") else {"expert_layers": [width]}
        return job | {"model": {"sharing": sharing, "tower_layers": [width] * (2 - len(below)), **below}}

    def size(width: int) -> int:
        return sum(map(torch.numel, Ranker(load_job(at(width)), encoding).parameters()))

    _, encoding = workloads.fitted(job)
    return at(bisect(range(1, 128), parameters, key=size))


def _trial(cosine: float, toy: bool, folder: Path, seed: int) -> Result:
    logs, random = {part: folder / part for part in runs.PARTS}, np.random.default_rng(seed)
    for log, rows in zip(logs.values(), [1000] * 3 if toy else (40_000, 10_000, 50_000), strict=True):
        _write(log, rows, cosine, random)

    def aucs(tasks: list[str], sharing: str, parameters: int) -> dict[str, float]:
        job = {
            "features": {"inputs": {"type": "vector"}, "site": {"type": "category", "dim": 4}},  # one table is needed
            "tasks": {task: {"label": task} for task in tasks},
            "train": {"batch_size": 512, "epochs": 1 if toy else 4, "optimizer": {"lr": 0.01}},
        }
        run = runs.train(_sized(runs.on(job, logs, folder, seed), sharing, parameters), runs.NO_COUNTS)
        return {f"{task} AUC": each["auc"] for task, each in funnelrank.evaluate(run, logs["test"])["tasks"].items()}

    alone = aucs(["common"], "embedding", _PARAMETERS // 2) | aucs(["rare"], "embedding", _PARAMETERS // 2)
    result = {ALONE: alone}
    for sharing in ["mmoe"] if toy else STRUCTURES:
        together = aucs(list(_OFFSETS), sharing, _PARAMETERS)
        gains = {metric.replace("AUC", "gain"): auc - alone[metric] for metric, auc in together.items()}
        result[f"`{sharing}`"] = together | gains
    return result
