"""Finds how finely a column tells the time, so that two columns are compared at the coarser one's precision."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from funnelrank.recipe.database import Database, SqlTable
from funnelrank.recipe.sections import Files
from funnelrank.recipe.values import MICROSECOND

# These units are in microseconds.
_SECOND = 10**6
_MINUTE = 60 * _SECOND
_DAY = 86_400 * _SECOND
_DECIMAL_UNITS = [10**digits for digits in range(7)]
# A few round times may be chance, but this many different ones are not.
_ENOUGH_TIMES = 20
_ENOUGH_WHOLE_SECONDS = 5
_NEARLY_ALL = 0.99
_EPOCH = datetime.fromtimestamp(0, UTC)
_YEAR_9000 = 7030 * 365 * _DAY  # a time near the last that Python has cannot change its zone


@dataclass(frozen=True)
class Precision:
    """Says that times are rounded down to a whole `unit` on the clock of `zone`."""

    unit: timedelta = MICROSECOND
    zone: str | None = None

    def latest(self, time: str) -> str:
        """Returns SQL for the last instant that rounds to the same value as `time`. It may use `$zone`."""
        unit = self.unit // MICROSECOND
        if unit == 1:
            return time
        local = local_clock(time, self.zone)
        rest = f"to_microseconds({unit - 1} - (epoch_us({local}) % {unit} + {unit}) % {unit})"
        # A local day may have 23 or 25 hours.
        if self.zone and unit == _DAY:
            return f"timezone($zone, {local} + {rest})::TIMESTAMP"
        return f"({time} + {rest})"

    def last_instant(self, time: int) -> int:
        """Returns what `latest` does, for one time in microseconds since 1970."""
        unit = self.unit // MICROSECOND
        if not self.zone or not 0 <= time < _YEAR_9000:
            return time + unit - 1 - time % unit
        local = (_EPOCH + time * MICROSECOND).astimezone(ZoneInfo(self.zone))
        rest = unit - 1 - (local.replace(tzinfo=UTC) - _EPOCH) // MICROSECOND % unit
        return (local + rest * MICROSECOND - _EPOCH) // MICROSECOND if unit == _DAY else time + rest


def coarser(first: Precision, second: Precision) -> Precision:
    return max(first, second, key=lambda precision: precision.unit)


def local_clock(time: str, zone: str | None) -> str:
    """Returns SQL for a UTC time as the clocks of `zone` show it. It may use `$zone`."""
    return f"timezone($zone, ({time})::TIMESTAMPTZ)" if zone else f"({time})"


def precision_of(db: Database, table: SqlTable, time: str, files: Files, is_outcome: bool) -> Precision:
    """Returns the precision of the column `time`, which is that of its coarsest file.

    In a small table only fractions of a second count as lost. For an outcome, so do the seconds and the time of day,
    since one that seems to come just before its event bears that out.
    """
    if files.precision:
        return Precision(files.precision, files.zone)
    # A time's roundness is the largest divisor of a day that it is a multiple of. The file None is the whole table.
    rows_by_roundness: dict[int | None, Counter[int]] = defaultdict(Counter)
    distinct_times: Counter[int | None] = Counter()
    groups = db.rows(
        f"SELECT file, gcd(epoch_us({local_clock(time, files.zone)}), {_DAY}) AS roundness, count(*), "
        f"approx_count_distinct({time}) FROM {table.sql} WHERE {time} IS NOT NULL "
        "GROUP BY GROUPING SETS ((file, roundness), (roundness))",
        zone=files.zone,
    )
    for file, roundness, count, distinct in groups:
        rows_by_roundness[file][roundness] = count
        distinct_times[file] += distinct
    whole_table = rows_by_roundness[None]
    candidates = list(_DECIMAL_UNITS)
    if is_outcome:
        candidates.append(_MINUTE)
    if is_outcome or whole_table.total() >= _ENOUGH_TIMES:
        candidates.append(_DAY)
    units = [_largest_unit(whole_table, candidates)] if whole_table else [1]
    for file, counts in rows_by_roundness.items():
        if distinct_times[file] >= _ENOUGH_TIMES:
            units.append(_largest_unit(counts, [*counts, *_DECIMAL_UNITS, _MINUTE]))
    if is_outcome and _some_lack_fractions(whole_table):
        units.append(_SECOND)
    return Precision(max(units) * MICROSECOND, files.zone)


def _some_lack_fractions(counts: Counter[int]) -> bool:
    """Tells whether more times are whole seconds than chance explains.

    One app may log whole seconds beside another that logs fractions. By chance, .0 is one of ten round tenths.
    """
    whole = sum(count for roundness, count in counts.items() if roundness % _SECOND == 0)
    tenths = sum(count for roundness, count in counts.items() if roundness % (_SECOND // 10) == 0)
    return whole >= _ENOUGH_WHOLE_SECONDS and 2 * whole > tenths


def _largest_unit(counts: Counter[int], units: list[int]) -> int:
    """Returns the largest of the units that nearly all the times are multiples of."""
    enough = _NEARLY_ALL * counts.total()
    for unit in sorted(units, reverse=True):
        if sum(count for roundness, count in counts.items() if roundness % unit == 0) >= enough:
            return unit
    return 1
