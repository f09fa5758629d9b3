"""AdamW for the dense model, and the moving average of its weights, which is what is validated and served.

All the weights lie in one buffer, so a step is a dozen operators however many layers there are, and the gradients
cross the workers at once. Every rate and count is a tensor, so a captured step can be replayed.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from funnelrank.embeddings.shards import Shard, whole
from funnelrank.job.schema import Job
from funnelrank.models.ranker import Ranker

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
# Each parameter fills whole blocks of the buffer, which aligns it, and a block has one rate.
_BLOCK = 64
# Early in a run the weights move fast, so the average looks back over at most this share of the steps so far.
_LONGEST_MEMORY = 0.2


class DenseOptimizer:
    """The ranker's parameters are a working copy.

    They hold the weights during a step, and their average between steps.
    """

    def __init__(self, job: Job, ranker: Ranker) -> None:
        self._settings, self._average_steps = job.train.optimizer, job.train.average_steps
        named = {name: each for name, each in ranker.named_parameters() if each.requires_grad}
        self.parameters = named
        self._sizes = [size for each in named.values() for size in (each.numel(), -each.numel() % _BLOCK)]
        self._average = self.flattened(each.detach() for each in named.values()).view(-1, _BLOCK)
        self._weights = self._average.clone()
        self._moments = {key: torch.zeros_like(self._weights) for key in ("exp_avg", "exp_avg_sq")}
        # A parameter that a warm start adds counts its own steps.
        self._steps = self._weights.new_zeros(len(named))
        blocks = torch.tensor([-(-each.numel() // _BLOCK) for each in named.values()])
        self._owners = torch.repeat_interleave(blocks).to(self._weights.device)
        scales = [job.tasks[owner].lr_scale if (owner := ranker.owner(name)) else 1.0 for name in named]
        self._rates = self._weights.new_tensor(scales) * self._settings.lr
        self._decays = self._weights.new_tensor([self._settings.weight_decay * (p.dim() > 1) for p in named.values()])
        self.tensors = [self._weights, self._average, self._steps, *self._moments.values()]

    @torch.no_grad()
    def fill_ranker(self, with_average: bool) -> None:
        views = self._views(self._average if with_average else self._weights)
        torch._foreach_copy_(list(self.parameters.values()), list(views.values()))

    def flattened(self, tensors: Iterable[Tensor], *more: Tensor) -> Tensor:
        """A tensor for each parameter, laid out as the weights are, and then `more`."""
        flat = [each.flatten() for each in tensors]
        zeros = flat[0].new_zeros(_BLOCK)
        padded = ((each, zeros[:size]) if size else (each,) for each, size in zip(flat, self._sizes[1::2], strict=True))
        return torch.cat([*(each for pair in padded for each in pair), *more])

    def step(self, gradient: Tensor, number: Tensor, kept: Tensor) -> None:
        """`gradient` must be finite, and is overwritten.

        `number` counts steps from 1. Nothing changes unless `kept`.
        """
        gradient, kept = gradient.view_as(self._weights), kept.to(self._weights.dtype)
        mean, square = self._moments.values()
        mean.lerp_(gradient, kept * (1 - _BETAS[0]))
        square.lerp_(gradient.square_(), kept * (1 - _BETAS[1]))
        steps = self._steps.add_(kept).clamp(min=1)
        first, second = (-(steps * math.log(beta)).expm1() for beta in _BETAS)  # 1 - beta ** steps
        rates = self._rates * kept * (number / max(self._settings.warmup_steps, 1)).clamp(max=1)
        by_parameter = torch.stack([1 - rates * self._decays, rates * second.sqrt() / first, _EPSILON * second.sqrt()])
        shrink, size, epsilon = by_parameter[:, self._owners, None]
        if self._settings.weight_decay:
            self._weights.mul_(shrink)
        self._weights.addcmul_(mean / square.sqrt().add_(epsilon), size, value=-1)
        self._average.lerp_(self._weights, kept / (_LONGEST_MEMORY * number).clamp(1, self._average_steps))

    def take_from_ranker(self, weights_too: bool) -> None:
        """Call after a load, which fills the ranker with the average.

        A warm start also begins its weights from that.
        """
        for each in (self._average, self._weights)[: 1 + weights_too]:
            each.copy_(self.flattened(each.detach() for each in self.parameters.values()).view_as(each))

    def state(self) -> list[Shard]:
        """The optimizer's state, including the raw weights. A checkpoint stores their average as the model."""
        parts = {key: self._views(each) for key, each in (self._moments | {"weight": self._weights}).items()}
        parts["step"] = dict(zip(self.parameters, self._steps, strict=True))
        return [
            whole(f"dense_optimizer/{name}/{key}", each) for key, views in parts.items() for name, each in views.items()
        ]

    def _views(self, blocks: Tensor) -> dict[str, Tensor]:
        parts = blocks.view(-1).split(self._sizes)[::2]
        return {name: part.view_as(each) for (name, each), part in zip(self.parameters.items(), parts, strict=True)}
