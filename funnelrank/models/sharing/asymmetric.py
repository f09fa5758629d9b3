"""A bottom for each task; a tower reads its own and those that the job names (Tang et al., RecSys 2020)."""

import torch
from torch import Tensor

from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Named


class Asymmetric(Structure):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._reads = {task: sorted(others) for task, others in (blueprint.model.reads or {}).items()}
        self.bottoms = Named("task", {task: blueprint.mlp(blueprint.columns) for task in self.tasks})
        self.outputs = {task: dict.fromkeys([task, *self._reads[task]], blueprint.width) for task in self.tasks}

    def forward(self, features: Features) -> dict[str, Tensor]:
        own = {task: bottom(self.read(task, features).flat) for task, bottom in self.bottoms.items()}
        return {
            task: torch.cat([own[task], *(self.read(task, own[other]) for other in self._reads[task])], 1)
            for task in self.tasks
        }
