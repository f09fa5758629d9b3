"""Multi-gate mixture of experts (Ma et al., KDD 2018): all experts are shared, and each task has a gate.

Stacked, each expert of a level has a gate over the level below.
"""

import torch
from torch import Tensor, nn

from funnelrank.job.model import SHARED
from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.experts import expert_group, expert_names, gate_for
from funnelrank.models.gates import mix
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Named


class _MmoeLevel(nn.Module):
    def __init__(self, blueprint: Blueprint, level: int) -> None:
        super().__init__()
        names = expert_names(blueprint, SHARED)
        kind, readers = ("task", blueprint.tasks) if level + 1 == blueprint.model.levels else ("expert", names)
        self.shared = expert_group(blueprint, SHARED, level)
        self.by_reader = {reader: gate_for(blueprint, level, reader, names) for reader in readers}
        self.gates = Named(kind, self.by_reader)


class Mmoe(Structure):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._levels = [_MmoeLevel(blueprint, level) for level in range(blueprint.model.levels or 1)]
        self.levels = nn.ModuleList(self._levels)
        self.outputs = {task: {"mixed": blueprint.width} for task in self.tasks}

    def forward(self, features: Features) -> dict[str, Tensor]:
        *lower, top = self._levels
        inputs, selector = {name: features for name, _ in top.shared.items()}, features
        for level in lower:
            outputs = [expert(inputs[name]) for name, expert in level.shared.items()]
            inputs = {name: Features(each) for name, each in mix(level.by_reader, selector.flat, outputs).items()}
            selector = Features(torch.stack([each.flat for each in inputs.values()]).mean(0))
        outputs = [expert(inputs[name]) for name, expert in top.shared.items()]
        mixed: dict[str, Tensor] = {}
        for alike in self.by_access():
            gates, task = {task: top.by_reader[task] for task in alike}, alike[0]
            mixed |= mix(gates, self.read(task, selector).flat, [self.read(task, output) for output in outputs])
        return mixed
