"""Where a chart's lines, ticks and bars go."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Point = Sequence[float]
# The plotting area, within the template's view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 328, 10, 180
_MOST_POINTS = 200


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    start: float
    stop: float

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.stop - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """About five round values, each with its place."""
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.place(count * step), _short(count * step)) for count in counts]


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]
    diagonal: bool


@dataclass(frozen=True)
class Bars:
    title: str
    values: Mapping[str, float]
    unit: str = ""

    @property
    def rows(self) -> list[tuple[str, str, float]]:
        """Each name, its value as text, and its share of the sum in percent."""
        total = sum(self.values.values()) or 1
        return [(name, f"{value:,.2f}{self.unit}", 100 * value / total) for name, value in self.values.items()]


@dataclass(frozen=True)
class Ranking:
    """Bars that are measured against the longest."""

    title: str
    entries: list[tuple[str, str, float]]
    """Each name, its text and its value."""

    @property
    def rows(self) -> list[tuple[str, str, float]]:
        longest = max(value for *_, value in self.entries)
        return [(name, text, 100 * value / longest if value > 0 else 0) for name, text, value in self.entries]


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    cells: list[list[str]]
    """Each row is a name, and then numbers."""


def table(title: str, lines: Mapping[str, Mapping[str, float | None]]) -> Table:
    """A column that has no value is left out."""
    keys = list(dict.fromkeys(key for line in lines.values() for key, value in line.items() if value is not None))

    def text(value: float | None) -> str:
        return "" if value is None else f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4f}"

    return Table(title, ["", *keys], [[name, *(text(line.get(key)) for key in keys)] for name, line in lines.items()])


def chart(title: str, x: str, y: str, series: Mapping[str, Iterable[Point]], *, diagonal: bool = False) -> list[Chart]:
    """The chart, in a list that is empty when there is nothing to draw. A point with no value is left out."""
    known = {name: [point for point in points if point[1] is not None] for name, points in series.items()}
    if not (lines := {name: _thinned(np.array(points, float)) for name, points in known.items() if points}):
        return []
    every = np.concatenate(list(lines.values()))
    across = Axis(x, *_range(every if diagonal else every[:, 0]), _LEFT, _RIGHT)
    up = Axis(y, *_range(every if diagonal else every[:, 1]), _BOTTOM, _TOP)
    placed = {name: [(across.place(a), up.place(b)) for a, b in points.tolist()] for name, points in lines.items()}
    return [Chart(title, across, up, placed, diagonal)]


def _thinned(points: np.ndarray) -> np.ndarray:
    """The means of runs of points, so that a long run's page stays small."""
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([run.mean(axis=0) for run in np.array_split(points, _MOST_POINTS)])


def _range(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    is_flat = high - low <= 1e-4 * abs(high)
    margin = (abs(high) / 10 or 1) if is_flat else (high - low) / 50
    return low - margin, high + margin


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"
