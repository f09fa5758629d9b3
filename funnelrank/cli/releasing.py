"""The commands that put a model to use."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import typer

import funnelrank
from funnelrank.cli import printing
from funnelrank.cli.arguments import Data, Json, Placement, Run
from funnelrank.cli.printing import as_line, as_table, cell

app = typer.Typer()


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
    (printing.as_json if json else _as_export)(result)


def _as_export(result: Mapping[str, Any]) -> None:
    as_line(
        f"Wrote step {result['step']:,} in {result['bytes'] / 2**20:,.1f} MiB, with {result['tables']} tables. "
        f"It gives {', '.join(result['columns'])}.\n"
        f"Its dense model differs from the run's by at most {result['largest_difference']:.1e}."
    )
    if result["auc"]:
        lines = [
            [name, cell(run), cell(bundle), "null" if run is None else f"{bundle - run:+.6f}"]
            for name, (run, bundle) in ((name, each.values()) for name, each in result["auc"].items())
        ]
        as_table(["", "run", "bundle", "change"], lines)
