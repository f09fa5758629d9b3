"""The arithmetic of `gated`, with its gradient written out.

There is little of it, so the cost is in passes over the input. Here the tasks share theirs, and the gradient of the
input is added up in place. Autograd's own takes twice as many.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from funnelrank.models.products import product, transposed_product

Runs = list[tuple[int, int]]
"""Neighbouring blocks of one width: their number, and that width."""


class Gating(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flat: Tensor, matrix: Tensor, bias: Tensor, feature_of_block: Tensor | None, runs: Runs
    ) -> tuple[Tensor, ...]:
        """The weights, as [tasks, batch, features]; then, for each task, `flat` with each block times its weight.

        `matrix` is [gates, tasks, features, columns]. With no `feature_of_block`, the blocks are the features.
        """
        scores = product(flat, matrix.flatten(0, 2), bias.flatten()).to(flat.dtype)
        opened = scores.sigmoid_().view(-1, *bias.shape)
        summed = reduce(torch.add, opened.unbind(1)).transpose(0, 1)
        mean = summed.mean(2, keepdim=True)
        weights = (summed * _inverse(mean)).contiguous()
        by_block = weights if feature_of_block is None else weights.index_select(2, feature_of_block)
        ctx.save_for_backward(flat, matrix, opened, mean, weights, by_block, feature_of_block)
        ctx.mark_non_differentiable(weights)
        ctx.runs, blocks = runs, _split(flat, runs)
        weighed = (
            _joined([(run * weight).flatten(1) for run, weight in zip(blocks, _by_run(task, runs), strict=True)])
            for task in by_block.unbind()
        )
        return weights, *weighed

    @staticmethod
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        flat, matrix, opened, mean, weights, by_block, feature_of_block = ctx.saved_tensors
        blocks, by_task = _split(flat, ctx.runs), [_split(each, ctx.runs) for each in gradients]
        to_weights = torch.stack([_joined(list(map(_dots, task, blocks))) for task in by_task])
        if feature_of_block is not None:
            to_weights = torch.zeros_like(weights).index_add_(2, feature_of_block, to_weights)

        through_mean = (to_weights * weights).mean(2, keepdim=True) * (mean >= torch.finfo(mean.dtype).eps)
        to_summed = to_weights.sub_(through_mean).mul_(_inverse(mean)).transpose(0, 1)
        to_scores = opened.addcmul(opened, opened, value=-1).mul_(to_summed.unsqueeze(1)).flatten(1)

        to_flat = None
        if ctx.needs_input_grad[0]:
            to_flat = product(to_scores, matrix.flatten(0, 2).T, None)
            for task, task_weights in zip(by_task, by_block.unbind(), strict=True):
                runs = zip(_split(to_flat, ctx.runs), task, _by_run(task_weights, ctx.runs), strict=True)
                for total, gradient, weight in runs:
                    total.addcmul_(gradient, weight)
        to_matrix = transposed_product(flat, to_scores).T.view(matrix.shape)
        return to_flat, to_matrix, to_scores.sum(0).view(matrix.shape[:3]), None, None


def _inverse(mean: Tensor) -> Tensor:
    return mean.clamp(min=torch.finfo(mean.dtype).eps).reciprocal()


def _dots(one: Tensor, other: Tensor) -> Tensor:
    """Along the last axis. On a CPU, tiny matrix products need no pass to write and read the terms."""
    if one.is_cpu and one.is_contiguous() and other.is_contiguous():
        return (one.flatten(0, 1).unsqueeze(1) @ other.flatten(0, 1).unsqueeze(2)).view(one.shape[:2])
    return (one * other).sum(2)


def _split(flat: Tensor, runs: Runs) -> list[Tensor]:
    """Each run as a view, [batch, blocks, width]."""
    parts = flat.split([blocks * width for blocks, width in runs], 1)
    return [part.view(-1, *run) for part, run in zip(parts, runs, strict=True)]


def _by_run(weights: Tensor, runs: Runs) -> tuple[Tensor, ...]:
    return tuple(weights.unsqueeze(2).split([blocks for blocks, _ in runs], 1))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
