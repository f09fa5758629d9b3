"""The commands that release a model for each period."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

import funnelrank
from funnelrank.cli.arguments import AllowColumn, JobFile, Json, Overrides
from funnelrank.cli.printing import print_line, print_result
from funnelrank.cli.usage import command
from funnelrank.errors import listing

app = typer.Typer()
AllowDrop = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="An output column or a task that may be dropped. Repeat it for several."),
]


@command(app, "cycle job.yaml logs/shop --out releases")
def cycle(
    job: JobFile,
    logs: Annotated[
        str,
        typer.Argument(
            metavar="LOGS",
            help="A folder or a table with a partition for each day or hour, or a recipe, which is prepared first.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or that of this cycle.")],
    overrides: Overrides = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="PERIOD",
            help="Ignore the periods before this one, such as `2026-05-01` or `2026-05-01T07`. DIR remembers it.",
        ),
    ] = None,
    allow_column: AllowColumn = None,
    allow_drop: AllowDrop = None,
    json: Json = False,
) -> None:
    """Train, judge and release a model for each new day or hour.

    Each model starts from the last good one, and goes to `DIR/current` if it passes the gate on later rows. Bad days
    are set aside, and a refusal is no error. You can kill the command at any moment, and run it again.
    """
    result = funnelrank.cycle(
        job, logs, overrides or (), out=out, since=since, allow_column=allow_column or (), allow_drop=allow_drop or ()
    )
    print_result(result, _print_cycle, as_json=json)


def _print_cycle(result: Mapping[str, Any]) -> None:
    from funnelrank.releases.state import Decision  # `--help` need not wait for Arrow

    for document in result["decisions"]:
        decision = Decision.model_validate({key: value for key, value in document.items() if key != "passed"})
        print_line(f"{decision.period} {decision.status.replace('_', ' ')}")
        for line in decision.explanation():
            print_line(f"  {line}")
    served = f"Serving the model of {result['served']}." if result["served"] else "No model has been released yet."
    print_line(f"{served} Still to be decided: {listing(result['undecided']) or 'nothing'}.")


@command(app, "rollback releases")
def rollback(
    out: Annotated[str, typer.Argument(metavar="DIR", help="The `--out` of a cycle.")],
    allow_column: AllowColumn = None,
    allow_drop: AllowDrop = None,
    json: Json = False,
) -> None:
    """Return a cycle to the release before the served one.

    Later models start from that release, and leave out the rows that the withdrawn model learnt.
    """
    result = funnelrank.rollback(out, allow_column=allow_column or (), allow_drop=allow_drop or ())
    print_result(result, _print_rollback, as_json=json)


def _print_rollback(result: Mapping[str, Any]) -> None:
    print_line(f"Serving the model of {result['served']}, in place of that of {result['withdrawn']}.")
