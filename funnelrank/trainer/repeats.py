"""The first layer, computed once for each value of a feature instead of once for each row.

Most features have few values: categories, and numbers' bins. Their embeddings repeat down a batch, and so do
those embeddings' products with a layer's matrix. On a CPU it is several times cheaper to multiply each value's
embedding once, and to add up the products that a row needs. The sums are the same, in another order.

A value's embedding is read from one row that has it, so that row gets the gradient of all such rows. This makes no
difference to the tables, which add up the gradients of equal ids. It would change a norm taken over the rows.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, autograd
from torch.nn.functional import embedding_bag, linear, pad
from torch.overrides import TorchFunctionMode

from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import MISSING, Vocabulary
from funnelrank.models.columns import Select
from funnelrank.models.encoder import FeatureEncoder

# Multiplying one more value of a feature costs about what this many rows save by it.
_ROWS_FOR_EACH_VALUE = 12
_FEWEST_FEATURES = 4


class Repeats:
    """The features that repeat enough in batches of `rows`. All are of one width, so that one product serves."""

    def __init__(self, encoding: Encoding, encoder: FeatureEncoder, rows: int) -> None:
        self._encoder, blocks = encoder, encoder.main.blocks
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
        self._places = [singles[each.feature] for each in blocks if each in chosen]
        self._values = max((values[each.feature] for each in chosen), default=0)
        self.select = Select(blocks, chosen.__contains__)
        self.repays = len(chosen) >= _FEWEST_FEATURES

    def find(self, batch: Batch, size: int) -> np.ndarray:
        """On the host. A code is one value of one feature: the feature's place times its values, plus the value's row.

        End to end: each row's codes; the rows that hold the first code, then those that hold the second, and so on;
        where each code's rows begin; and for each code, a place among the rows' codes that holds it.
        """
        count, ids = len(self._places), batch.ids[self._places]
        values = np.full((count, size), self._values - 1, np.min_scalar_type(self._values))
        np.copyto(values[:, : len(batch)], ids, "unsafe", where=ids != MISSING)
        rows = np.argsort(values, axis=1, kind="stable").ravel()
        codes = values + self._values * np.arange(count)[:, None]
        counts = np.bincount(codes.ravel(), minlength=count * self._values)
        starts = np.cumsum(counts) - counts
        examples = rows.take(starts, mode="clip") * count + np.arange(count).repeat(self._values)
        return np.concatenate([codes.T.ravel(), rows, starts, examples])

    @contextmanager
    def applied(self, found: Tensor) -> Iterator[None]:
        """Inside, any linear layer that reads the encoder's whole output is computed in this way."""
        count, codes = len(self._places), len(self._places) * self._values
        mode = _Factoring(self, count, *found.split([len(found) // 2 - codes] * 2 + [codes] * 2))
        with self._encoder.register_forward_hook(lambda _, __, outputs: mode.factor(outputs[0].flat)), mode:
            yield


class _Factoring(TorchFunctionMode):
    def __init__(
        self, repeats: Repeats, count: int, codes: Tensor, rows: Tensor, starts: Tensor, examples: Tensor
    ) -> None:
        super().__init__()
        self._select, self._width, self._count = repeats.select, repeats.width, count
        self._bags, self._examples = (codes.view(-1, count), rows, starts), examples
        self._flat: Tensor | None = None

    def factor(self, flat: Tensor) -> None:
        few, rest = self._select.split(flat)
        distinct = few.reshape(-1, self._width).index_select(0, self._examples)
        self._flat, self._distinct, self._rest = flat, distinct.view(self._count, -1, self._width), rest.contiguous()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not linear or kwargs or args[0] is not self._flat:
            return function(*args, **kwargs or {})
        _, weight, bias = args
        few, rest = self._select.split(weight)
        matrices = few.unflatten(1, (self._count, -1)).permute(1, 2, 0)
        # Every row takes exactly one of the first feature's products, and so the bias once.
        products = pad(bias[None, None], (0, 0, 0, 0, 0, self._count - 1)).baddbmm(self._distinct, matrices)
        return linear(self._rest, rest).add_(_Sum.apply(products.flatten(0, 1), *self._bags))


class _Sum(autograd.Function):
    """`embedding_bag`, whose gradient is another one. Its own backward pass sorts the codes anew for each layer."""

    @staticmethod
    def forward(ctx: Any, products: Tensor, codes: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(rows, starts)
        return embedding_bag(codes, products.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        rows, starts = ctx.saved_tensors
        return embedding_bag(rows, gradient.contiguous(), starts, mode="sum"), None, None, None
