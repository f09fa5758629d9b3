"""Each loss and its gradient, against formulas worked by hand."""

from math import log

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import pad

from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import Encoding
from funnelrank.features.labels import task_weights
from funnelrank.job.graph import TaskGraph
from funnelrank.job.tasks import Task
from funnelrank.models.inputs import LabelTensors
from funnelrank.models.objective import Objective
from funnelrank.models.ranker import Outputs
from funnelrank.parquet.skipped_tasks import with_skipped_tasks

CLICK = {"click": {"label": "click"}}


def last_loss(tasks, logits, imputed=None, requests=None, skipped=(), **columns):
    """The last task's loss, and its gradient: [rows, tasks]."""
    graph = TaskGraph({name: Task.model_validate(task) for name, task in tasks.items()})
    nothing = Encoding(tables={}, features=[], label_means={}, negative_shares={})
    encoder = Encoder(nothing, graph, "weight" if "weight" in columns else None)
    batch = encoder(with_skipped_tasks(pa.record_batch(columns), skipped))
    objective = Objective(graph, dict.fromkeys(tasks, 100.0))
    logits = torch.tensor([*logits, [3.0] * len(tasks)], dtype=torch.float32, requires_grad=True)
    labels = LabelTensors(*(pad(torch.tensor(each.T), (0, 1)) for each in (batch.own, batch.joint, batch.weight)))
    totals, requests = torch.tensor(task_weights(graph, batch)).float(), requests and torch.tensor([*requests, 0])
    loss = objective.losses(Outputs(logits, imputed or {}, None), labels, totals, requests)[-1]
    loss.backward()
    assert not logits.grad[-1].any(), "the padding has a gradient"
    return loss.item(), logits.grad[:-1].numpy()


def odds(*probabilities):
    return [log(p / (1 - p)) for p in probabilities]


