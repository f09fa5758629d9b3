"""The commands that put a model to use."""

from collections.abc import Mapping
from json import dumps
from typing import Annotated, Any, Literal

import typer

import funnelrank
from funnelrank.cli import printing
from funnelrank.cli.arguments import Data, Json, Placement, Run
from funnelrank.cli.printing import as_line, as_table, cell

app = typer.Typer()
Bundle = Annotated[str, typer.Argument(metavar="BUNDLE", help="What export wrote, on a disk or at s3://.")]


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


@app.command()
def describe(bundle: Bundle, json: Json = False) -> None:
    """Show where a bundle came from, the columns that it reads, and those that it returns."""
    (printing.as_json if json else _as_description)(funnelrank.describe(bundle))


def _as_description(result: Mapping[str, Any]) -> None:
    for key, value in result["bundle"].items():
        text = "not recorded" if value is None else dumps(value, ensure_ascii=False) if key == "data" else value
        as_line(f"{key:<9}{text}")
    as_line("")
    lines = [
        [name, _type_of(each), "required" if each["required"] else "optional"]
        for name, each in result["inputs"].items()
    ]
    as_table(["reads", "type", ""], lines, names=3)
    as_line(f"\nIt returns {', '.join(result['outputs'])}.")


def _type_of(column: Mapping[str, Any]) -> str:
    if column["length"]:
        return f"list of {column['length']} numbers"
    return f"list of {column['type']}" if column["list"] else str(column["type"])


@app.command()
def serve(
    bundle: Bundle,
    host: Annotated[str, typer.Option(metavar="H", help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", help="0 takes any free one.")] = 8080,
    workers: Annotated[int, typer.Option(metavar="N", help="Processes that score, each on one core.")] = 1,
    token_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Holds the token. Default: the variable FUNNELRANK_TOKEN.")
    ] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Let anyone call the server.")] = False,
    poll: Annotated[float, typer.Option(metavar="SECONDS", help="How often to look for a new bundle.")] = 2.0,
    wait: Annotated[bool, typer.Option("--wait", help="Start, not ready, if there is no good bundle yet.")] = False,
) -> None:
    """Score requests over HTTP, and take up each new export without a restart."""
    funnelrank.serve(
        bundle, host=host, port=port, workers=workers, token_file=token_file, no_token=no_token, poll=poll, wait=wait
    )
