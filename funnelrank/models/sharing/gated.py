"""MMoE with the experts taken out: each task weighs the features themselves.

A task's sigmoid gates each give every feature a weight. Their sum is scaled to a mean of one over
the features, within the task, so that no task takes a feature away from another.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.gates import Weighing
from funnelrank.models.gating import Layout, gate
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Linear, Named


class _FeatureGates(Weighing):
    def __init__(self, task: str, blueprint: Blueprint, features: list[str]) -> None:
        super().__init__(f"level1/{task}", features)
        self.score = Linear(blueprint.columns, (blueprint.model.gates or 0) * len(features), gain=1.0)
        rows = [f"{gate}/{feature}" for gate in range(blueprint.model.gates or 0) for feature in features]
        self.row_names = dict.fromkeys(("score.weight", "score.bias"), rows)


class Gated(Structure):
    reads_factored = False
    feature_of_block: Tensor | None

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        features = sorted({block.feature for block in blueprint.blocks})
        self._gates = {task: _FeatureGates(task, blueprint, features) for task in self.tasks}
        self.gates = Named("task", self._gates)
        self.outputs = dict.fromkeys(self.tasks, blueprint.columns)
        self._shape = (blueprint.model.gates or 0, len(features))
        self._runs = [(len(list(run)), width) for width, run in groupby(block.width for block in blueprint.blocks)]
        places = [features.index(block.feature) for block in blueprint.blocks]
        is_in_order = places == list(range(len(features)))
        self.register_buffer("feature_of_block", None if is_in_order else torch.tensor(places), persistent=False)

    def forward(self, features: Features) -> dict[str, Tensor]:
        weighed: dict[str, Tensor] = {}
        for alike in self.by_access():
            scores: list[Any] = [self._gates[task].score for task in alike]
            layout = Layout(len(alike), *self._shape, self._runs, self.feature_of_block)
            flat = self.read(alike[0], features.flat)
            outputs, weights = gate(flat, [each.weight for each in scores], [each.bias for each in scores], layout)
            for task, output, last in zip(alike, outputs, weights, strict=True):
                weighed[task], self._gates[task].last = output, last
        return weighed
