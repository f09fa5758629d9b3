"""Defines the `cycle` section."""

from typing import Annotated, Literal

from pydantic import Field

from funnelrank.job.durations import Duration
from funnelrank.job.section import Name, Section


class Cycle(Section):
    windows: dict[Name, Duration] = Field(default_factory=dict)
    """How long each task's label takes to become final, such as `{order: 7d}`. A task also waits for its parents.
    Default: the outcome's `within` for a log that `prepare` wrote, and otherwise no time."""
    period: Literal["day", "hour"] | None = None
    """How often a model is made. Default: `hour` if the log has hourly partitions, and otherwise `day`."""
    keep: Annotated[int, Field(ge=2, le=1000)] = 3
    """The number of releases whose runs and bundles are kept, the served one included. `rollback` can reach these."""
    tables: Literal["float32", "float16", "int8"] = "float32"
    """The precision of the bundles' embedding tables."""
