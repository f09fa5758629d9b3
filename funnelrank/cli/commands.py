"""The commands' arguments."""

from typing import Annotated, Literal

import typer

import funnelrank
from funnelrank.cli import comparison, printing
from funnelrank.cli.capacity import as_plan
from funnelrank.job.load import load_job

app = typer.Typer(
    help="Train one ranking model for many goals, from Parquet logs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="The job file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A trained job's run.dir.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help="A Parquet file, a folder, or a glob in quotes.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of the job to override.")]
Placement = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Where to run, such as launch.workers=4.")
]
By = Annotated[str | None, typer.Option(metavar="COLUMN", help="Also give the same for each value of a column.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def init(
    data: Data,
    label: Annotated[list[str], typer.Option(metavar="COLUMN...", help="The outcomes: each COLUMN, or COLUMN=VALUE.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,  # as in --label click buy
) -> None:
    """Print a job file drafted from the data."""
    printing.as_line(funnelrank.init(data, labels=[*label, *(more or ())]).rstrip("\n"))


@app.command()
def check(
    job: JobFile,
    overrides: Overrides = None,
    json: Json = False,
    speed: Annotated[bool, typer.Option("--speed", help="Also time the data stream, with no model.")] = False,
) -> None:
    """Find what would spoil a run. Exits 2 on an error, and 0 on warnings."""
    load_job(job, overrides or ())
    result = funnelrank.check(job, overrides or (), speed=speed)
    (printing.as_json if json else printing.as_check)(result)
    if any(finding["level"] == "error" for finding in result["findings"]):
        raise typer.Exit(funnelrank.UserError.exit_code)


@app.command()
def train(job: JobFile, overrides: Overrides = None) -> None:
    """Train. Run again, it goes on from the last whole checkpoint."""
    load_job(job, overrides or ())  # a mistake in it need not wait for Arrow to load
    printing.as_json(funnelrank.train(job, overrides or ()))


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
    (printing.as_json if json else printing.as_metrics)(result)


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN|BUNDLE", help="A trained job's run.dir, or what export wrote.")],
    data: Data,
    out: Annotated[str, typer.Option(metavar="FILE", help="The Parquet file to write.")],
    overrides: Placement = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A column to copy. Repeatable.")] = None,
) -> None:
    """Write a row of predictions for each row of the data, in order."""
    rows = funnelrank.predict(run, data, overrides or (), out=out, keep=keep or ())
    printing.as_line(f"Wrote {rows:,} rows to {out}")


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
    (printing.as_json if json else printing.as_fusion)(result)


@app.command()
def export(
    run: Run,
    out: Annotated[str, typer.Option(metavar="BUNDLE", help="A new folder, or a bundle to replace.")],
    overrides: Placement = None,
    tables: Annotated[Literal["float32", "float16", "int8"], typer.Option(help="The tables' precision.")] = "float32",
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="The rows to compare the bundle's AUC on.")
    ] = None,
    json: Json = False,
) -> None:
    """Write what serving needs, and check it against the run."""
    result = funnelrank.export(run, overrides or (), out=out, tables=tables, data=data)
    (printing.as_json if json else printing.as_export)(result)


@app.command()
def plan(
    job: JobFile,
    gpus: Annotated[int, typer.Option(metavar="N", help="How many GPUs, in all.")],
    overrides: Overrides = None,
    gpu_memory: Annotated[float, typer.Option(metavar="GIB", help="Each GPU's memory.")] = 80,
    gpus_per_node: Annotated[int, typer.Option(metavar="N", help="How many share a machine.")] = 8,
    json: Json = False,
) -> None:
    """Show how the tables would be sharded, and each GPU's memory. Needs no GPU."""
    load_job(job, overrides or ())
    result = funnelrank.plan(job, overrides or (), gpus=gpus, gpu_memory=gpu_memory, gpus_per_node=gpus_per_node)
    (printing.as_json if json else as_plan)(result)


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
    (printing.as_json if json else printing.as_baseline)(result)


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


@app.command()
def simulate(
    rows: Annotated[int, typer.Option(metavar="N", help="How many rows.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    scenario: Annotated[str, typer.Option(help="shop, feed or sales.")] = "shop",
    seed: Annotated[int, typer.Option(help="Draws other rows from the same world.")] = 0,
    days: Annotated[int | None, typer.Option(metavar="N", help="Write a partition for each day.")] = None,
) -> None:
    """Write a funnel log whose true probabilities are known."""
    funnelrank.simulate(rows=rows, out=out, scenario=scenario, seed=seed, days=days)
    printing.as_line(f"Wrote {rows:,} rows to {out}")
