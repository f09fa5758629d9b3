"""A gate mixes experts' outputs, with weights that depend on the row."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from funnelrank.models.layers import Blocks, Linear


class Weighing(nn.Module):
    """Anything that weighs named choices, and passes its weights, [batch, choices], through `tap` for the log."""

    def __init__(self, label: str, choices: Sequence[str]) -> None:
        super().__init__()
        self.label, self.choices = label, list(choices)
        self.tap = nn.Identity()
        self.row_names: dict[str, list[str]] = {}
        """For each parameter that has rows for the choices, their names. A warm start matches by these."""


class Gate(Weighing):
    def __init__(
        self, label: str, experts: Sequence[str], kind: str, inputs: Blocks | int, width: int, dropout: float
    ) -> None:
        super().__init__(label, experts)
        self._kind, self._dropout = kind, dropout
        # Zero weights give all experts the same initial weight, whatever their order.
        self.score = Linear(inputs, width if kind == "attention" else len(experts), gain=0.0)
        if kind != "attention":
            self.row_names = dict.fromkeys(("score.weight", "score.bias"), self.choices)

    def forward(self, selector: Tensor, experts: Sequence[Tensor]) -> Tensor:
        return mix({self.label: self}, selector, experts)[self.label]

    def weigh(self, scores: Tensor, experts: Tensor) -> Tensor:
        if self._kind == "attention":  # the selector makes the query, and each output is its own key
            scores = (experts @ scores.unsqueeze(2)).squeeze(2) / math.sqrt(scores.shape[1])
        if self.training and self._dropout:
            dropped = torch.rand_like(scores) < self._dropout
            scores = scores.masked_fill(dropped & ~dropped.all(1, keepdim=True), -math.inf)
        weights: Tensor = self.tap(scores.sigmoid() if self._kind == "sigmoid" else scores.softmax(1))
        if self.training and self._dropout and self._kind == "sigmoid":
            weights = weights / (1 - self._dropout + self._dropout ** len(self.choices))  # the chance of being kept
        return weights


def mix(gates: Mapping[str, Gate], selector: Tensor, experts: Sequence[Tensor]) -> dict[str, Tensor]:
    """Each gate's mixture. Gates that read the same inputs share two products, and so two passes over memory."""
    stacked = torch.stack(list(experts), 1)  # [batch, experts, width]
    matrix, bias = (torch.cat([getattr(gate.score, key) for gate in gates.values()]) for key in ("weight", "bias"))
    scores = nn.functional.linear(selector, matrix, bias).chunk(len(gates), 1)
    weights = [gate.weigh(each, stacked) for gate, each in zip(gates.values(), scores, strict=True)]
    return dict(zip(gates, (torch.stack(weights, 1) @ stacked).unbind(1), strict=True))
