"""The command that makes a log."""

import shlex
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import funnelrank
from funnelrank.cli.arguments import Json
from funnelrank.cli.printing import as_json, as_line, as_table, cell
from funnelrank.cli.usage import command

app = typer.Typer()


@command(app, "prepare recipe.yaml out=logs")
def prepare(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="The recipe file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Overrides a key of the recipe, such as `split.test=0.2`."),
    ] = None,
    json: Json = False,
) -> None:
    """Build a training log from raw CSV, JSON or Parquet tables.

    It joins the tables, turns later outcomes into labels, builds histories, and splits the rows by time. It writes
    `train`, `valid` and `test` under the recipe's `out`, and prints the `init` command to run next. It needs the
    `prepare` extra.
    """
    with _stopping_on_a_signal():
        result = funnelrank.prepare(recipe, overrides or ())
    (as_json if json else _as_log)(result)


@contextmanager
def _stopping_on_a_signal() -> Iterator[None]:
    """Stops with an exception, so that temporary files are removed. Inside a query, DuckDB raises another instead."""
    stops: list[Exception] = []

    def stop(*_: object) -> None:
        stops.append(funnelrank.Stopped("Stopped by a signal. Run the command again."))
        raise stops[0]

    earlier = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    except Exception:
        if stops:
            raise stops[0] from None
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _as_log(result: Mapping[str, Any]) -> None:
    for join in result["joins"]:
        renamed = "".join(f' Its column "{old}" was renamed to "{new}".' for old, new in join["renamed"].items())
        as_line(f"{join['table']}: {join['unmatched']:.2%} of the events have no match.{renamed}")
    for name, outcome in result["outcomes"].items():
        as_line(
            f"{name}: {outcome['credited']:,} of {outcome['rows']:,} are credited to an event. If an event's window "
            f"ends after {outcome['until']}, it counts as open and its label is null."
        )
    if result["joins"] or result["outcomes"]:
        as_line("")
    lines = [
        [
            *(name, part["first"] or "", part["last"] or "", cell(part["rows"])),
            *(cell(each[key]) for each in part["outcomes"].values() for key in ("rate", "open")),
        ]
        for name, part in result["parts"].items()
    ]
    outcomes = [heading for name in result["outcomes"] for heading in (name, f"{name} open")]
    as_table(["", "first", "last", "rows", *outcomes], lines, names=3)
    command = ["funnelrank", "init", f"{result['out'].rstrip('/')}/train", "--label", *(result["labels"] or ["COLUMN"])]
    as_line(f"\nNext, draft a job:\n{shlex.join(command)} > job.yaml")
