"""The first layer, computed once for each value of a feature instead of once for each row.

Most features have few values: categories, and numbers' bins. Their embeddings repeat down a batch, and so do
those embeddings' products with a layer's matrix. On a CPU it is several times cheaper to multiply each value's
embedding once, and to add up the products that a row needs. The sums are the same, in another order.

A value's embedding is read from one row that has it, so that row gets the gradient of them all. The tables
cannot tell, since they add up the gradients of equal ids. A norm over the rows could.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from funnelrank.features.batch import Bags
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Vocabulary
from funnelrank.models.columns import Block, Select
from funnelrank.models.products import add_product

# Multiplying one more value of a feature costs about what this many rows save by it.
_ROWS_FOR_EACH_VALUE = 12
_FEWEST_FEATURES = 4


class Repeats(NamedTuple):
    """A code is one value of one feature: the feature's place times `values`, plus the value's row in its table."""

    codes: Tensor  # [batch, features]
    examples: Tensor  # [features * values], for each code a place in `codes` that holds it
    rows: Tensor  # [batch * features], the rows that hold the first code, then those that hold the second, ...
    starts: Tensor  # [features * values], where each code's rows begin


class FewValued:
    """The features that repeat enough in batches of `rows`. All are of one width, so that one product serves."""

    def __init__(self, encoding: Encoding, blocks: Sequence[Block], rows: int) -> None:
        singles = encoding.singles
        tables = {each.name: encoding.tables[each.table] for each in encoding.pooled if each.name in singles}
        # One more for "missing", and a vocabulary has its row for the unknown too.
        values = {name: 1 + (len(t.values) + 1 if isinstance(t, Vocabulary) else t.rows) for name, t in tables.items()}
        few = [
            each
            for each in blocks
            if each.part == "embedding" and values.get(each.feature, rows) * _ROWS_FOR_EACH_VALUE <= rows
        ]
        self.width = max(counts := Counter(each.width for each in few), key=counts.__getitem__, default=0)
        # Every feature is padded to the most values, so one with many can cost more than it saves.
        ranked = sorted((each for each in few if each.width == self.width), key=lambda each: values[each.feature])
        savings = [at * (rows - values[each.feature] * _ROWS_FOR_EACH_VALUE) for at, each in enumerate(ranked, 1)]
        chosen = set(ranked[: np.argmax([0, *savings])])
        self.names = [each.feature for each in blocks if each in chosen]
        self._values = max((values[name] for name in self.names), default=0)
        self.select = Select(blocks, chosen.__contains__)

    def find(self, bags: Mapping[str, Bags]) -> Repeats | None:
        if len(self.names) < _FEWEST_FEATURES:
            return None
        count, size = len(self.names), len(bags[self.names[0]].lengths)
        values = np.full((count, size), self._values - 1, np.min_scalar_type(self._values))
        for column, name in zip(values, self.names, strict=True):
            column[bags[name].lengths.astype(bool, copy=False)] = bags[name].ids
        rows = np.argsort(values, axis=1, kind="stable").ravel()
        codes = values + self._values * np.arange(count)[:, None]
        counts = np.bincount(codes.ravel(), minlength=count * self._values)
        starts = np.cumsum(counts) - counts
        examples = rows.take(starts, mode="clip") * count + np.arange(count).repeat(self._values)
        return Repeats(*map(torch.from_numpy, (np.ascontiguousarray(codes.T), examples, rows, starts)))

    def factor(self, flat: Tensor, repeats: Repeats) -> "Factored":
        few, rest = self.select.split(flat)
        distinct = few.reshape(-1, self.width).index_select(0, repeats.examples)
        return Factored(distinct.view(len(self.names), -1, self.width), rest.contiguous(), repeats, self.select)


class Factored(NamedTuple):
    """A layer's input, with each repeated embedding once."""

    distinct: Tensor  # [features, values, width]
    rest: Tensor  # [batch, the other columns]
    repeats: Repeats
    select: Select

    def detach(self) -> "Factored":
        return self._replace(distinct=self.distinct.detach(), rest=self.rest.detach())

    def linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        few, rest = self.select.split(weight)
        matrices = few.unflatten(1, (len(self.distinct), -1)).permute(1, 2, 0)
        if bias is None:
            products = self.distinct @ matrices
        else:  # every row takes exactly one of the first feature's products
            products = pad(bias[None, None], (0, 0, 0, 0, 0, len(matrices) - 1)).baddbmm(self.distinct, matrices)
        summed: Tensor = _Sum.apply(products.flatten(0, 1), self.repeats.codes, self.repeats.rows, self.repeats.starts)
        return add_product(summed, self.rest, rest)


class _Sum(torch.autograd.Function):
    """`embedding_bag`, whose gradient is another one. Its own backward pass sorts the codes anew for each layer."""

    @staticmethod
    def forward(ctx: Any, products: Tensor, codes: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(rows, starts)
        return embedding_bag(codes, products.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        rows, starts = ctx.saved_tensors
        return embedding_bag(rows, gradient.contiguous(), starts, mode="sum"), None, None, None
