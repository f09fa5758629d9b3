"""Each task's mean label. Labels that would give a wrong model are refused here."""

import numpy as np

from funnelrank.errors import UserError, listing
from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import NO_FEATURES
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.planning.profiling.label_summary import LabelSummary, TaskSummary
from funnelrank.planning.profiling.sample import Sample

_FEW_ROWS = 5
# Among fewer amounts than this, a few may well hold most of the sum.
_FEWEST_AMOUNTS = 200
# An amount this many times the next one is set apart from it, if it is among the largest 5%.
_JUMP = 100
_MOST_ABOVE_A_JUMP = 0.05


def fit_label_means(job: Job, labels: LabelSummary, sample: Sample) -> dict[str, float]:
    """Returns `Encoding.label_means`. Raises a `UserError` if a task has nothing to learn, or absurd amounts."""
    means = {}
    for name, task in sorted(job.tasks.items()):
        if job.run.warm_start and sample.manifest.skips(name):
            continue  # it keeps the earlier run's mean
        summary = labels.tasks[name]
        _require_two_values(job, name, labels, sample.manifest)
        mean = summary.weighted_total / summary.weight
        if task.kind == "amount":
            if not task.label.clip:
                _refuse_huge_amounts(job, name, labels, sample)
            means[name] = mean or 1.0
        else:
            margin = 0.5 / (summary.rows + 1)
            means[name] = min(max(mean, margin), 1 - margin)
    return means


def negative_shares(job: Job, rows: Batch) -> dict[str, float]:
    """Returns `Encoding.negative_shares`, from labelled rows."""
    return {name: float(np.mean(rows.joint[:, job.graph.index(name)] == 0)) for name in sorted(job.tasks)}


def _require_two_values(job: Job, name: str, labels: LabelSummary, manifest: Manifest) -> None:
    task, summary = job.tasks[name], labels.tasks[name]
    label = task.label
    if summary.varies:
        return
    is_sampled = labels.rows < manifest.rows
    extremes = {value for file in manifest.files for value in file.extremes.get(label.column, ())}
    if summary.rows and is_sampled and label.is_plain and not (task.given or task.where) and len(extremes) > 1:
        return  # the footers show another value, in rows that were not read
    found = f"only the label {summary.lowest:g}" if summary.rows else "no labelled row"
    cure = f'Check column "{label.column}" and the settings under tasks.{name}.'
    if summary.events and label.missing is None:
        cure += f" If null means that the event did not happen, use label: {{column: {label.column}, missing: 0}}."
    rows = f"{labels.rows:,} sampled rows" if is_sampled else f"{labels.rows:,} rows"
    raise UserError(f'task "{name}" has {found} in {rows} of data.train, so it has nothing to learn. {cure}')


def _refuse_huge_amounts(job: Job, name: str, labels: LabelSummary, sample: Sample) -> None:
    """Raises a `UserError` if a few rows hold most of the sum. The loss is least at the mean, which they would set."""
    summary = labels.tasks[name]
    rows = sample.encode(Encoder(NO_FEATURES, job.graph, job.data.weight))
    amounts = rows.own[rows.weight > 0, job.graph.index(name)].astype(np.float64)
    amounts = np.sort(amounts[amounts > 0])[::-1]
    huge_count = _count_huge(amounts)
    missed_count = _count_huge_among_largest(summary, labels.rows / sample.population)  # the sample may lack these
    if huge_count:
        least_huge = amounts[huge_count - 1]
    elif missed_count:
        least_huge = summary.largest[missed_count - 1].amount
    else:
        return
    huge = sorted((large for large in summary.largest if large.amount >= least_huge), key=lambda large: large[1:])[
        :_FEW_ROWS
    ]
    files = sample.manifest.files
    places = [f"{large.amount:,.0f} in row {large.row_number + 1:,} of {files[large.file].location}" for large in huge]
    usual = amounts[amounts < least_huge]
    if not len(usual):
        usual = np.array([large.amount for large in summary.largest if large.amount < least_huge])
    column = job.tasks[name].label.column
    highest_usual = float(f"{usual[0]:.2g}")
    raise UserError(
        f'task "{name}": a few rows hold most of the sum of "{column}", so every prediction would be far too '
        f"high: {listing(places)}. The median amount is {np.median(usual):,.3g}. Fix those rows, or use label: "
        f"{{column: {column}, clip: [0, {highest_usual:.10g}]}}."
    )


def _count_huge(amounts: np.ndarray) -> int:
    """Returns how many of the largest amounts hold most of the sum, if they are few or far above the rest, or else 0.

    The amounts come largest first.
    """
    sums = np.cumsum(amounts)
    top = amounts[: max(int(_MOST_ABOVE_A_JUMP * len(amounts)), 1) + 1]
    jumps = np.flatnonzero(top[:-1] >= _JUMP * top[1:])
    if len(jumps) and sums[jumps[-1]] > sums[-1] / 2:
        return int(jumps[-1]) + 1
    if len(amounts) >= _FEWEST_AMOUNTS and sums[_FEW_ROWS - 1] > sums[-1] / 2:
        return int(np.searchsorted(sums, sums[-1] / 2, "right")) + 1
    return 0


def _count_huge_among_largest(summary: TaskSummary, share: float) -> int:
    """Returns how many of the summary's largest amounts outweigh all the data's others, or 0 if no few do.

    `summary` covers a `share` of the rows.
    """
    amounts = np.array([large.amount for large in summary.largest])
    sums = np.cumsum(amounts[:-1])
    outweighs_the_rest = sums > (summary.total - sums) / share
    ends_at_a_jump = amounts[:-1] >= _JUMP * amounts[1:]
    are_few = (np.arange(len(sums)) < _FEW_ROWS) & (summary.events >= _FEWEST_AMOUNTS)
    are_rare = np.arange(len(sums)) < max(_MOST_ABOVE_A_JUMP * summary.events, 1)
    jumps = np.flatnonzero(outweighs_the_rest & ends_at_a_jump & are_rare)
    if len(jumps):
        return int(jumps[-1]) + 1
    few = np.flatnonzero(outweighs_the_rest & are_few)
    return int(few[0]) + 1 if len(few) else 0
