"""The study of the ESMM paper (Ma et al., SIGIR 2018): eight ways to learn a conversion that only a click can show."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.quality import runs
from benchmarks.quality.trials import Result, Trial
from benchmarks.workloads import JobDict, example
from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.columns import Select, widths
from funnelrank.models.inputs import Features
from funnelrank.models.sharing import STRUCTURES

SHARES = (0.01, 0.1, 1.0)
DATASETS = {"shop": "Simulated shop", "kuairand": "KuaiRand click → like"}
_OVERSAMPLING, _STEPS_IN_AN_EPOCH, _COPY = 5, 50, "copy_"
_KUAIRAND_FEATURES = {
    **{name: {"type": "id"} for name in ("user_id", "video_id", "author_id")},
    **{name: {"type": "category"} for name in ("tab", "tags", "upload_type", "user_active_degree")},
    **{name: {"type": "number"} for name in ("duration_ms", "hourmin", "follow_user_num", "register_days")},
}


def table_name(dataset: str, share: float) -> str:
    return f"{DATASETS[dataset]}, {share:.0%} of the rows"


def trials(seed: int, toy: bool) -> Iterator[Trial]:
    for dataset in ["shop"] if toy else DATASETS:
        for share in SHARES[-1:] if toy else SHARES:
            yield Trial(table_name(dataset, share), "all", seed, partial(_trial, dataset, share, toy))


class _Unshared(Structure):
    """The paper's ESMM-NS. Conversion reads copies of the features, which have tables of their own."""

    reads_factored = False

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._selects = {
            "click": Select(blueprint.blocks, lambda block: not block.source.startswith(_COPY)),
            "conversion": Select(blueprint.blocks, lambda block: block.source.startswith(_COPY)),
        }
        self.outputs = {task: widths(select.blocks) for task, select in self._selects.items()}

    def forward(self, features: Features) -> dict[str, Tensor]:
        return {task: select(features.flat) for task, select in self._selects.items()}


def _tables(dataset: str, toy: bool, folder: Path, seed: int) -> tuple[JobDict, dict[str, pa.Table]]:
    """The features, and each part's rows with the labels `click` and `conversion`."""
    if dataset == "shop":
        logs = runs.simulated_logs("shop", folder, [3000] * 3 if toy else (400_000, 30_000, 100_000), seed)
        return example("shop/job")["features"], {part: pq.read_table(log) for part, log in logs.items()}
    tables = {}
    for part, log in runs.real_logs("kuairand", folder, toy).items():
        rows = pq.read_table(log, columns=[*_KUAIRAND_FEATURES, "is_click", "is_like"])
        liked = pc.multiply(rows["is_click"], rows["is_like"])
        tables[part] = rows.append_column("click", rows["is_click"]).append_column("conversion", liked)
    return _KUAIRAND_FEATURES, tables


def _clicked(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.field("click") == 1)


def _oversampled(rows: pa.Table) -> pa.Table:
    return pa.concat_tables([_clicked(rows), *[rows.filter(pc.field("conversion") == 1)] * (_OVERSAMPLING - 1)])


def _trial(dataset: str, share: float, toy: bool, folder: Path, seed: int) -> Result:
    features, tables = _tables(dataset, toy, folder, seed)
    features = {name: each | {"buckets": 50_000} if each["type"] == "id" else each for name, each in features.items()}
    tables["train"] = tables["train"].filter(np.random.default_rng(seed).random(len(tables["train"])) < share)
    for name in features:
        tables = {part: rows.append_column(_COPY + name, rows[name]) for part, rows in tables.items()}
    logs = {part: folder / f"{part}.parquet" for part in tables}
    pq.write_table(tables["test"], logs["test"])

    def learn(tasks: JobDict, choose=lambda rows: rows, features: JobDict = features) -> runs.Columns:
        for part in ("valid", "train"):
            pq.write_table(rows := choose(tables[part]), logs[part])
        # A small sample gets small batches, or it would have too few steps to learn in.
        size = 1024 if toy else int(np.clip(len(rows) // _STEPS_IN_AN_EPOCH, 8, 1024))
        job = {
            "features": features,
            "tasks": tasks,
            "model": {"sharing": "embedding", "tower_layers": [64, 32]},
            "train": {"batch_size": size, "epochs": 1 if toy else 3, "validate": {"patience": 1}},
        }
        return runs.predict(runs.train(runs.on(job, logs, folder, seed), runs.NO_COUNTS), logs["test"])

    def together(method: str, features: JobDict = features) -> tuple[np.ndarray, np.ndarray]:
        conversion = {"label": "conversion", "given": "click", "method": method}
        predicted = learn({"click": {"label": "click"}, "conversion": conversion}, features=features)
        return predicted["pred_click"], predicted["pred_conversion"]

    click, alone = learn({"click": {"label": "click"}})["pred_click"], {"conversion": {"label": "conversion"}}
    methods = {
        "clicked rows only": (click, learn(alone, _clicked)["pred_conversion"]),
        "over-sampled": (click, learn(alone, _oversampled)["pred_conversion"]),
        "pCTCVR ÷ pCTR": (click, learn(alone)["pred_conversion"] / click),
    }
    with patch.dict(STRUCTURES, embedding=_Unshared):
        copies = {_COPY + name: each for name, each in features.items()}
        methods["ESMM, tables not shared"] = together("esmm", features | copies)
    methods |= {f"`{method}`": together(method) for method in ("block", "esmm", "ipw", "dr")}
    return {name: _measure(tables["test"], *predicted) for name, predicted in methods.items()}


def _measure(rows: pa.Table, click: np.ndarray, conversion: np.ndarray) -> dict[str, float]:
    clicked, converted = rows["click"].to_numpy() == 1, rows["conversion"].to_numpy()
    metrics = {
        "CVR AUC": roc_auc_score(converted[clicked], conversion[clicked]),
        "CTCVR AUC": roc_auc_score(converted, click * conversion),
    }
    if "true_conversion" in rows.column_names:
        true = rows["true_conversion"].to_numpy()
        metrics |= {"pCVR MAE": np.abs(conversion - true).mean(), "mean ÷ true mean": conversion.mean() / true.mean()}
    return {metric: float(value) for metric, value in metrics.items()}
