"""Multiplying each value's embedding once gives what multiplying every row does."""

import numpy as np
import pytest
import torch

from funnelrank.features.batch import Bags
from funnelrank.models.inputs import Inputs
from funnelrank.models.ranker import Ranker
from tests.models.cases import DIM, TASKS, Case

ROWS = 48
FEATURES = {"a": "id", "b": "number", "c": "id", "d": {"type": "id", "role": "bias"}, "e": "id", "f": "id", "g": "id"}
STOPPED = TASKS | {"like": {"label": "like", "stop_gradient": True}}


def scene(sharing):
    """Tables of two rows, but for a large one between them. Some values are missing, and one is never seen."""
    case = Case({"sharing": sharing}, FEATURES, STOPPED)
    tables = case.encoding.tables | {"c": case.encoding.tables["c"].model_copy(update={"rows": 100})}
    ranker = Ranker(case.job, case.encoding.model_copy(update={"tables": tables}), ROWS).double().eval()
    ranker.load_state_dict(case.ranker.state_dict())
    random, bags = np.random.default_rng(0), {}
    for name, table in tables.items():
        present = random.random(ROWS) < 0.8
        bags[name] = Bags(random.integers(table.rows if name != "f" else 1, size=present.sum()), present)
    weights = {
        name: torch.randn(each.rows, DIM, dtype=torch.float64, requires_grad=True) for name, each in tables.items()
    }
    return ranker, bags, weights


def logits_and_gradients(ranker, bags, weights, repeats):
    def looked_up(name):
        rows = torch.from_numpy(np.flatnonzero(bags[name].lengths))
        return torch.zeros(ROWS, DIM, dtype=torch.float64).index_copy(0, rows, weights[name][bags[name].ids])

    values = torch.linspace(-1, 1, ROWS, dtype=torch.float64)[:, None]
    logits = ranker(Inputs(torch.cat([looked_up(name) for name in weights], 1), values, {}, repeats)).logits
    return [logits, *torch.autograd.grad(logits.square().sum(), [*weights.values(), *ranker.parameters()])]


@pytest.mark.parametrize("sharing", ["bottom", "asymmetric", "customized", "mmoe", "cgc", "ple", "snr"])
def test_the_logits_and_every_gradient_are_those_of_the_plain_product(sharing):
    ranker, bags, weights = scene(sharing)
    few = ranker.encoder.few_valued
    assert few.names == ["a", "b", "e", "f", "g"]
    plain, factored = (logits_and_gradients(ranker, bags, weights, each) for each in (None, few.find(bags)))
    torch.testing.assert_close(factored, plain, rtol=1e-9, atol=1e-9)
    assert not all(map(torch.equal, factored, plain)), "the sums were not taken in another order"


def test_a_feature_is_left_out_where_padding_the_others_to_its_values_would_cost_more_than_it_saves():
    case = Case({}, FEATURES)
    tables = case.encoding.tables | {"c": case.encoding.tables["c"].model_copy(update={"rows": 60})}
    encoding = case.encoding.model_copy(update={"tables": tables})
    assert ["c" in Ranker(case.job, encoding, rows).encoder.few_valued.names for rows in (1024, 8192)] == [False, True]


def test_nothing_is_factored_where_a_batch_is_too_small_for_values_to_repeat():
    case = Case({}, FEATURES)
    assert Ranker(case.job, case.encoding, 16).encoder.few_valued.find({}) is None
