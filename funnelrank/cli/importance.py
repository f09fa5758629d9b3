"""The command that says which features matter."""

from collections.abc import Mapping
from typing import Any

import typer
from rich.filesize import decimal

import funnelrank
from funnelrank.cli import printing
from funnelrank.cli.arguments import Data, Json, Placement, RunOrBundle
from funnelrank.cli.usage import command

app = typer.Typer()


@command(app, "importance runs/shop logs/test")
def importance(
    model: RunOrBundle,
    data: Data,
    overrides: Placement = None,
    json: Json = False,
) -> None:
    """Measure how much each feature matters to each task.

    It shuffles one feature at a time across a sample of the rows, and prints how much worse each metric gets. Use rows
    that the model did not train on. A run stores the result for `report`.
    """
    result = funnelrank.importance(model, data, overrides or ())
    (printing.as_json if json else _as_importance)(result)


def _as_importance(result: Mapping[str, Any]) -> None:
    features = result["features"]
    printing.as_line(
        f"{result['rows']:,} rows. Each figure is how much worse the metric gets when the feature is shuffled, "
        "± its 95% interval."
    )
    for task, metrics in next(iter(features.values()))["tasks"].items():
        losses = {name: list(each["tasks"][task].values()) for name, each in features.items()}
        names = sorted(losses, key=lambda name: [-each["loss"] for each in losses[name]])
        lines = [[name, _table(name, features[name]), *map(_loss, losses[name])] for name in names]
        values = ", ".join(f"{key} {printing.cell(each['value'])}" for key, each in metrics.items())
        printing.as_line(f"\n{task}: {values or 'no row has a label for this task'}")
        printing.as_table(["feature", "table", *metrics], lines)


def _table(name: str, feature: Mapping[str, Any]) -> str:
    if not feature["table"]:
        return ""
    return decimal(feature["table_bytes"]) + ("" if feature["table"] == name else f" of {feature['table']}")


def _loss(metric: Mapping[str, Any]) -> str:
    reach = metric["interval"] and metric["interval"][1] - metric["loss"]
    return printing.cell(metric["loss"]) + ("" if reach is None else f" ± {printing.cell(reach)}")
