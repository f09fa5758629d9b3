"""Multiplying each value's embedding once gives what multiplying every row does."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from funnelrank.features.batch import Batch
from funnelrank.features.keymaps import MISSING
from funnelrank.models.inputs import Inputs
from funnelrank.models.sharing import STRUCTURES
from funnelrank.trainer.repeats import Repeats
from tests.models.cases import DIM, TASKS, Case

ROWS = 48
FEATURES = {"a": "id", "b": "number", "c": "id", "d": {"type": "id", "role": "bias"}, "e": "id", "f": "id", "g": "id"}
STOPPED = TASKS | {"like": {"label": "like", "stop_gradient": True}}


def with_a_larger_table(case, rows):
    tables = case.encoding.tables | {"c": case.encoding.tables["c"].model_copy(update={"rows": rows})}
    return case.encoding.model_copy(update={"tables": tables})


def chosen(repeats):
    return [each.feature for each in repeats.select.blocks]


@pytest.mark.parametrize("sharing", STRUCTURES)
def test_the_logits_and_every_gradient_are_those_of_the_plain_product(sharing):
    """Tables of two rows, but for a large one between them. Some values are missing, and one is never seen."""
    case, random = Case({"sharing": sharing}, FEATURES, STOPPED), np.random.default_rng(0)
    encoding, ranker = with_a_larger_table(case, 100), case.ranker
    ids = np.array(
        [random.integers(each.rows if name != "f" else 1, size=ROWS) for name, each in encoding.tables.items()]
    )
    ids[random.random(ids.shape) < 0.2] = ids[:, -3:] = MISSING
    tables = [torch.randn(each.rows, DIM, dtype=torch.float64, requires_grad=True) for each in encoding.tables.values()]
    repeats = Repeats(encoding, ranker.encoder, ROWS)
    assert chosen(repeats) == ["a", "b", "e", "f", "g"]
    found = repeats.find(Batch(encoding.singles, 0, ids[:, :-3], np.ones((1, ROWS - 3)), {}, {}), ROWS)

    def logits_and_gradients(way):
        pooled = torch.cat(
            [table[its] * (its != MISSING)[:, None] for table, its in zip(tables, torch.tensor(ids), strict=True)], 1
        )
        with way:
            logits = ranker(Inputs(pooled, torch.linspace(-1, 1, ROWS, dtype=torch.float64)[:, None], {})).logits
        return [logits, *torch.autograd.grad(logits.square().sum(), [*tables, *ranker.parameters()])]

    plain, factored = map(logits_and_gradients, (nullcontext(), repeats.applied(torch.tensor(found).int())))
    torch.testing.assert_close(factored, plain, rtol=1e-9, atol=1e-9)
    assert not all(map(torch.equal, factored, plain)), "the sums were not taken in another order"


def test_a_feature_is_left_out_where_padding_the_others_to_its_values_would_cost_more_than_it_saves():
    case = Case({}, FEATURES)
    encoding = with_a_larger_table(case, 60)
    assert ["c" in chosen(Repeats(encoding, case.ranker.encoder, rows)) for rows in (1024, 8192)] == [False, True]


def test_nothing_is_factored_where_a_batch_is_too_small_for_values_to_repeat():
    case = Case({}, FEATURES)
    assert [Repeats(case.encoding, case.ranker.encoder, rows).repays for rows in (16, ROWS)] == [False, True]
