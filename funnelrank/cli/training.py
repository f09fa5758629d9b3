"""The commands that train, or size a run."""

from typing import Annotated

import typer

import funnelrank
from funnelrank.cli import printing
from funnelrank.cli.arguments import JobFile, Json, Overrides
from funnelrank.cli.capacity import as_plan
from funnelrank.job.load import load_job

app = typer.Typer()


@app.command()
def train(job: JobFile, overrides: Overrides = None) -> None:
    """Train. Run again, it goes on from the last whole checkpoint."""
    load_job(job, overrides or ())  # a mistake in it need not wait for Arrow to load
    printing.as_json(funnelrank.train(job, overrides or ()))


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
def simulate(
    rows: Annotated[int, typer.Option(metavar="N", help="How many rows.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    scenario: Annotated[str, typer.Option(help="shop, feed, sales or search.")] = "shop",
    seed: Annotated[int, typer.Option(help="Draws other rows from the same world.")] = 0,
    days: Annotated[int | None, typer.Option(metavar="N", help="Write a partition for each day.")] = None,
) -> None:
    """Write a funnel log whose true probabilities are known."""
    funnelrank.simulate(rows=rows, out=out, scenario=scenario, seed=seed, days=days)
    printing.as_line(f"Wrote {rows:,} rows to {out}")
