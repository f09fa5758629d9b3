"""The fitted baseline: its predictions, and their metrics."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from funnelrank.baselines.funnel import Funnel, fit_funnel
from funnelrank.baselines.inputs import Examples, Tabulator, out_of_fold
from funnelrank.baselines.trees import Boosted, Labelled, boost
from funnelrank.evaluation.metrics import Metrics
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoder
from funnelrank.job.graph import TaskGraph
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.seeds import derive_seed

log = logging.getLogger(__name__)
# The funnel's score is fitted to re-sampled rows, so it is no probability, and only its order is measured.
_FUNNEL_METRICS = ("auc", "gauc", "joint_auc", "joint_gauc")


@dataclass(frozen=True)
class Baseline:
    graph: TaskGraph
    inputs: Tabulator
    trees: dict[str, Boosted]
    funnel: Funnel | None

    def predictions(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Each task's own prediction, and the product along its chain. Both are [rows, tasks]."""
        own = {name: trees.predict(examples) for name, trees in self.trees.items()}
        joint = [np.prod([own[step] for step in self.graph.chains[name]], axis=0) for name in own]
        return np.column_stack(list(own.values())), np.column_stack(joint)

    def measure(self, encoder: Encoder, manifest: Manifest) -> dict[str, Any]:
        """Reads the data once, a chunk at a time."""
        by_task, by_funnel = Metrics(self.graph), Metrics(self.graph)
        for batch in encoder.reader(manifest).read(manifest.pieces()):
            examples = self.inputs(batch)
            by_task.add(batch, *self.predictions(examples))
            if self.funnel:
                scores = np.broadcast_to(self.funnel.trees.predict(examples)[:, None], batch.own.shape)
                by_funnel.add(batch, scores, scores)
        if not (funnel := self.funnel):
            return by_task.result()
        measured = by_funnel.result()["tasks"][funnel.task]
        chosen = {"task": funnel.task, "ratios": funnel.ratios} | {key: measured[key] for key in _FUNNEL_METRICS}
        return by_task.result() | {"funnel": chosen | {"grid": funnel.grid}}


def fit_baseline(job: Job, encoder: Encoder, training: Batch, choosing: Batch, *, with_funnel: bool) -> Baseline:
    """Learns from `training`. The rows of `choosing` pick the numbers of trees and the funnel's ratios."""
    graph, seed = job.graph, job.run.seed
    learned = out_of_fold(job, encoder, training, derive_seed(seed, "baseline", "folds"))
    inputs = Tabulator(job, encoder.encoding, training)
    watched, trees = inputs(choosing), {}
    for at, (name, task) in enumerate(graph.tasks.items()):
        rows, stopping = (Labelled(each, each.batch.own[:, at], each.batch.weight) for each in (learned, watched))
        if not stopping.counted.any():
            log.warning('no held-out row counts for task "%s", so its number of trees is not tuned.', name)
        trees[name] = boost(task.kind, rows, stopping, derive_seed(seed, "baseline", "task", name))
        log.info("%s: %d trees on %s rows.", name, trees[name].count, f"{rows.counted.sum():,}")
    funnel = fit_funnel(graph, learned, watched, derive_seed(seed, "baseline", "funnel")) if with_funnel else None
    return Baseline(graph, inputs, trees, funnel)
