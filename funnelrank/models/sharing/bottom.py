"""One bottom under all the towers."""

from torch import Tensor

from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.inputs import Features


class SharedBottom(Structure):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.bottom = blueprint.mlp(blueprint.columns)
        self.outputs = {task: {"shared": blueprint.width} for task in self.tasks}

    def forward(self, features: Features) -> dict[str, Tensor]:
        shared = self.bottom(features.flat)
        return {task: self.read(task, shared) for task in self.tasks}
