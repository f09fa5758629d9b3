"""Gathers the commands, in the order of the help."""

from importlib import metadata
from typing import Annotated

import typer

from funnelrank.cli import cycling, drafting, importance, measuring, preparing, releasing, training, tuning

app = typer.Typer(
    help="Train one ranking model for several tasks from Parquet logs, and serve it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for subject in (preparing, drafting, training, tuning, measuring, importance, releasing, cycling):
    app.add_typer(subject.app)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"funnelrank {metadata.version('funnelrank')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
