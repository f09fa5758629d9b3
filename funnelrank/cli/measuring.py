"""The commands that measure a model."""

import re
from typing import Annotated, Literal

import typer

import funnelrank
from funnelrank.cli import comparison, metrics, printing
from funnelrank.cli.arguments import By, Data, JobFile, Json, Overrides, Placement, Run
from funnelrank.job.load import load_job

app = typer.Typer()
At = Annotated[
    list[int] | None, typer.Option(metavar="K...", help="Also give ndcg@K, recall@K and hit@K. They always come at 10.")
]


def _with_cutoffs(words: list[str] | None, at: list[int] | None) -> tuple[list[str], list[int]]:
    """In `--at 5 20`, the second number arrives among the overrides."""
    more = [word for word in words or () if at and word.isdecimal()]
    return [word for word in words or () if word not in more], [*(at or ()), *map(int, more)]


@app.command()
def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN|BUNDLE", help="A trained job's run.dir, or what export wrote.")],
    data: Data,
    overrides: Placement = None,
    json: Json = False,
    served: Annotated[bool, typer.Option("--served", help="Hold bias features at their served values.")] = False,
    by: By = None,
    at: At = None,
) -> None:
    """Print the metrics of a run's best checkpoint, or of a bundle."""
    overrides, at = _with_cutoffs(overrides, at)
    result = funnelrank.evaluate(run, data, overrides, served=served, by=by, at=at)
    printing.as_json(result) if json else metrics.as_metrics(result, at)


@app.command()
def fuse(
    run: Run,
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="Rows that the run did not train on. By default, data.valid.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of score, and where to run.")
    ] = None,
    json: Json = False,
) -> None:
    """Fit the single ranking score to held-out rows, and store it with the run."""
    if data and re.match(r"(score|(score|launch|embeddings)\.[\w.]+)=", data):
        overrides, data = [data, *(overrides or ())], None
    result = funnelrank.fuse(run, data, overrides or ())
    (printing.as_json if json else metrics.as_fusion)(result)


@app.command()
def baseline(
    job: JobFile,
    overrides: Overrides = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="The rows to measure on. By default, data.valid.")
    ] = None,
    json: Json = False,
    kind: Annotated[
        Literal["xgboost", "funnel", "popularity"],
        typer.Option(help="Trees for each task; those and one model for the last step; or each item's mean."),
    ] = "xgboost",
    at: At = None,
) -> None:
    """Fit a simple model to the same job, and print the same metrics."""
    overrides, at = _with_cutoffs(overrides, at)
    load_job(job, overrides)
    result = funnelrank.baseline(job, overrides, data=data, kind=kind, at=at)
    printing.as_json(result) if json else metrics.as_baseline(result, at)


@app.command()
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A run, a bundle, or a job file for its baseline.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Likewise.")],
    data: Data,
    json: Json = False,
    gate: Annotated[bool, typer.Option("--gate", help="Exit 1 if NEW is worse than OLD, or lacks a column.")] = False,
    margin: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="A change counts beyond this share of the old value. Default: estimated."),
    ] = None,
    by: By = None,
    allow_drop: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column, or a task, that NEW may lack. Repeatable.")
    ] = None,
) -> None:
    """Print the differences between two models, with their 95% intervals."""
    result = funnelrank.compare(old, new, data, by=by, margin=margin, allow_drop=allow_drop or ())
    (printing.as_json if json else comparison.as_comparison)(result)
    if gate:
        comparison.require_passed(result)
    elif not json:
        comparison.as_reasons(result)


@app.command()
def report(run: Run, out: Annotated[str, typer.Option(metavar="FILE", help="The HTML file to write.")]) -> None:
    """Write one self-contained page about a run, finished or not."""
    funnelrank.report(run, out=out)
    printing.as_line(f"Wrote {out}")
