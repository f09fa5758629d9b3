"""The metrics of one list at a time: from scikit-learn, or by trying every order of its ties."""

from itertools import combinations, product

import numpy as np
from sklearn.metrics import ndcg_score, roc_auc_score


def orders(labels, scores):
    """Every distinct list of labels that falling scores allow. All are equally likely."""
    ties = [labels[scores == score] for score in np.unique(scores)[::-1]]
    ways = [[np.isin(range(len(tie)), at) for at in combinations(range(len(tie)), int(tie.sum()))] for tie in ties]
    return np.array([np.concatenate(each) for each in product(*ways)])


def of_one_list(metric, labels, scores, weights):
    name, _, cutoff = metric.partition("@")
    if name == "gauc":
        return roc_auc_score(labels, scores, sample_weight=weights)
    if name == "ndcg":
        return ndcg_score([labels], [scores], k=int(cutoff)) if len(labels) > 1 else 1.0
    ranked = orders(labels, scores)
    if name == "mrr":
        return np.mean(1 / (1 + ranked.argmax(axis=1)))
    found = ranked[:, : int(cutoff)].sum(axis=1)
    return np.mean(found > 0) if name == "hit" else np.mean(found) / labels.sum()


def expected(metric, lists, labels, scores, weights):
    """`lists` has each row's key, or a negative number for a row that has none."""
    each = [lists == key for key in np.unique(lists[lists >= 0])]
    each = [rows for rows in each if labels[rows].any() and (metric != "gauc" or not labels[rows].all())]
    values = [of_one_list(metric, labels[rows], scores[rows], weights[rows]) for rows in each]
    return np.average(values, weights=[(np.sum if metric == "gauc" else np.mean)(weights[rows]) for rows in each])
