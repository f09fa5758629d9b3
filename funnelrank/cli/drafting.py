"""The commands that come before training."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

import funnelrank
from funnelrank.cli import printing
from funnelrank.cli.arguments import Data, JobFile, Json, Overrides
from funnelrank.cli.printing import as_line, as_table, cell
from funnelrank.job.load import load_job

app = typer.Typer()


@app.command()
def init(
    data: Data,
    label: Annotated[
        list[str],
        typer.Option(metavar="COLUMN...", help="The outcomes: each COLUMN, COLUMN=VALUE or 'COLUMN>=NUMBER'."),
    ],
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
    (printing.as_json if json else _as_check)(result)
    if any(finding["level"] == "error" for finding in result["findings"]):
        raise typer.Exit(funnelrank.UserError.exit_code)


_FUNNEL = ("rows", "events", "mean", "orphans")


def _as_check(result: Mapping[str, Any]) -> None:
    for name, data in result["data"].items():
        sampled = f", {data['sampled']:,} sampled" if "sampled" in data else ""
        as_line(f"data.{name}: {data['rows']:,} rows in {data['files']:,} file(s){sampled}")
    if result["funnel"]:
        tasks = result["funnel"].items()
        lines = [[name, counts["given"] or "", *(cell(counts[key]) for key in _FUNNEL)] for name, counts in tasks]
        as_line("")
        as_table(["task", "given", *_FUNNEL], lines, names=2)
    for finding in result["findings"]:
        as_line(f"\n{finding['level']}: {finding['message']}")
    if not result["findings"]:
        as_line("\nNo faults found.")
    if speed := result.get("speed"):
        as_line(
            f"\nWith no model, a worker reads {speed['rows_per_second']:,.0f} rows a second on {speed['threads']} "
            "thread(s). If each worker trains at about that rate, the data is the limit: raise data.threads, or add "
            "cores. If it trains at far less, the model is."
        )
