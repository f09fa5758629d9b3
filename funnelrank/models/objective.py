"""Each task's loss, as the task graph defines it."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from funnelrank.job.graph import TaskGraph
from funnelrank.models.inputs import Labelling
from funnelrank.models.ranker import Outputs


class Objective:
    def __init__(self, graph: TaskGraph, label_means: dict[str, float]) -> None:
        self._graph = graph
        self._units = {name: label_means[name] for name, task in graph.tasks.items() if task.kind == "amount"}
        self._on_every_row = [task.learns_from_product for task in graph.tasks.values()]

    def losses(self, outputs: Outputs, labels: Labelling, totals: Tensor, requests: Tensor | None = None) -> Tensor:
        """[tasks]: this batch's part of each loss. `totals` is `task_weights`, summed over the workers; 0 gives a sum.

        `requests` has the first row of each row's request. Without it, the listwise terms are left out.
        """
        targets = torch.stack(
            [(labels.joint if each else labels.own)[at] for at, each in enumerate(self._on_every_row)]
        )
        shares = labels.weight * ~targets.isnan() / totals.where(totals > 0, 1)[:, None]
        logits = dict(zip(self._graph.names, outputs.logits.float().unbind(1), strict=True))
        by_row = [
            self._by_row(name, logits, target, own, outputs.imputed.get(name))
            for name, target, own in zip(logits, targets.nan_to_num(), labels.own, strict=True)
        ]
        for at, (name, task) in enumerate(self._graph.tasks.items()):
            if task.listwise and requests is not None:
                surprise = -_log_softmax(self._log_prediction(name, logits), shares[at], requests.long())
                by_row[at] = by_row[at] + task.listwise * targets[at].nan_to_num() / self._units.get(name, 1) * surprise
        return (torch.stack(by_row) * shares).sum(1)

    def _log_prediction(self, name: str, logits: dict[str, Tensor]) -> Tensor:
        """The logarithm of the prediction that the task's label is compared with.

        A softmax loss over these, unlike one over the logits, is lowest where predictions are proportional to the
        labels' means. So it does not conflict with the pointwise loss (Bai et al., CIKM 2023). That paper divides by
        the request's sum of labels, which would favour a row that is clicked alone, and move the optimum.
        """
        task = self._graph.tasks[name]
        if task.learns_from_product:
            return logsigmoid(self._chain(name, logits)).sum(0)
        return logits[name] if task.kind == "amount" else logsigmoid(logits[name])

    def _chain(self, name: str, logits: dict[str, Tensor]) -> Tensor:  # [links, batch]
        ancestors = torch.stack([logits[link] for link in self._graph.chains[name][:-1]])
        return torch.cat(
            [ancestors.detach() if self._graph.tasks[name].stop_gradient else ancestors, logits[name][None]]
        )

    def _by_row(
        self, name: str, logits: dict[str, Tensor], label: Tensor, own: Tensor, imputed: Tensor | None
    ) -> Tensor:
        task, logit = self._graph.tasks[name], logits[name]
        if task.kind == "amount":
            # Weighted logistic regression (Covington et al., RecSys 2016): the best odds are the
            # label's mean, and an outlier's gradient stays linear in its size.
            return -label / self._units[name] * logsigmoid(logit) - logsigmoid(-logit)
        if task.loss == "mse":
            return (logit.sigmoid() - label) ** 2
        if not task.learns_from_product:
            return _log_loss(logit, label)
        loss = _product_log_loss(chain := self._chain(name, logits), label)
        if not task.counterfactual:
            return loss
        propensity = chain[:-1].detach().sigmoid().prod(0).clamp(min=task.counterfactual.min_propensity)
        return loss + task.counterfactual.weight * _counterfactual(
            _log_loss(logit, label), ~own.isnan() / propensity, imputed
        )


def _log_loss(logit: Tensor, label: Tensor) -> Tensor:
    return torch.nn.functional.binary_cross_entropy_with_logits(logit, label, reduction="none")


def _log_softmax(scores: Tensor, weights: Tensor, requests: Tensor) -> Tensor:
    """The log of each row's share of its request's sum of weight * exp(score). A row that weighs nothing gets 0."""
    counts = weights > 0
    scores = (scores + weights.log()).where(counts, torch.finfo(scores.dtype).min)
    highest = scores.detach().scatter_reduce(0, requests, scores.detach(), "amax")
    scores = (scores - highest.gather(0, requests)).where(counts, 0)
    sums = torch.zeros_like(scores).scatter_add(0, requests, scores.exp() * counts)
    return scores - sums.gather(0, requests).where(counts, 1).log()


def _product_log_loss(chain: Tensor, label: Tensor) -> Tensor:
    """ESMM's loss on the product of a chain's probabilities; `chain` is [links, batch].

    One minus the product is the sum, over the links, of passing all before it and failing there.
    That needs no subtraction, so it stays exact at any logit.
    """
    passed = logsigmoid(chain).cumsum(0)
    passed_before = torch.cat([torch.zeros_like(passed[:1]), passed[:-1]])
    failed = (passed_before + logsigmoid(-chain)).logsumexp(0)
    return -label * passed[-1] - (1 - label) * failed


def _counterfactual(error: Tensor, inverse_propensity: Tensor, imputed: Tensor | None) -> Tensor:
    """ESCM²'s estimate of the conditional loss on all rows (Wang et al., SIGIR 2022): IPW, or doubly robust."""
    if imputed is None:
        return error * inverse_propensity
    imputed = imputed.float()
    # The squared term trains only the imputation. If it reached the task's tower, it would overweight the rare
    # positives, whose loss is large, and raise every prediction.
    return imputed + (error - imputed + (error.detach() - imputed) ** 2) * inverse_propensity
