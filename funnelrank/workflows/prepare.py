"""`prepare`."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from funnelrank.errors import UserError
from funnelrank.job.load import JobLike, load
from funnelrank.preparation.recipe import Recipe


def prepare(recipe: JobLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Turns raw tables into a log, under the recipe's `out`: `train`, `valid` and `test`, by day.

    `recipe` is a recipe's path, or its contents as a mapping. Each override is `dotted.key=value`. Returns
    `{"out", "parts": {part: {"rows", "first", "last", "outcomes": {name: {"rate", "open"}}}},
    "joins": [{"table", "unmatched", "renamed"}], "outcomes": {name: {"rows", "credited", "until"}}, "labels"}`.
    """
    loaded = load(Recipe, recipe, overrides)
    if not find_spec("duckdb"):
        raise UserError("prepare needs DuckDB. Install it: pip install 'duckdb>=2'")
    from funnelrank.preparation.steps import follow

    return follow(loaded)
