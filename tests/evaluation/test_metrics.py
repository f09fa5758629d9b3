import pickle

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from funnelrank.evaluation.auc import ScoreCounts
from funnelrank.evaluation.groups import GroupSample
from funnelrank.features.hashing import splitmix64


def counted(scores, labels, weights, **options):
    """As two workers would count them, a batch at a time."""
    halves = [ScoreCounts(**options), ScoreCounts(**options)]
    for at, rows in enumerate(np.array_split(np.arange(len(scores)), 9)):
        halves[at % 2].add(scores[rows], labels[rows], weights[rows])
    halves[0].merge(halves[1])
    return halves[0]


@pytest.mark.parametrize(("rate", "spread"), [(0.4, 1.0), (0.0002, 1.0), (0.0002, 0.001)])
def test_auc_matches_scikit_learn_however_tiny_and_close_the_scores(rate, spread):
    random = np.random.default_rng(0)
    signal = random.normal(size=1_500_000)
    labels = (random.random(len(signal)) < rate * np.exp(signal - 0.5)).astype(float)
    scores = (1 / (1 + np.exp(-spread * signal) / rate)).astype(np.float32)
    assert counted(scores, labels, np.ones(len(labels))).auc() == pytest.approx(roc_auc_score(labels, scores), abs=1e-6)


def test_auc_takes_weights_and_ties_as_scikit_learn_does():
    random = np.random.default_rng(0)
    scores, labels, weights = random.integers(0, 5, 200) / 4, random.integers(0, 2, 200), random.random(200)
    assert counted(scores, labels, weights).auc() == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))


def test_auc_keeps_a_bounded_state_that_does_not_depend_on_the_order_of_rows():
    random = np.random.default_rng(0)
    scores, labels, ones = random.random(50_000), random.integers(0, 2, 50_000), np.ones(50_000)
    forward, backward = counted(scores, labels, ones, most=256), counted(scores[::-1], labels[::-1], ones, most=256)
    assert len(pickle.dumps(forward)) < 20_000
    assert forward.auc() == backward.auc()


def test_auc_of_one_class_or_no_rows_is_undefined():
    assert ScoreCounts().auc() is None
    assert counted(np.linspace(0, 1, 9), np.ones(9), np.ones(9)).auc() is None


def test_auc_takes_scores_below_zero():
    random = np.random.default_rng(0)
    scores, labels = random.choice([-3e8, -1, -1e-20, -0.0, 0.0, 2], 200), random.integers(0, 2, 200)
    assert counted(scores, labels, np.ones(200)).auc() == pytest.approx(roc_auc_score(labels, scores))


def gauc(sample):
    found = sample.lists()["gauc"]
    return found.mean, len(found.keys)


def grouped(rows, groups, **options):
    random = np.random.default_rng(0)
    keys, labels = splitmix64(random.integers(0, groups, rows).astype(np.uint64)), random.random(rows) < 0.3
    scores = np.round(random.random(rows) + 0.3 * labels, 1).astype(np.float32)
    halves = [GroupSample(**options), GroupSample(**options)]
    for at, part in enumerate(np.array_split(np.arange(rows), 6)):
        halves[at % 2].add(keys[part], scores[part], labels[part], np.ones(len(part)))
    halves[0].merge(halves[1])
    return halves[0], keys, scores, labels


def test_gauc_is_the_mean_of_the_groups_aucs_weighted_by_their_rows():
    sample, keys, scores, labels = grouped(600, 150)
    mixed = [keys == key for key in np.unique(keys) if len(set(labels[keys == key])) == 2]
    expected = np.average([roc_auc_score(labels[rows], scores[rows]) for rows in mixed], weights=np.sum(mixed, 1))
    assert gauc(sample) == (pytest.approx(expected), len(mixed))


def test_past_its_bound_gauc_comes_from_a_sample_of_whole_groups():
    exact, groups = gauc(grouped(200_000, 10_000)[0])
    sample = grouped(200_000, 10_000, most=40_000)[0]
    assert len(pickle.dumps(sample)) < 20 * 40_000
    assert gauc(sample) == (pytest.approx(exact, abs=0.01), pytest.approx(groups / 8, rel=0.1))


def test_gauc_warns_when_its_sample_cannot_hold_a_huge_group(caplog):
    grouped(200_000, 10_000, most=40_000)[0].lists()
    assert not caplog.text
    grouped(200_000, 3, most=40_000)[0].lists()
    assert "Set data.group to a finer column" in caplog.text
