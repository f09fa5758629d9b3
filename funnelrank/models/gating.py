"""The arithmetic of `gated`, with its gradient written out.

There is little of it, so the cost is in passes over the input. Here the tasks share theirs, and the gradient of the
input is added up in place. Autograd's own takes twice as many.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funnelrank.models.products import product, transposed_product

_Runs = list[tuple[int, int]]
_LANES = 16  # a product is fastest when its outputs fill whole vector registers


class Layout(NamedTuple):
    tasks: int
    gates: int
    features: int
    runs: _Runs
    """Neighbouring blocks of one width: their number, and that width."""
    feature_of_block: Tensor | None
    """None where the blocks are the features, in order."""

    def by_task(self, scores: Tensor) -> tuple[Tensor, ...]:
        """Views, each [batch, gates, features]."""
        shape = (self.tasks, self.gates, self.features)
        return scores[:, : math.prod(shape)].view(-1, *shape).unbind(1)

    def by_run(self, flat: Tensor) -> list[Tensor]:
        """Views, each [batch, blocks, width]."""
        parts = flat.split([blocks * width for blocks, width in self.runs], 1) if len(self.runs) > 1 else [flat]
        return [part.view(-1, *run) for part, run in zip(parts, self.runs, strict=True)]

    def spread(self, weights: Tensor) -> Sequence[Tensor]:
        """From [batch, features] to each run's [batch, blocks, 1]."""
        by_block = weights if self.feature_of_block is None else weights.index_select(1, self.feature_of_block)
        column = by_block.unsqueeze(2)
        return column.split([blocks for blocks, _ in self.runs], 1) if len(self.runs) > 1 else [column]

    def gathered(self, by_run: list[Tensor]) -> Tensor:
        """The gradient of `spread`."""
        by_block = _joined(by_run)
        if self.feature_of_block is None:
            return by_block
        return by_block.new_zeros(len(by_block), self.features).index_add_(1, self.feature_of_block, by_block)


def gate(
    flat: Tensor, matrices: list[Tensor], biases: list[Tensor], layout: Layout
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """For each task: `flat` with each block times its feature's weight; and those weights, detached."""
    spare = -layout.tasks * layout.gates * layout.features % _LANES
    matrix, bias = (torch.cat([*each, each[0].new_zeros(spare, *each[0].shape[1:])]) for each in (matrices, biases))
    if torch.jit.is_tracing() or not torch.is_grad_enabled():  # a trace would mix up a Function's outputs
        return _forward(flat, matrix, bias, layout)[:2]
    outputs = _Gating.apply(flat, matrix, bias, layout)
    return outputs[: layout.tasks], outputs[layout.tasks :]


def _forward(
    flat: Tensor, matrix: Tensor, bias: Tensor, layout: Layout
) -> tuple[list[Tensor], list[Tensor], list[Tensor], Tensor]:
    opened = product(flat, matrix, bias).to(flat.dtype).sigmoid_()
    sums = [reduce(torch.add, task.unbind(1)) for task in layout.by_task(opened)]
    means = [each.mean(1, keepdim=True) for each in sums]
    weights = [each / _floored(mean) for each, mean in zip(sums, means, strict=True)]
    runs = layout.by_run(flat)
    weighed = [
        _joined([(run * weight).flatten(1) for run, weight in zip(runs, layout.spread(task), strict=True)])
        for task in weights
    ]
    return weighed, weights, means, opened


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, matrix: Tensor, bias: Tensor, layout: Layout) -> tuple[Tensor, ...]:
        weighed, weights, means, opened = _forward(flat, matrix, bias, layout)
        ctx.layout = layout
        ctx.save_for_backward(flat, matrix, opened, *means, *weights)
        ctx.mark_non_differentiable(*weights)
        return *weighed, *weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        layout, (flat, matrix, opened, *rest) = ctx.layout, ctx.saved_tensors
        means, weights = rest[: layout.tasks], rest[layout.tasks :]
        runs, to_weighed = layout.by_run(flat), [layout.by_run(each) for each in gradients[: layout.tasks]]

        # The sigmoids' slopes. The spare ones stay, and reach only the matrix's spare rows, which are zero.
        to_scores = opened.addcmul(opened, opened, value=-1)
        for slopes, mean, weight, task in zip(layout.by_task(to_scores), means, weights, to_weighed, strict=True):
            to_weight = layout.gathered(list(map(_dots, task, runs)))
            through_mean = (to_weight * weight).mean(1, keepdim=True) * ((floored := _floored(mean)) == mean)
            slopes.mul_(to_weight.sub_(through_mean).div_(floored).unsqueeze(1))

        to_flat = None
        if ctx.needs_input_grad[0]:
            totals = layout.by_run(to_flat := product(to_scores, matrix.T, None))
            for weight, task in zip(weights, to_weighed, strict=True):
                for total, gradient, by_block in zip(totals, task, layout.spread(weight), strict=True):
                    total.addcmul_(gradient, by_block)
        return to_flat, transposed_product(flat, to_scores).T, to_scores.sum(0), None


def _floored(mean: Tensor) -> Tensor:
    return mean.clamp(min=torch.finfo(mean.dtype).eps)


def _dots(one: Tensor, other: Tensor) -> Tensor:
    """Along the last axis. On a CPU, tiny matrix products need no pass to write and read the terms."""
    if one.is_cpu and one.is_contiguous() and other.is_contiguous():
        return (one.flatten(0, 1).unsqueeze(1) @ other.flatten(0, 1).unsqueeze(2)).view(one.shape[:2])
    return (one * other).sum(2)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
