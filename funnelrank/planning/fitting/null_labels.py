"""Decides `tasks.NAME.nulls` from a sample.

A row whose parent happened is skipped if its label is null. The joint label is unbiased only if the rows whose parent
did not happen are skipped just as often. A log with open outcome windows needs `skip` for that. A log that fills the
column only after the parent event needs `zero`.
"""

from typing import Literal

import numpy as np

from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import NO_FEATURES
from funnelrank.features.labels import labels_of, position_in_funnel
from funnelrank.job.graph import TaskGraph
from funnelrank.job.schema import Job
from funnelrank.job.tasks import Task
from funnelrank.parquet.skipped_tasks import skipped_tasks, with_skipped_tasks
from funnelrank.planning.findings import Finding
from funnelrank.planning.profiling.reading import LoggedChunk
from funnelrank.planning.profiling.sample import Sample

_SAMPLING_NOISE = 0.02
# `zero` is biased if, where the parent happened, a smaller share than this has a label, and not by chance.
_LEAST_LABELLED = 0.9
_FEWEST_NULLS = 20


def with_null_rules(job: Job, sample: Sample) -> tuple[Job, list[Finding]]:
    """Returns the job with `nulls` set on each task that has a parent, and a finding wherever neither rule fits."""
    tasks = dict(job.tasks)
    undecided = [name for name in job.graph.parents_first if tasks[name].given and not tasks[name].nulls]
    if not undecided:
        return job, []
    labels, meets_condition = _logged_labels(job, sample)
    findings = []
    for name in undecided:
        reached, cut_off, unknown = position_in_funnel(TaskGraph(tasks), name, labels)
        is_labelled = ~np.isnan(labels[name])
        is_skipped = [name in skipped_tasks(group.kept.rows) for group in sample.groups]
        applies = meets_condition[name] & ~unknown & ~np.repeat(is_skipped, sample.group_sizes)
        labelled_after_parent = is_labelled[reached & applies]
        labelled_without_parent = is_labelled[cut_off & applies]
        rule = _closer_rule(labelled_after_parent, labelled_without_parent)
        tasks[name] = tasks[name].model_copy(update={"nulls": rule})
        if rule == "zero" and _has_many_nulls(labelled_after_parent):
            findings.append(_bias_finding(name, tasks[name], 1 - float(labelled_after_parent.mean())))
    return job.model_copy(update={"tasks": tasks}), findings


def _closer_rule(labelled_after_parent: np.ndarray, labelled_without_parent: np.ndarray) -> Literal["skip", "zero"]:
    """Returns the rule that counts the rows without a parent event about as often as those with one.

    `zero` counts all of them. A log with no nulls gets `skip`, since the nulls of its later days will be open windows.
    """
    if not (labelled_after_parent.any() and labelled_without_parent.any()):
        return "zero"
    share_after, share_without = labelled_after_parent.mean(), labelled_without_parent.mean()
    bias_of_skip = abs(np.log(share_without / share_after))
    bias_of_zero = abs(np.log(share_after))
    return "skip" if bias_of_skip <= bias_of_zero + _SAMPLING_NOISE else "zero"


def _has_many_nulls(is_labelled: np.ndarray) -> bool:
    return bool((~is_labelled).sum() >= _FEWEST_NULLS and 0 < is_labelled.mean() < _LEAST_LABELLED)


def _bias_finding(name: str, task: Task, null_share: float) -> Finding:
    biased = "the predictions" if task.learns_from_product else "the joint metrics"
    return Finding(
        "error" if task.learns_from_product else "warning",
        "label",
        f'task "{name}": "{task.label.column}" is null on {null_share:.0%} of the sampled rows where "{task.given}" '
        f"happened. Those rows are skipped, while the other rows with a null count as 0, so {biased} would be biased. "
        f"If null means that the event did not happen, use label: {{column: {task.label.column}, missing: 0}}. If it "
        f"means unknown, set tasks.{name}.where to the rows on which the outcome is known. To accept the bias, set "
        f"tasks.{name}.nulls: zero.",
    )


def _logged_labels(job: Job, sample: Sample) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns each task's label as it was logged, and the rows that meet its `where`. It is NaN on the other rows."""
    kinds = {f"tasks.{name}.label": task.kind for name, task in job.tasks.items()}
    independent = {key: Task(label=label, kind=kinds.get(key, "binary")) for key, label in labels_of(job.graph).items()}
    encoder = Encoder(NO_FEATURES, TaskGraph(independent))

    def encode(chunk: LoggedChunk) -> Batch:
        unneeded = job.graph.unneeded(skipped_tasks(chunk.rows))
        keys = [f"tasks.{name}.{key}" for name in unneeded for key in ("label", "where")]
        return encoder(with_skipped_tasks(chunk.rows, keys))

    rows = encoder.join(sample.map_groups(encode))
    logged = dict(zip(independent, rows.own.T, strict=True))
    labels, meets_condition = {}, {}
    for name in job.tasks:
        meets_condition[name] = logged.get(f"tasks.{name}.where", np.ones(len(rows))) == 1
        labels[name] = np.where(meets_condition[name], logged[f"tasks.{name}.label"], np.nan)
    return labels, meets_condition
