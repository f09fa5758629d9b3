"""Lays every feature side by side."""

import torch
from torch import Tensor, nn

from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.columns import Block, Select
from funnelrank.models.counts import CountReader
from funnelrank.models.histories import HistoryEncoder
from funnelrank.models.inputs import Features, Inputs
from funnelrank.models.layers import Named


class FeatureEncoder(nn.Module):
    def __init__(self, job: Job, encoding: Encoding) -> None:
        super().__init__()
        source = {feature.name: feature.source for feature in encoding.features}
        self.history_widths = {each.name: encoding.tables[each.table].dim for each in encoding.histories}
        encoders = {
            name: HistoryEncoder(str(job.features[name].encoder), job.features[name], width, job.model.activation)
            for name, width in self.history_widths.items()
        }
        self.histories = Named("feature", encoders)
        pooled = {each.name: encoding.tables[each.table].dim for each in encoding.pooled}
        self.counts = CountReader(job, encoding) if encoding.counts.features else None
        parts = {
            "embedding": pooled,
            "value": encoding.valued,
            "history": {name: each.width for name, each in encoders.items()},
            **({part: dict.fromkeys(self.counts.features, 1) for part in self.counts.parts} if self.counts else {}),
        }
        blocks = [
            Block(part, name, source[name], width) for part, named in parts.items() for name, width in named.items()
        ]
        biased = {name for name, feature in job.features.items() if feature.role == "bias"}
        self.main = Select(blocks, lambda block: block.source not in biased)
        self.bias = Select(blocks, lambda block: block.source in biased)

        def source_of(query: str) -> Select:
            return Select(blocks[: len(pooled)], lambda block: block.source == query)

        self._queries = {name: source_of(query) for name in encoders if (query := job.features[name].query)}

    def forward(self, inputs: Inputs) -> tuple[Features, Tensor]:
        """What the sharing structure reads, and what the bias tower does."""
        counts, pooled = self.counts(inputs.counts, inputs.pooled) if self.counts else (None, inputs.pooled)
        histories = {
            name: items._replace(query=self._queries[name](pooled)) if name in self._queries else items
            for name, items in inputs.histories.items()
        }
        rest = [inputs.values] if inputs.values.shape[1] else []
        rest += [encoder(histories[name]) for name, encoder in self.histories.items()]
        rest += [] if counts is None else [counts]
        flat = torch.cat([pooled, *rest], 1) if rest else pooled
        return Features(self.main(flat), histories), self.bias(flat)
