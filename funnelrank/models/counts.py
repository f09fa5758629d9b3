"""What the model reads of the counts, and what a batch adds to them."""

import torch
from torch import Tensor, nn

from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.inputs import Labelling

_PRIOR_ROWS = 4  # stored models were trained to read this


class CountReader(nn.Module):
    """For each counted feature: how far each task's smoothed rate is from its base rate, and the log of the count.

    A rate is `(sum + 4 * base) / (count + 4)`, and is compared as a logit, or for an amount as a logarithm.
    """

    bases: Tensor  # [tasks], as are the next two
    complements: Tensor
    is_rate: Tensor
    dampings: Tensor  # [counted]
    owners: Tensor  # [pooled columns]: the place among the counted features, or one past them

    def __init__(self, job: Job, encoding: Encoding) -> None:
        super().__init__()
        counts = encoding.counts
        self.features, self._width, self._unit = list(counts.features), counts.width, counts.unit
        self.parts = [*(f"rate={name}" for name in counts.tasks), "count"]
        self._places = [job.graph.index(name) for name in counts.tasks]
        is_rate = torch.tensor([job.tasks[name].kind != "amount" for name in counts.tasks])
        means = torch.tensor([encoding.label_means[name] for name in counts.tasks], dtype=torch.float64)
        places = {name: at for at, name in enumerate(self.features)}
        owners = [
            places.get(each.name, len(places))
            for each in encoding.pooled
            for _ in range(encoding.tables[each.table].dim)
        ]
        buffers = {
            "bases": means.float(),
            "complements": (1 - means * is_rate).float(),
            "is_rate": is_rate.float(),
            "dampings": torch.tensor([each.damping for each in counts.features.values()]),
            "owners": torch.tensor(owners, dtype=torch.int64),
        }
        for name, each in buffers.items():
            self.register_buffer(name, each, persistent=False)

    def forward(self, counts: Tensor, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, counted * width]: the columns, [batch, parts * counted]; and the embeddings, damped."""
        tasks, by_column = len(self._places), counts.reshape(-1, len(self.features), self._width).permute(2, 0, 1)
        rows, sums = (
            by_column[:tasks].contiguous(),
            by_column[tasks : 2 * tasks].contiguous(),
        )  # [tasks, batch, counted]
        rest = (rows - sums * self.is_rate[:, None, None]).clamp(min=0)
        above = (1 + sums / (_PRIOR_ROWS * self.bases[:, None, None])) / (
            1 + rest / (_PRIOR_ROWS * self.complements[:, None, None])
        )
        seen = rows.amax(0)
        columns = torch.cat([*above.log().unbind(0), (1 + seen).log() / 4], 1)
        scales = 1 - self.dampings / (seen + self.dampings).clamp(min=1)
        return columns, pooled * nn.functional.pad(scales, (0, 1), value=1.0).index_select(1, self.owners)

    def added(self, labels: Labelling, factor: Tensor) -> Tensor:
        """[batch, counted * width], times `factor`. A task counts only the rows that it has a label for."""
        own = torch.stack([labels.own[at] for at in self._places])
        weights = ~own.isnan() * (labels.weight / self._unit)
        row = torch.cat([weights, weights * own.nan_to_num()]).T.nan_to_num(0, 0, 0) * factor
        return nn.functional.pad(row, (0, self._width - row.shape[1])).repeat(1, len(self.features))
