"""Each task's loss, as the task graph defines it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from funnelrank.job.graph import TaskGraph
from funnelrank.models.inputs import LabelTensors
from funnelrank.models.ranker import Outputs


class _Chain(NamedTuple):
    """What a task that learns from a product needs of its ancestors."""

    logits: Tensor
    """Those of the ancestors and then its own, as [links, batch]."""
    is_whole: Tensor
    """Whether the row counts for every ancestor, as [batch]."""


class Objective:
    """Computes the tasks' losses from the ranker's outputs."""

    def __init__(self, graph: TaskGraph, label_means: dict[str, float]) -> None:
        self._graph = graph
        # An amount is learnt in units of its mean.
        self._units = {name: label_means[name] for name, task in graph.tasks.items() if task.kind == "amount"}
        self._learns_from_product = [task.learns_from_product for task in graph.tasks.values()]
        self._products = [name for name, task in graph.tasks.items() if task.learns_from_product]

    def losses(self, outputs: Outputs, labels: LabelTensors, totals: Tensor, requests: Tensor | None = None) -> Tensor:
        """Returns this batch's part of each task's mean loss, as [tasks].

        `totals` is `task_weights`, summed over the workers. A total of 0 gives a sum in place of a mean. `requests` has
        the first row of each row's request. Without it, the listwise terms are left out.
        """
        targets = self._targets(labels)
        shares = labels.weight * ~targets.isnan() / totals.where(totals > 0, 1)[:, None]  # [tasks, batch]
        logits = dict(zip(self._graph.names, outputs.logits.float().unbind(1), strict=True))
        chains = {name: self._chain(name, logits, labels) for name in self._products}
        row_losses = [
            self._pointwise_loss(name, logits[name], chains.get(name), target, own, outputs.imputed.get(name))
            for name, target, own in zip(logits, targets.nan_to_num(), labels.own, strict=True)
        ]
        for index, (name, task) in enumerate(self._graph.tasks.items()):
            if task.listwise and requests is not None:
                log_predictions = self._log_prediction(name, logits[name], chains.get(name))
                softmax_loss = -_log_softmax_by_request(log_predictions, shares[index], requests.long())
                relevance = task.listwise * targets[index].nan_to_num() / self._units.get(name, 1)
                row_losses[index] = row_losses[index] + relevance * softmax_loss
        return (torch.stack(row_losses) * shares).sum(1)

    def _targets(self, labels: LabelTensors) -> Tensor:
        """Returns the labels that each task's loss is taken against, as [tasks, batch]."""
        targets = [
            labels.joint[index] if learns_from_product else labels.own[index]
            for index, learns_from_product in enumerate(self._learns_from_product)
        ]
        return torch.stack(targets)

    def _log_prediction(self, name: str, logit: Tensor, chain: _Chain | None) -> Tensor:
        """Returns the logarithm of the prediction that the task's label is compared with.

        A softmax loss over these, unlike one over the logits, is lowest where predictions are proportional to the
        labels' means. So it does not conflict with the pointwise loss (Bai et al., CIKM 2023). That paper divides by
        the request's sum of labels, which would favour a row that is clicked alone, and move the optimum.
        """
        if chain:
            return logsigmoid(chain.logits).sum(0)
        return logit if self._graph.tasks[name].kind == "amount" else logsigmoid(logit)

    def _chain(self, name: str, logits: dict[str, Tensor], labels: LabelTensors) -> _Chain:
        """Returns the task's chain. A row that an ancestor skips gives no ancestor a gradient."""
        links = self._graph.chains[name][:-1]
        is_whole = ~torch.stack([labels.joint[self._graph.index(link)] for link in links]).isnan().any(0)
        ancestors = torch.stack([logits[link] for link in links])
        if self._graph.tasks[name].stop_gradient:
            ancestors = ancestors.detach()
        ancestors = ancestors.where(is_whole, ancestors.detach())
        return _Chain(torch.cat([ancestors, logits[name][None]]), is_whole)

    def _pointwise_loss(
        self, name: str, logit: Tensor, chain: _Chain | None, label: Tensor, own: Tensor, imputed: Tensor | None
    ) -> Tensor:
        """Returns the task's loss on each row, as [batch]. `own` is NaN where the task's own label was not observed."""
        task = self._graph.tasks[name]
        if task.kind == "amount":
            # Weighted logistic regression (Covington et al., RecSys 2016): the best odds are the
            # label's mean, and an outlier's gradient stays linear in its size.
            return -label / self._units[name] * logsigmoid(logit) - logsigmoid(-logit)
        if task.loss == "mse":
            return (logit.sigmoid() - label) ** 2
        error = _log_loss(logit, label)
        if not chain:
            return error
        # An ancestor may have drifted from the rows that it skips, and a product would put that error into this task.
        loss = _product_log_loss(chain.logits, label).where(chain.is_whole, error * ~own.isnan())
        if not task.counterfactual:
            return loss
        propensity = chain.logits[:-1].detach().sigmoid().prod(0).clamp(min=task.counterfactual.min_propensity)
        inverse_propensity = ~own.isnan() / propensity
        return loss + task.counterfactual.weight * _counterfactual_loss(error, inverse_propensity, imputed)


def _log_loss(logit: Tensor, label: Tensor) -> Tensor:
    return torch.nn.functional.binary_cross_entropy_with_logits(logit, label, reduction="none")


def _log_softmax_by_request(scores: Tensor, weights: Tensor, requests: Tensor) -> Tensor:
    """Returns the log of each row's share of its request's sum of weight * exp(score). A row of zero weight gets 0."""
    has_weight = weights > 0
    scores = (scores + weights.log()).where(has_weight, torch.finfo(scores.dtype).min)
    highest = scores.detach().scatter_reduce(0, requests, scores.detach(), "amax")
    scores = (scores - highest.gather(0, requests)).where(has_weight, 0)
    sums = torch.zeros_like(scores).scatter_add(0, requests, scores.exp() * has_weight)
    return scores - sums.gather(0, requests).where(has_weight, 1).log()


def _product_log_loss(chain: Tensor, label: Tensor) -> Tensor:
    """Returns ESMM's loss on the product of a chain's probabilities. `chain` holds the logits, as [links, batch].

    One minus the product is the sum, over the links, of passing all before it and failing there.
    That needs no subtraction, so it stays exact at any logit.
    """
    passed = logsigmoid(chain).cumsum(0)
    passed_before = torch.cat([torch.zeros_like(passed[:1]), passed[:-1]])
    failed = (passed_before + logsigmoid(-chain)).logsumexp(0)
    return -label * passed[-1] - (1 - label) * failed


def _counterfactual_loss(error: Tensor, inverse_propensity: Tensor, imputed: Tensor | None) -> Tensor:
    """Returns ESCM²'s estimate of the conditional loss on all rows (Wang et al., SIGIR 2022).

    It is inverse propensity weighting or, with `imputed`, doubly robust.
    """
    if imputed is None:
        return error * inverse_propensity
    imputed = imputed.float()
    # The squared term trains only the imputation. If it reached the task's tower, it would overweight the rare
    # positives, whose loss is large, and raise every prediction.
    return imputed + (error - imputed + (error.detach() - imputed) ** 2) * inverse_propensity
