"""Reports each task's rows and events, and the problems that those counts show."""

from collections.abc import Iterator
from typing import Any

from funnelrank.job.schema import Job
from funnelrank.planning.findings import Finding
from funnelrank.planning.profiling.label_summary import LabelSummary
from funnelrank.planning.profiling.sample import Sample


def describe_funnel(job: Job, labels: LabelSummary) -> dict[str, dict[str, Any]]:
    """Returns for each task the rows that count, those with a label over zero, the mean label, and the orphans."""
    return {
        name: {
            "given": job.tasks[name].given,
            "rows": summary.rows,
            "events": summary.events,
            "mean": summary.total / summary.rows if summary.rows else None,
            "orphans": summary.orphans,
        }
        for name, summary in labels.tasks.items()
    }


def one_class(job: Job, labels: LabelSummary, valid: Sample) -> Iterator[Finding]:
    """Warns of a task with one label value in data.valid. In data.train that is an error, which fitting raises."""
    rows = f"{labels.rows:,} rows" if labels.rows == valid.population else f"{labels.rows:,} sampled rows"
    for name, summary in labels.tasks.items():
        if summary.varies or valid.manifest.skips(name):
            continue
        found = f"only the label {summary.lowest:g}" if summary.rows else "no labelled row"
        cure = f'Check column "{job.tasks[name].label.column}" and the settings under tasks.{name}.'
        if not summary.rows:
            cure += " If its outcome windows are still open, validate on earlier rows."
        yield Finding("warning", "label", f'task "{name}" has {found} in {rows} of data.valid. {cure}')


def orphans(job: Job, labels: LabelSummary) -> Iterator[Finding]:
    """Warns of events that are ignored because their parent did not happen."""
    for name, summary in labels.tasks.items():
        task = job.tasks[name]
        if summary.orphans and task.orphans == "ignore":
            yield Finding(
                "warning",
                "orphans",
                f'task "{name}": {summary.orphans:,} of {summary.orphans + summary.events:,} sampled events have no '
                f'"{task.given}" before them, and are ignored. Fix the log, set tasks.{name}.orphans: imply to count '
                "the parent event too, or remove `given`.",
            )