def close(expected):
    return pytest.approx(np.array(expected), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("listwise", [None, 1])
def test_a_product_teaches_no_parent_that_its_rows_skip(listwise):
    tasks = CLICK | {"buy": {"label": "buy", "given": "click", "method": "esmm", "listwise": listwise}}
    logits, labels = [odds(0.5, 0.8), odds(0.5, 0.4), odds(0.5, 0.9)], {"click": [1, 1, 0], "buy": [1, 0, 0]}
    loss, gradient = last_loss(tasks, logits, requests=[0, 0, 0], skipped=["click"], **labels)
    assert not gradient[:, 0].any()
    if not listwise:
        assert loss == close(-(log(0.8) + log(0.6)) / 3) and gradient[:, 1] == close([-0.2 / 3, 0.4 / 3, 0])


def test_a_binary_loss_is_a_weighted_mean_over_the_observed_rows():
    loss, gradient = last_loss(CLICK, [odds(0.8), odds(0.4), odds(0.9)], click=[1, 0, None], weight=[3, 1, 5])
    assert loss == close(-(3 * log(0.8) + log(0.6)) / 4)
    assert gradient == close([[3 * -0.2 / 4], [0.4 / 4], [0]])


def test_a_blocked_task_is_a_mean_over_its_parents_rows_and_the_rest_send_exactly_nothing():
    tasks = CLICK | {"buy": {"label": "buy", "given": "click"}}
    logits = [odds(0.5, 0.8), odds(0.5, 0.4), odds(0.5, 0.3), odds(0.5, 0.3)]
    loss, gradient = last_loss(tasks, logits, click=[1, 1, 0, 0], buy=[1, 0, 0, 1])
    assert loss == close(-(log(0.8) + log(0.6)) / 2)
    assert gradient[:2, 1] == close([-0.1, 0.2])
    assert not gradient[2:].any() and not gradient[:, 0].any()


def test_a_batch_in_which_the_parent_never_happened_gives_zero():
    loss, gradient = last_loss(CLICK | {"buy": {"label": "buy", "given": "click"}}, [[0, 1]], click=[0], buy=[0])
    assert loss == 0 and not gradient.any()


def esmm(method="esmm", **options):
    return CLICK | {"buy": {"label": "buy", "given": "click", "method": method, **options}}


def test_esmm_supervises_the_product_on_every_row():
    logits = [odds(0.5, 0.2), odds(0.5, 0.2), odds(0.4, 0.5), odds(0.4, 0.5)]
    loss, gradient = last_loss(esmm(), logits, click=[1, 1, 0, 1], buy=[1, 0, None, None])
    assert loss == close(-(log(0.1) + log(0.9) + log(0.8)) / 3)
    # -(1 - p) for a positive; (1 - p) * product / (1 - product) for a negative
    assert 3 * gradient == close([[-0.5, -0.8], [0.5 / 9, 0.8 / 9], [0.6 / 4, 0.5 / 4], [0, 0]])


def test_esmm_takes_the_whole_chain_even_through_a_blocked_link():
    tasks = esmm("block") | {"keep": {"label": "keep", "given": "buy", "method": "esmm"}}
    loss, gradient = last_loss(tasks, [odds(0.5, 0.4, 0.25)] * 2, click=[1, 0], buy=[1, 0], keep=[1, 0])
    assert loss == close(-(log(0.05) + log(0.95)) / 2)
    assert 2 * gradient == close([[-0.5, -0.6, -0.75], [0.5 / 19, 0.6 / 19, 0.75 / 19]])


@pytest.mark.parametrize(
    ("logits", "label", "expected", "slope"),
    [
        ([-50, -50], 1, 100, [-1, -1]),
        ([50, 50], 0, 50 - log(2), [0.5, 0.5]),
        ([50, -50], 1, 50, [0, -1]),
        ([500, 400], 0, 400, [0, 1]),
    ],
)
def test_esmm_keeps_a_useful_gradient_at_extreme_logits(logits, label, expected, slope):
    loss, gradient = last_loss(esmm(), [logits], click=[1], buy=[label])
    assert (loss, gradient) == (close(expected), close([slope]))


def test_a_task_with_stop_gradient_sends_nothing_up_its_chain():
    _, gradient = last_loss(esmm(stop_gradient=True), [odds(0.5, 0.2)], click=[1], buy=[1])
    assert gradient == close([[0, -0.8]])


def test_ipw_adds_the_conditional_loss_over_a_clipped_propensity_that_has_no_gradient():
    logits, labels = [odds(0.5, 0.2), odds(0.01, 0.4), odds(0.5, 0.5)], {"click": [1, 1, 0], "buy": [1, 0, 0]}
    plain, plain_gradient = last_loss(esmm(), logits, **labels)
    loss, gradient = last_loss(esmm("ipw", counterfactual={"weight": 0.5, "min_propensity": 0.1}), logits, **labels)
    assert loss - plain == close(0.5 * (-log(0.2) / 0.5 - log(0.6) / 0.1) / 3)
    assert (gradient - plain_gradient) * 3 / 0.5 == pytest.approx(
        np.array([[0, -0.8 / 0.5], [0, 0.4 / 0.1], [0, 0]]), abs=1e-5
    )


def test_dr_corrects_an_imputed_loss_and_trains_the_imputation():
    logits, labels = [odds(0.5, 0.2), odds(0.5, 0.5)], {"click": [1, 0], "buy": [1, 0]}
    imputed = torch.tensor([1.0, 0.3, 9.0], requires_grad=True)
    plain, plain_gradient = last_loss(esmm(), logits, **labels)
    loss, gradient = last_loss(esmm("dr", counterfactual={"weight": 1}), logits, {"buy": imputed}, **labels)
    residual = -log(0.2) - 1
    assert loss - plain == close((1 + 0.3 + (residual + residual**2) / 0.5) / 2)
    assert (gradient - plain_gradient)[0, 1] == close(-0.8 / 0.5 / 2)  # the square does not reach the prediction
    assert imputed.grad.numpy() == close([(1 - (1 + 2 * residual) / 0.5) / 2, 1 / 2, 0])


def test_a_rate_is_a_soft_label_under_log_loss():
    loss, gradient = last_loss({"r": {"label": "r", "kind": "rate"}}, [odds(0.8)], r=[0.25])
    assert (loss, gradient) == (close(-0.25 * log(0.8) - 0.75 * log(0.2)), close([[0.55]]))


def test_a_rate_can_use_squared_error():
    loss, gradient = last_loss({"r": {"label": "r", "kind": "rate", "loss": "mse"}}, [odds(0.8)], r=[0.25])
    assert (loss, gradient) == (close(0.55**2), close([[2 * 0.55 * 0.8 * 0.2]]))


def test_an_amounts_loss_is_least_where_it_predicts_the_mean():
    task = {"a": {"label": "a", "kind": "amount"}}  # its unit is 100, so a logit of log 3 predicts 300
    loss, gradient = last_loss(task, [[log(3)]] * 3, a=[0, 100, 800])
    assert loss == close(-3 * log(0.75) - log(0.25))
    assert 3 * gradient == close([[0.75], [0.5], [-1.25]])
    assert gradient.sum() == close(0)


def listwise_term(tasks, logits, requests, **columns):
    """What `listwise: 2` on the last task adds to its loss and gradient."""
    last = list(tasks)[-1]
    plain = last_loss(tasks, logits, **columns)
    both = last_loss(tasks | {last: tasks[last] | {"listwise": 2}}, logits, requests=requests, **columns)
    return (both[0] - plain[0]) / 2, (both[1] - plain[1]) / 2


def test_listwise_adds_each_events_share_of_its_requests_predictions():
    logits = [odds(p) for p in (0.2, 0.6, 0.9, 0.5, 0.1, 0.7)]
    loss, gradient = listwise_term(CLICK, logits, [0, 0, 0, 3, 3, 5], click=[1, 0, None, 0, 0, 1])
    assert loss == close(-log(0.25) / 5)
    # (share - label) * (1 - p). A request with no event, and one with one row, send nothing.
    assert 5 * gradient == close([[-0.75 * 0.8], [0.75 * 0.4], [0], [0], [0], [0]])


def test_listwise_is_least_at_the_true_rates_whatever_the_weights():
    rates, weights, gradient = np.array([0.1, 0.5, 0.8]), [1, 3, 2], 0
    for clicks in np.ndindex(2, 2, 2):
        _, its = listwise_term(CLICK, [odds(p) for p in rates], [0, 0, 0], click=clicks, weight=weights)
        assert (np.abs(its).max() > 0.005) == any(clicks)
        gradient += np.where(clicks, rates, 1 - rates).prod() * its
    assert gradient == close([[0]] * 3)


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (esmm(), -log(0.1 / (0.1 + 0.3 + 0.2)) / 3),
        (esmm("block"), -log(0.2 / (0.2 + 0.6)) / 2),
        (CLICK | {"buy": {"label": "buy", "kind": "amount"}}, -log(0.25 / (0.25 + 1.5 + 1)) / 100 / 3),
    ],
    ids=["the product on all rows", "the rows of its parent", "an amount in its unit"],
)
def test_listwise_ranks_what_the_task_learns_from(tasks, expected):
    logits = [odds(0.5, 0.2), odds(0.5, 0.6), odds(0.4, 0.5)]
    loss, _ = listwise_term(tasks, logits, [0, 0, 0], click=[1, 1, 0], buy=[1, 0, 0])
    assert loss == pytest.approx(expected, abs=1e-6)


def test_listwise_keeps_a_useful_gradient_at_extreme_logits():
    loss, gradient = listwise_term(CLICK, [[-300], [-200]], [0, 0], click=[1, 0])
    assert (loss, gradient) == (close(50), close([[-0.5], [0.5]]))
