"""MMoE with the experts taken out: each task weighs the features themselves.

A task's sigmoid gates each give every feature a weight. Their sum is scaled to a mean of one over
the features, within the task, so that no task takes a feature away from another.

There is little arithmetic here, so the cost is in passes over the input. The tasks share theirs.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from funnelrank.models.blueprint import Blueprint, Structure
from funnelrank.models.gates import Weighing
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Linear, Named, linear

_Runs = list[tuple[int, int]]
"""Neighbouring blocks of one width: their number, and that width."""


class _FeatureGates(Weighing):
    def __init__(self, task: str, blueprint: Blueprint, features: list[str]) -> None:
        super().__init__(f"level1/{task}", features)
        self.score = Linear(blueprint.columns, (blueprint.model.gates or 0) * len(features), gain=1.0)
        rows = [f"{gate}/{feature}" for gate in range(blueprint.model.gates or 0) for feature in features]
        self.row_names = dict.fromkeys(("score.weight", "score.bias"), rows)


class Gated(Structure):
    reads_factored = False
    feature_of_block: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        features = sorted({block.feature for block in blueprint.blocks})
        self._gates = {task: _FeatureGates(task, blueprint, features) for task in self.tasks}
        self.gates = Named("task", self._gates)
        self.outputs = dict.fromkeys(self.tasks, blueprint.columns)
        self._shape = (blueprint.model.gates or 0, len(features))
        self._runs = [(len(list(run)), width) for width, run in groupby(block.width for block in blueprint.blocks)]
        places = torch.tensor([features.index(block.feature) for block in blueprint.blocks])
        self.register_buffer("feature_of_block", places, persistent=False)

    def forward(self, features: Features) -> dict[str, Tensor]:
        weighed: dict[str, Tensor] = {}
        for alike in self.by_access():
            flat = self.read(alike[0], features.flat)
            weights = self._weights([self._gates[task] for task in alike], flat).index_select(1, self.feature_of_block)
            by_row = weights.transpose(1, 2).to(flat.dtype).contiguous()
            weighed |= zip(alike, _Weigh.apply(flat, by_row, self._runs), strict=True)
        return weighed

    def _weights(self, gates: list[_FeatureGates], flat: Tensor) -> Tensor:
        """[tasks, features, batch]. With the batch last, the small sums run along memory."""
        matrix, bias = (torch.cat([getattr(each.score, key) for each in gates]) for key in ("weight", "bias"))
        weights = linear(flat, matrix, bias).T.contiguous().sigmoid().view(len(gates), *self._shape, -1).sum(1)
        weights = weights / weights.mean(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)
        for gate, each in zip(gates, weights.detach().unbind(), strict=True):
            gate.last = each.T
        return weights


class _Weigh(torch.autograd.Function):
    """For each task, `flat` with each block times its weight. Autograd's own gradient takes twice the passes."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, weights: Tensor, runs: _Runs) -> tuple[Tensor, ...]:
        """`weights` is [tasks, batch, blocks]."""
        ctx.save_for_backward(flat, weights)
        ctx.runs, blocks = runs, _by_block(flat, runs)
        return tuple(
            _joined([(run * weight).flatten(1) for run, weight in zip(blocks, _by_run(task, runs), strict=True)])
            for task in weights.unbind()
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (flat, weights), runs = ctx.saved_tensors, ctx.runs
        by_task = [(_by_block(each, runs), _by_run(task, runs)) for each, task in zip(gradients, weights, strict=True)]
        to_flat, to_weights = [], []
        for at, run in enumerate(_by_block(flat, runs)):
            (gradient, weight), *others = ((each[at], task[at]) for each, task in by_task)
            total = gradient * weight
            for gradient, weight in others:
                total.addcmul_(gradient, weight)
            to_flat.append(total.flatten(1))
            ones = run.new_ones(run.shape[2])  # a product sums so short a row twice as fast as `sum` does
            to_weights.append(torch.stack([(each[at] * run) @ ones for each, _ in by_task]))
        return _joined(to_flat), _joined(to_weights), None


def _by_block(flat: Tensor, runs: _Runs) -> list[Tensor]:
    """Each run as [batch, blocks, width]."""
    parts = flat.split([blocks * width for blocks, width in runs], 1)
    return [part.reshape(-1, *run) for part, run in zip(parts, runs, strict=True)]


def _by_run(weights: Tensor, runs: _Runs) -> tuple[Tensor, ...]:
    return tuple(weights.unsqueeze(2).split([blocks for blocks, _ in runs], 1))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
