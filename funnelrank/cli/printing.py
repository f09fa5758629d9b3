"""Results, on stdout. Under torchrun, only the first process prints."""

import json
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from funnelrank.launch import is_follower

_NEVER_WRAP = 10_000


def as_line(line: str) -> None:
    if not is_follower():
        print(line)


def as_json(result: Mapping[str, Any]) -> None:
    as_line(json.dumps(result, indent=2, allow_nan=False))


def as_table(headings: list[str], lines: list[list[str]], names: int = 1) -> None:
    """The first few columns hold `names`, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if at >= names else "left")
    for line in lines:
        table.add_row(*map(Text, line))
    Console(width=_NEVER_WRAP, quiet=is_follower()).print(table)


def cell(value: float | None) -> str:
    if value is None:
        return "null"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4f}"
