"""Experts: an MLP over some of the features, which may first read the histories in its own way."""

import torch
from torch import Tensor, nn

from funnelrank.job.model import Expert as Spec
from funnelrank.models.blueprint import Blueprint
from funnelrank.models.columns import Select, widths
from funnelrank.models.cross import CrossLayers
from funnelrank.models.gates import Gate
from funnelrank.models.histories import HistoryEncoder
from funnelrank.models.inputs import Features
from funnelrank.models.layers import Named
from funnelrank.models.plugin import Plugin


class _Expert(nn.Module):
    def __init__(self, blueprint: Blueprint, owner: str, spec: Spec) -> None:
        super().__init__()
        self.select = Select(blueprint.blocks, lambda block: spec.features is None or block.source in spec.features)
        features, activation = blueprint.job.features, blueprint.model.activation
        encoders = {
            name: HistoryEncoder(spec.kind, features[name], width, activation)
            for name, width in blueprint.history_widths.items()
            if spec.reads_items(name, features[name])
        }
        self.histories = Named("feature", encoders)
        columns = widths(self.select.blocks) | {f"{spec.kind}/{name}": each.width for name, each in encoders.items()}
        self.network = (
            Plugin(f"model.experts.{owner}", spec.kind, spec.options, sum(columns.values()), blueprint.width)
            if spec.is_plugin
            else blueprint.mlp(columns)
        )
        self.cross = CrossLayers(columns) if spec.kind == "cross" else nn.Identity()

    def forward(self, features: Features) -> Tensor:
        flat = self.select(features.flat)
        summaries = [encoder(features.histories[name]) for name, encoder in self.histories.items()]
        return self.network(self.cross(torch.cat([flat, *summaries], 1) if summaries else flat))


class _UpperExpert(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.network = blueprint.mlp(blueprint.width)

    def forward(self, features: Features) -> Tensor:
        return self.network(features.flat)


def expert_names(blueprint: Blueprint, owner: str) -> list[str]:
    assert blueprint.model.experts is not None
    return sorted(str(spec.name) for spec in blueprint.model.experts[owner])


def expert_group(blueprint: Blueprint, owner: str, level: int) -> Named:
    """One owner's experts, by name. Above the first level there are no features, so each is an MLP."""
    assert blueprint.model.experts is not None
    specs = sorted(blueprint.model.experts[owner], key=lambda spec: str(spec.name))
    experts = {str(each.name): _UpperExpert(blueprint) if level else _Expert(blueprint, owner, each) for each in specs}
    return Named("expert", experts)


def gate_for(blueprint: Blueprint, level: int, reader: str, experts: list[str]) -> Gate:
    model = blueprint.model
    assert model.gate and model.gate_dropout is not None
    inputs = blueprint.width if level else blueprint.columns
    kind = model.gate[level % len(model.gate)]
    return Gate(f"level{level + 1}/{reader}", experts, kind, inputs, blueprint.width, model.gate_dropout)
