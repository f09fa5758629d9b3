"""Decides whether a period is fit for a task, from its summary and those of the periods before it.

What is usual is a median of recent periods, good or bad, so no verdict depends on an earlier verdict.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Literal, NamedTuple

from funnelrank.releases.periods import pace_of, shifted
from funnelrank.releases.summary import PeriodSummary

_VOLUME_FACTOR = 3.0
_RATE_FACTOR = 1.5
_MORE_MISSING = 0.25  # as a share of the rows
_FEWER_LABELS = 0.1
# A difference must also be this many times the spread of the recent periods, and the sampling noise.
_SPREADS = 4.0
_STANDARD_ERRORS = 5.0
_DEVIATION_OF_A_MAD = 1.4826
Check = Callable[[PeriodSummary, Sequence[PeriodSummary]], str | None]
"""Says how a period differs from some others, if it is far from them."""


class Fault(NamedTuple):
    kind: Literal["broken", "open", "volume"]
    """`open` labels are not known yet. A period whose `volume` alone is odd is not learnt, but can judge a model."""
    reason: str


def find_fault(summaries: Mapping[str, PeriodSummary], period: str, chain: Sequence[str]) -> Fault | None:
    """Returns the period's worst fault for the last task of a chain. `summaries` is in order, and has the period."""
    if summaries[period].error:
        return Fault("broken", str(summaries[period].error))
    readable = {name: summary for name, summary in summaries.items() if not summary.error}
    return next(_faults(readable, period, chain), None)


def _faults(summaries: Mapping[str, PeriodSummary], period: str, chain: Sequence[str]) -> Iterator[Fault]:
    for check in (_more_missing, _other_types):
        reason = _departure(check, summaries, period, is_seasonal=False)
        if reason:
            yield Fault("broken", reason)
    for task in chain:
        yield from _label_faults(summaries, period, task)
    reason = _departure(_other_volume, summaries, period, is_seasonal=True)
    if reason:
        yield Fault("volume", reason)


def _label_faults(summaries: Mapping[str, PeriodSummary], period: str, task: str) -> Iterator[Fault]:
    facts = summaries[period].tasks[task]
    if facts.error:
        yield Fault("broken", facts.error)
    if not facts.reached:
        return
    if not facts.labelled:
        yield Fault("open", f"{task} has no labels.")
    # A period with no events never says what is usual, however many there are in a row.
    with_events = {name: summary for name, summary in summaries.items() if summary.tasks[task].mean}
    compared = dict(sorted((with_events | {period: summaries[period]}).items()))
    reason = _departure(partial(_fewer_labels, task), compared, period, is_seasonal=False)
    if reason:
        yield Fault("open", reason)
    if facts.mean:
        reason = _departure(partial(_other_rate, task), compared, period, is_seasonal=True)
    elif with_events:
        earlier = [summary for name, summary in with_events.items() if name < period]
        reason = _other_rate(
            task, summaries[period], (earlier or list(with_events.values()))[-pace_of(period).recent :]
        )
    else:
        yield Fault("open", f"{task} has had no events so far.")
    if reason:
        yield Fault("broken", reason)


def _departure(check: Check, summaries: Mapping[str, PeriodSummary], period: str, is_seasonal: bool) -> str | None:
    """Returns how the period is far from the recent ones, unless the change has lasted, or comes with the season."""
    pace = pace_of(period)
    summary = summaries[period]
    recent = [earlier for name, earlier in summaries.items() if name < period][-pace.recent :]
    reason = check(summary, recent) if len(recent) >= pace.fewest_recent else None
    if not reason:
        return None
    has_lasted = not any(check(summary, [earlier]) for earlier in recent[1 - pace.lasting :])
    last_season = summaries.get(shifted(period, -pace.season)) if is_seasonal else None
    recurs = last_season is not None and not check(summary, [last_season])
    return None if has_lasted or recurs else reason


def _other_volume(summary: PeriodSummary, others: Sequence[PeriodSummary]) -> str | None:
    volumes = [other.rows for other in others]
    usual = median(volumes)
    if _is_another_level(summary.rows, volumes, _VOLUME_FACTOR, expected_count=usual):
        return f"it has {summary.rows:,} rows, and {usual:,.0f} are usual."
    return None


def _other_rate(task: str, summary: PeriodSummary, others: Sequence[PeriodSummary]) -> str | None:
    facts = summary.tasks[task]
    means = [other.tasks[task].mean for other in others]
    usual = median(means)
    variance = median(other.tasks[task].variance for other in others)
    expected_count = facts.labelled * usual**2 / variance if variance else facts.labelled
    if _is_another_level(facts.mean, means, _RATE_FACTOR, expected_count):
        return f"{task}'s mean label is {facts.mean:.3g}, and {usual:.3g} is usual."
    return None


def _fewer_labels(task: str, summary: PeriodSummary, others: Sequence[PeriodSummary]) -> str | None:
    def null_share(of: PeriodSummary) -> float:
        return 1 - of.tasks[task].labelled / max(of.tasks[task].reached, 1)

    shares = [null_share(other) for other in others]
    if _is_higher_share(null_share(summary), shares, _FEWER_LABELS, summary.tasks[task].reached):
        return f"{task} has no label on {null_share(summary):.0%} of its rows, and {median(shares):.0%} is usual."
    return None


def _more_missing(summary: PeriodSummary, others: Sequence[PeriodSummary]) -> str | None:
    """Describes the first feature that is missing far more often. One that begins to be filled spoils nothing."""
    vanished = {column for other in others for column in other.features} - set(summary.features)
    for column in sorted(vanished.union(summary.missing)):
        share = summary.missing_share(column)
        shares = [other.missing_share(column) for other in others]
        if _is_higher_share(share, shares, _MORE_MISSING, summary.sampled):
            return f'"{column}" is missing on {share:.0%} of its rows, and {median(shares):.0%} is usual.'
    return None


def _other_types(summary: PeriodSummary, others: Sequence[PeriodSummary]) -> str | None:
    changed = {column for other in others for column in set(other.text).symmetric_difference(summary.text)}
    for column in sorted(changed):
        is_text = column in summary.text
        agreements = [(column in other.text) == is_text for other in others if other.missing_share(column) < 1]
        if summary.missing_share(column) < 1 and sum(agreements) < len(agreements) / 2:
            return f'"{column}" holds {"text, and used not to" if is_text else "no text, as it used to"}.'
    return None


def _is_another_level(value: float, others: Sequence[float], factor: float, expected_count: float) -> bool:
    """Returns whether the value is far from some positive ones. It is as noisy as a count of `expected_count`."""
    ratio = value / median(others)
    tolerance = max(math.log(factor), _SPREADS * _spread([math.log(other) for other in others]))
    is_far = not ratio or abs(math.log(ratio)) > tolerance
    # The root of a count has a standard error of a half, even near zero.
    standard_errors = 2 * math.sqrt(expected_count) * abs(math.sqrt(ratio) - 1)
    return is_far and standard_errors > _STANDARD_ERRORS


def _is_higher_share(share: float, others: Sequence[float], least_rise: float, rows: int) -> bool:
    noise = 0.5 / math.sqrt(rows)
    return share - median(others) > max(least_rise, _SPREADS * _spread(others), _STANDARD_ERRORS * noise)


def _spread(values: Sequence[float]) -> float:
    """Estimates the values' standard deviation, in a way that ignores a few wild ones."""
    middle = median(values)
    return _DEVIATION_OF_A_MAD * median(abs(value - middle) for value in values)
