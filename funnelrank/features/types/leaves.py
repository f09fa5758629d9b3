"""`leaves`: a row looks up the leaf that it reaches in each of XGBoost's trees."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np

from funnelrank.errors import UserError, listing
from funnelrank.features.batch import Bags, Columns
from funnelrank.features.forest import OBJECTIVES, Forest, import_xgboost, renumbered, trees_of
from funnelrank.features.keymaps import MISSING, Table
from funnelrank.features.types.base import (
    EmbeddedFeature,
    Encoded,
    FeatureColumn,
    FeatureType,
    FitContext,
    Input,
    value_columns,
)
from funnelrank.job.schema import Job

_MOST_GROWTH = 4  # earlier trees saw too little if new ones have over this many times their nodes


class Leaves(EmbeddedFeature):
    job_types = ("leaves",)
    is_derived = True
    learnt = ("inputs", "nodes", "booster")
    fixed = ("task", "features", "trees", "depth")

    kind: Literal["leaves"] = "leaves"
    inputs: list[str]
    nodes: int
    """The table's rows for each tree."""
    booster: str
    """XGBoost's own JSON model."""

    @property
    def columns(self) -> list[str]:
        return []

    @property
    def reads(self) -> list[str]:
        return self.inputs

    @property
    def lookup(self) -> Literal["mean"]:
        return "mean"

    @property
    def table_rows(self) -> int:
        return self.nodes * self._forest.trees

    @classmethod
    def fit(cls, column: FeatureColumn, context: FitContext) -> Self:
        """Fits the trees to one task, on the sampled rows that count for it."""
        name = column.name
        spec = column.feature
        job = context.job
        assert spec.task and spec.depth and context.rows is not None
        inputs = _choose_inputs(column, context)
        task_index = job.graph.index(spec.task)
        is_labelled = ~np.isnan(context.rows.own[:, task_index])
        rows = context.rows.take(np.flatnonzero(is_labelled))
        if not len(rows):
            raise UserError(f'features.{name}.task: no sampled row has a label for "{spec.task}". Name another task.')
        number_columns = value_columns(context.features)
        encoded = {}
        for feature in inputs:
            values = rows.numbers[number_columns[feature]] if feature in number_columns else None
            encoded[feature] = Encoded(rows.ids[rows.singles[feature]], values)
        xgboost = import_xgboost("A feature of type leaves")
        matrix = xgboost.DMatrix(
            _input_matrix(inputs, encoded),
            rows.own[:, task_index],
            weight=rows.weight,
            feature_types=["q" if feature in number_columns else "c" for feature in inputs],
            enable_categorical=True,
        )
        # One thread, so that the trees are the same on every machine.
        settings = {"objective": OBJECTIVES[job.tasks[spec.task].kind], "max_depth": spec.depth, "nthread": 1}
        booster = xgboost.train(settings | {"seed": job.run.seed}, matrix, spec.trees).save_raw("json").decode()
        return cls(**column.names, table=name, inputs=inputs, nodes=2 ** (spec.depth + 1), booster=booster)

    @cached_property
    def _forest(self) -> Forest:
        return Forest(trees_of(self.booster), self.nodes)

    def request_columns(self, tables: Mapping[str, Table]) -> dict[str, Input]:
        return {}

    def encode(self, rows: Columns, tables: Mapping[str, Table], others: Mapping[str, Encoded]) -> Encoded:
        ids = self._forest.leaves(_input_matrix(self.inputs, others))
        row_count, tree_count = ids.shape
        return Encoded(Bags(ids.ravel().astype(np.int32), np.full(row_count, tree_count)))

    def renumbered(self, new_rows: Mapping[str, np.ndarray]) -> Self:
        by_input = {index: new_rows[name] for index, name in enumerate(self.inputs) if name in new_rows}
        return self.model_validate(self.model_dump() | {"booster": renumbered(self.booster, by_input)})

    def outgrows(self, old: Self, evidence: FitContext) -> bool:
        return self._node_count() > _MOST_GROWTH * old._node_count()

    def _node_count(self) -> int:
        return sum(len(tree["left_children"]) for tree in trees_of(self.booster))

    def require_compatible(self, old: Self) -> None:
        super().require_compatible(old)
        lost = set(old.inputs) - set(self.inputs)
        if lost:
            raise UserError(
                f'run.warm_start: the trees of feature "{self.name}" split on {listing(sorted(lost))}, which the job '
                "no longer has as inputs. Restore those inputs, or rename the feature so that new trees are fitted."
            )


def _choose_inputs(column: FeatureColumn, context: FitContext) -> list[str]:
    """Returns the names of the features that the trees split on: those that the job names, or all that can be."""
    key = f"features.{column.name}"
    wanted = column.feature.features
    usable = [feature for feature in context.features if _can_be_split_on(feature, context.job)]
    for source in set(wanted or ()) - {feature.source for feature in usable}:
        raise UserError(f'{key}.features: "{source}" holds lists, which trees cannot split on. Leave it out.')
    inputs = [feature.name for feature in usable if not wanted or feature.source in wanted]
    if not inputs:
        raise UserError(f"{key}: trees need a number, or a category that is not a list. Add one.")
    return inputs


def _can_be_split_on(feature: FeatureType, job: Job) -> bool:
    is_single = isinstance(feature, EmbeddedFeature) and feature.lookup == "single"
    return is_single and feature.served is None and job.features[feature.source].type in ("number", "category")


def _input_matrix(inputs: Sequence[str], encoded: Mapping[str, Encoded]) -> np.ndarray:
    """Returns [rows, inputs]. A number is its normalised value, and a category its row in the vocabulary."""
    columns = []
    for name in inputs:
        ids, values = encoded[name]
        assert isinstance(ids, np.ndarray)
        column = ids if values is None else values[0]
        columns.append(np.where(ids == MISSING, np.nan, column))
    return np.column_stack(columns).astype(np.float32)
