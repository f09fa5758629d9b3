"""MMoE with the experts taken out: each task weighs the features themselves.

A task's sigmoid gates each give every feature a weight. Their sum is scaled to a mean of one over
the features, within the task, so that no task takes a feature away from another.
"""

import torch
from torch import Tensor

from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.gates import Weighing
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Linear, Named


class _FeatureGates(Weighing):
    def __init__(self, task: str, blueprint: Blueprint, features: list[str]) -> None:
        super().__init__(f"level1/{task}", features)
        self.score = Linear(blueprint.columns, (blueprint.model.gates or 0) * len(features), gain=1.0)
        rows = [f"{gate}/{feature}" for gate in range(blueprint.model.gates or 0) for feature in features]
        self.row_names = dict.fromkeys(("score.weight", "score.bias"), rows)

    def forward(self, flat: Tensor) -> Tensor:  # [batch, features]
        sums = self.score(flat).to(flat.dtype).sigmoid().unflatten(1, (-1, len(self.choices))).sum(1)
        return self.tap(sums / sums.mean(1, keepdim=True).clamp(min=torch.finfo(sums.dtype).eps))


class Gated(Structure):
    spread: Tensor  # [features, columns], 1 where the column is the feature's

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        features = sorted({block.feature for block in blueprint.blocks})
        self.gates = Named("task", {task: _FeatureGates(task, blueprint, features) for task in self.tasks})
        self.outputs = dict.fromkeys(self.tasks, blueprint.columns)
        places = [features.index(block.feature) for block in blueprint.blocks for _ in range(block.width)]
        self.register_buffer("spread", torch.eye(len(features))[:, places], persistent=False)

    def forward(self, features: Features) -> dict[str, Tensor]:
        flats = {task: self.read(task, features.flat) for task in self.tasks}
        return {task: flat * (self.gates[task](flat) @ self.spread) for task, flat in flats.items()}
