"""XGBoost's leaves as a feature: a row looks up the leaf that it reaches in each tree."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.forest import Forest
from funnelrank.features.keymaps import MISSING
from funnelrank.features.types import Encoded, FeatureEncoder
from funnelrank.parquet.columns import list_array

OBJECTIVES = {"binary": "binary:logistic", "rate": "reg:logistic", "amount": "reg:tweedie"}


def import_xgboost(needed_by: str) -> Any:
    try:
        return import_module("xgboost")
    except ImportError as error:
        raise UserError(f"{needed_by} needs XGBoost. Install it: pip install xgboost-cpu") from error


def _matrix(inputs: Sequence[str], encoded: Mapping[str, Encoded]) -> np.ndarray:
    """A number is its normalised value, and a category its row in the vocabulary."""
    columns = [
        np.where(np.asarray(parts["ids"]) == MISSING, np.nan, np.asarray(parts.get("values", parts["ids"])))
        for parts in map(encoded.__getitem__, inputs)
    ]
    return np.column_stack(columns).astype(np.float32)


class Leaves(FeatureEncoder):
    kind: Literal["leaves"] = "leaves"
    table: str
    inputs: list[str]
    nodes: int
    """The table's rows for each tree."""
    booster: str
    """XGBoost's own JSON model."""

    @property
    def columns(self) -> list[str]:
        return []

    @cached_property
    def _forest(self) -> Forest:
        return Forest(self.booster, self.nodes)

    def encode_from(self, encoded: Mapping[str, Encoded]) -> Encoded:
        ids = self._forest.leaves(_matrix(self.inputs, encoded))
        rows, trees = ids.shape
        return {"ids": list_array(np.full(rows, trees), ids.ravel().astype(np.int32))}


def fit_trees(
    inputs: Sequence[str], sample: pa.RecordBatch, task: str, kind: str, trees: int, depth: int, seed: int
) -> str:
    """Fits trees to one task, on the rows of an encoded sample that count for it."""
    sample = sample.filter(~np.isnan(sample[f"own/{task}"].to_numpy()))
    encoded = {
        name: {part: sample[f"{part}/{name}"] for part in ("ids", "values") if f"{part}/{name}" in sample.schema.names}
        for name in inputs
    }
    xgboost = import_xgboost("A feature of type leaves")
    matrix = xgboost.DMatrix(
        _matrix(inputs, encoded),
        sample[f"own/{task}"].to_numpy(),
        weight=sample["weight"].to_numpy(),
        feature_types=["q" if "values" in encoded[name] else "c" for name in inputs],
        enable_categorical=True,
    )
    # One thread, so that the trees are the same on every machine.
    settings = {"objective": OBJECTIVES[kind], "max_depth": depth, "seed": seed, "nthread": 1}
    booster = xgboost.train(settings, matrix, trees)
    return str(booster.save_raw("json").decode())
