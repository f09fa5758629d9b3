"""Adam for the dense model, with a learning rate for each task's own parameters."""

from typing import Any

import torch
from torch import Tensor

from funnelrank.embeddings.shards import Shard, whole
from funnelrank.job.schema import Job
from funnelrank.models.ranker import Ranker


class DenseOptimizer:
    def __init__(self, job: Job, ranker: Ranker) -> None:
        self._settings = job.train.optimizer
        self._parameters = {name: each for name, each in ranker.named_parameters() if each.requires_grad}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self._parameters.items():
            scale = job.tasks[owner].lr_scale if (owner := ranker.owner(name)) else 1.0
            decay = self._settings.weight_decay if parameter.dim() > 1 else 0.0
            groups.setdefault((scale, decay), []).append(parameter)
        self._adam: Any = torch.optim.AdamW(
            [{"params": each, "scale": scale, "weight_decay": decay} for (scale, decay), each in groups.items()],
            fused=True,
        )
        # Made now rather than in the first step, so that a checkpoint has somewhere to load into.
        for parameter in self._parameters.values():
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": parameter.new_zeros((), dtype=torch.float32), **moments}

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([each.grad for each in self._parameters.values() if each.grad is not None])

    def step(self, warmth: float, divisor: Tensor, dropped: Tensor) -> None:
        """Divides the gradients, then steps unless `dropped`. The kernel does both, as for torch's GradScaler."""
        for group in self._adam.param_groups:
            group["lr"] = self._settings.lr * warmth * group["scale"]
        self._adam.grad_scale = divisor if self._settings.clip_norm else None
        self._adam.found_inf = dropped.float()
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> list[Shard]:
        """With the weights that it moves. What a checkpoint calls the model is their average."""
        return [
            whole(f"dense_optimizer/{name}/{key}", tensor)
            for name, parameter in self._parameters.items()
            for key, tensor in (self._adam.state[parameter] | {"weight": parameter.detach()}).items()
        ]
