"""A comparison as a table, and as a gate."""

from collections.abc import Mapping
from typing import Any

from funnelrank.cli.metrics import each_slice
from funnelrank.cli.printing import as_line, as_table, cell
from funnelrank.errors import Error, UserError, listing


def as_comparison(result: Mapping[str, Any]) -> None:
    """For the score, it shows only the metrics that the verdict is based on."""
    units = f"resampled by {result['group']}" if result["group"] else "resampled by row"
    as_line(f"{result['rows']:,} rows, {units}. The verdicts are based on the metrics that have a margin.")
    as_line("Both models are measured as they are served: after any calibration, and with bias features fixed.")
    for part in each_slice(result):
        scores = {f"score for {name}": each for name, each in part.get("score", {}).items() if each["verdict"]}
        lines = [
            [name, key, cell(each["old"]), cell(each["new"]), *_change(each)]
            for name, task in [*scores.items(), *part["tasks"].items()]
            for key, each in task.items()
            if isinstance(each, dict) and each["new"] is not None and (each["decides"] or name not in scores)
        ]
        as_table(["task", "metric", "old", "new", "difference", "95% interval", "margin", ""], lines)
        verdicts = (f"{name}: {each['verdict'] or 'too few rows'}" for name, each in (scores | part["tasks"]).items())
        as_line("; ".join(verdicts) + (". One task gains while another loses (a seesaw)." if part["seesaw"] else "."))


def as_reasons(result: Mapping[str, Any]) -> None:
    for reason in result["reasons"]:
        as_line(f"NEW would fail the gate: {reason}")


def _change(change: Mapping[str, Any]) -> list[str]:
    interval = " to ".join(map(_signed, change["interval"])) if change["interval"] else "null"
    judged = [cell(change["margin"]), change["verdict"].replace("same", "")] if change["decides"] else ["", ""]
    return [_signed(change["difference"]), interval, *judged]


def _signed(value: float | None) -> str:
    return "null" if value is None else f"{value:+,.0f}" if abs(value) >= 1000 else f"{value:+.4f}"


def require_passed(result: Mapping[str, Any]) -> None:
    if result["reasons"]:
        raise Error("\n  ".join(["--gate: NEW is rejected.", *result["reasons"]]))
    if not result["passed"]:
        unknown = listing(name for name, task in result["tasks"].items() if not task["verdict"])
        raise UserError(f"--gate: DATA has too few rows or groups to judge {unknown}. Use more data.")
