"""The whole dense model: encoders, a sharing structure, and a head for each task."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.blueprint import Blueprint
from funnelrank.models.columns import widths
from funnelrank.models.encoder import FeatureEncoder
from funnelrank.models.inputs import Inputs
from funnelrank.models.layers import Blocks, Linear, Mlp, Named, initialise, path_part
from funnelrank.models.plugin import Plugin
from funnelrank.models.sharing import STRUCTURES


class Outputs(NamedTuple):
    logits: Tensor  # [batch, tasks]
    imputed: dict[str, Tensor]  # [batch]: for each `dr` task, the loss that a row is expected to have
    penalty: Tensor | None


class _Head(nn.Module):
    def __init__(self, job: Job, name: str, mean: float, inputs: Blocks, bias_inputs: Blocks) -> None:
        super().__init__()
        model, task = job.model, job.tasks[name]

        def tower() -> nn.Module:
            if model.tower.is_plugin:
                return Plugin("model.tower", model.tower.kind, model.tower.options, sum(inputs.values()), 1)
            return Mlp(inputs, model.tower_layers or [], model.activation, model.dropout, outputs=1)

        self.tower = tower()
        self.imputation = tower() if task.method == "dr" else None
        is_biased = model.bias is not None and name in (model.bias.tasks or [])
        self.bias_tower = (
            Mlp(bias_inputs, model.bias.layers, model.activation, outputs=1) if model.bias and is_biased else None
        )
        # Starting at the base rate spares a rare task its first hundreds of steps. An amount's unit is its mean.
        self.offset = nn.Parameter(torch.tensor([0.0 if task.kind == "amount" else math.log(mean / (1 - mean))]))

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        logit = self.tower(hidden) + self.offset
        return logit if self.bias_tower is None else logit + self.bias_tower(bias)


class Ranker(nn.Module):
    def __init__(self, job: Job, encoding: Encoding, is_outline: bool = False) -> None:
        """An outline has only the shapes: it is not initialised, and a user's own modules are not built."""
        super().__init__()
        self._graph, self._means = job.graph, encoding.label_means
        self.encoder = FeatureEncoder(job, encoding)
        blueprint = Blueprint(job, self.encoder.main.blocks, self.encoder.history_widths)
        self.structure = STRUCTURES[job.model.sharing](blueprint)
        bias = widths(self.encoder.bias.blocks)
        self._heads = {
            name: _Head(job, name, self._means[name], self.structure.outputs[name], bias) for name in job.tasks
        }
        self.heads = Named("task", self._heads)
        if not is_outline:
            initialise(self, job.run.seed)
        self.plugins = [each for each in self.modules() if isinstance(each, Plugin)]

    def forward(self, inputs: Inputs) -> Outputs:
        features, bias = self.encoder(inputs)
        hidden = self.structure(features)
        logits = [head(hidden[name], self.structure.read(name, bias)) for name, head in self._heads.items()]
        imputed = {
            name: nn.functional.softplus(head.imputation(hidden[name])).squeeze(1)
            for name, head in self._heads.items()
            if head.imputation is not None
        }
        return Outputs(torch.cat(logits, 1), imputed, self.structure.penalty())

    def predictions(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each task's own prediction, and its product along the chain. Both [batch, tasks]."""
        graph = self._graph
        own = {
            name: logit.exp() * self._means[name] if task.kind == "amount" else logit.sigmoid()
            for (name, task), logit in zip(graph.tasks.items(), logits.unbind(1), strict=True)
        }
        joint = [torch.stack([own[link] for link in graph.chains[name]]).prod(0) for name in graph.names]
        return torch.stack(list(own.values()), 1), torch.stack(joint, 1)

    def owner(self, parameter: str) -> str | None:
        """The task that owns this parameter, or None if it is shared."""
        path = parameter.split(".")
        return next((name for name in self._graph.names if path_part("task", name) in path), None)

    def input_columns(self) -> dict[str, dict[str, list[int]]]:
        """For each matrix that reads several named blocks, the range of columns that each one has."""
        return {
            f"{name}.weight": {
                block: [stop - width, stop]
                for (block, width), stop in zip(module.blocks.items(), accumulate(module.blocks.values()), strict=True)
            }
            for name, module in self.named_modules()
            if isinstance(module, Linear) and "" not in module.blocks
        }
