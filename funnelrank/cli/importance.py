"""The command that says which features matter."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.filesize import decimal

import funnelrank
from funnelrank.cli import printing
from funnelrank.cli.arguments import Data, Json, Placement

app = typer.Typer()


@app.command()
def importance(
    model: Annotated[str, typer.Argument(metavar="RUN|BUNDLE", help="A trained job's run.dir, or a bundle.")],
    data: Data,
    overrides: Placement = None,
    json: Json = False,
) -> None:
    """Print what each task loses when each feature is permuted."""
    result = funnelrank.importance(model, data, overrides or ())
    (printing.as_json if json else _as_importance)(result)


def _as_importance(result: Mapping[str, Any]) -> None:
    features = result["features"]
    printing.as_line(f"{result['rows']:,} rows. What each metric loses without the feature, ± its 95% interval.")
    for task, metrics in next(iter(features.values()))["tasks"].items():
        losses = {name: list(each["tasks"][task].values()) for name, each in features.items()}
        names = sorted(losses, key=lambda name: [-each["loss"] for each in losses[name]])
        lines = [[name, _table(name, features[name]), *map(_loss, losses[name])] for name in names]
        values = ", ".join(f"{key} {printing.cell(each['value'])}" for key, each in metrics.items())
        printing.as_line(f"\n{task}: {values or 'no row counts'}")
        printing.as_table(["feature", "table", *metrics], lines)


def _table(name: str, feature: Mapping[str, Any]) -> str:
    if not feature["table"]:
        return ""
    return decimal(feature["table_bytes"]) + ("" if feature["table"] == name else f" of {feature['table']}")


def _loss(metric: Mapping[str, Any]) -> str:
    reach = metric["interval"] and metric["interval"][1] - metric["loss"]
    return printing.cell(metric["loss"]) + ("" if reach is None else f" ± {printing.cell(reach)}")
