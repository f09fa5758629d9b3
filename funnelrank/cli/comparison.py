"""A comparison as a table, and as a gate."""

from collections.abc import Mapping
from typing import Any

from funnelrank.cli.metrics import each_slice
from funnelrank.cli.printing import as_line, as_table, cell
from funnelrank.errors import Error, UserError, listing


def as_comparison(result: Mapping[str, Any]) -> None:
    units = f"resampled by {result['group']}" if result["group"] else "resampled by row"
    as_line(f"{result['rows']:,} rows, {units}; margin {100 * result['margin']:g}% of the old value.")
    for part in each_slice(result):
        lines = [
            [name, key, cell(each["old"]), cell(each["new"]), *_change(each)]
            for name, task in part["tasks"].items()
            for key, each in task.items()
            if isinstance(each, dict) and each["new"] is not None
        ]
        as_table(["task", "metric", "old", "new", "difference", "95% interval", ""], lines)
        verdicts = (f"{name}: {task['verdict'] or 'too few rows'}" for name, task in part["tasks"].items())
        as_line("; ".join(verdicts) + (". A seesaw: one task gains and another loses." if part["seesaw"] else "."))


def _change(change: Mapping[str, Any]) -> list[str]:
    interval = " to ".join(map(_signed, change["interval"])) if change["interval"] else "null"
    return [_signed(change["difference"]), interval, "" if change["verdict"] in (None, "same") else change["verdict"]]


def _signed(value: float | None) -> str:
    return "null" if value is None else f"{value:+,.0f}" if abs(value) >= 1000 else f"{value:+.4f}"


def require_passed(result: Mapping[str, Any]) -> None:
    verdicts = {name: task["verdict"] for name, task in result["tasks"].items()}
    if worse := [name for name, verdict in verdicts.items() if verdict == "worse"]:
        raise Error(f"--gate: NEW is worse than OLD on {listing(worse)}.")
    if not result["passed"]:
        unknown = listing(name for name, verdict in verdicts.items() if not verdict)
        raise UserError(f"--gate: DATA has too few rows or groups to judge {unknown}. Give more.")
