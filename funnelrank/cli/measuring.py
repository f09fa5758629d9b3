"""The commands that measure a model."""

from typing import Annotated

import typer

import funnelrank
from funnelrank.cli import comparison, metrics, printing
from funnelrank.cli.arguments import By, Data, JobFile, Json, Overrides, Placement, Run
from funnelrank.job.load import load_job

app = typer.Typer()


@app.command()
def evaluate(
    run: Run,
    data: Data,
    overrides: Placement = None,
    json: Json = False,
    served: Annotated[bool, typer.Option("--served", help="Hold bias features at their served values.")] = False,
    by: By = None,
) -> None:
    """Print the metrics of a run's best checkpoint."""
    result = funnelrank.evaluate(run, data, overrides or (), served=served, by=by)
    (printing.as_json if json else metrics.as_metrics)(result)


@app.command()
def fuse(
    run: Run,
    data: Data,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of score, and where to run.")
    ] = None,
    json: Json = False,
) -> None:
    """Fit the single ranking score to held-out rows, and store it with the run."""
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
) -> None:
    """Fit XGBoost to the same job, and print the same metrics."""
    load_job(job, overrides or ())
    result = funnelrank.baseline(job, overrides or (), data=data)
    (printing.as_json if json else metrics.as_baseline)(result)


@app.command()
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A run, a bundle, or a job file for its baseline.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Likewise.")],
    data: Data,
    json: Json = False,
    gate: Annotated[bool, typer.Option("--gate", help="Exit 1 if NEW is worse on any task.")] = False,
    margin: Annotated[
        float, typer.Option(metavar="SHARE", help="A change counts beyond this share of the old value.")
    ] = 0.001,
    by: By = None,
) -> None:
    """Print the differences between two models, with their 95% intervals."""
    result = funnelrank.compare(old, new, data, by=by, margin=margin)
    (printing.as_json if json else comparison.as_comparison)(result)
    if gate:
        comparison.require_passed(result)


@app.command()
def report(run: Run, out: Annotated[str, typer.Option(metavar="FILE", help="The HTML file to write.")]) -> None:
    """Write one self-contained page about a run, finished or not."""
    funnelrank.report(run, out=out)
    printing.as_line(f"Wrote {out}")
