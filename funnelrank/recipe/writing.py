"""Writes the log's rows to a file for each part and day, and describes each file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from funnelrank.parquet.roles import ColumnRole, with_definitions, with_roles
from funnelrank.parquet.writer import ROWS_IN_A_GROUP
from funnelrank.recipe.computed import ComputedColumns
from funnelrank.recipe.database import Database, SqlTable
from funnelrank.recipe.features.history import HistoryLists
from funnelrank.recipe.layout import PARTS, DayRows, LogLayout
from funnelrank.recipe.readings import Readings
from funnelrank.recipe.state.description import LogFile
from funnelrank.storage import locate

# Long histories get smaller row groups, so that a group holds at most this many of their items.
_ITEMS_IN_A_GROUP = 2**22


@dataclass(frozen=True)
class LogRows:
    """Holds all that the log's new rows are made from."""

    log: SqlTable
    """Sorted, and with `part`."""
    histories: Sequence[HistoryLists]
    computed: ComputedColumns
    roles: Mapping[str, ColumnRole]
    definitions: Mapping[str, Any]
    is_hourly: bool = False

    def schema(self, db: Database) -> pa.Schema:
        types = db.batches(f"SELECT {self._selected} FROM {self.log.sql} LIMIT 0").schema.types
        fields = [(column.name, data_type) for column, data_type in zip(self.log.columns, types, strict=True)]
        fields += [(history.name, pa.list_(history.items.type)) for history in self.histories]
        fields += [(name, pa.float32()) for name in self.computed.roles]
        schema = with_roles(pa.schema(fields), {**self.roles, **self.computed.roles})
        time = next((name for name, role in self.roles.items() if role.role == "time"), None)
        return with_definitions(schema, time, self.definitions) if time else schema

    @property
    def _selected(self) -> str:
        return ", ".join(column.sql for column in self.log.columns)

    def pieces(self, db: Database, readings: Sequence[Readings]) -> Iterator[DayRows]:
        """Yields the rows in order. A request's rows are adjacent, on the day that it began."""
        schema = self.schema(db)
        ends = "".join(f", {history.start}, {history.stop}" for history in self.histories)
        day = "coalesce(began::DATE, DATE '1970-01-01')"
        partition = f"part, {day} AS day, {'hour(began)' if self.is_hourly else 0} AS hour"
        query = f"SELECT {self._selected}{ends}, time, began, leader, {partition} FROM {self.log.sql}"
        items_in_a_row = sum(history.length for history in self.histories) or 1
        batches = db.batches(query, min(ROWS_IN_A_GROUP, _ITEMS_IN_A_GROUP // items_in_a_row))
        for rows in _split_by_partition(_whole_requests(batches) if self.computed.has_lists else batches):
            lists = [history.lists_for(rows) for history in self.histories]
            columns = [*rows.columns[: len(self.log.columns)], *lists, *self.computed.columns_for(rows, readings)]
            began = rows["began"][0].as_py(), rows["began"][-1].as_py()
            part = PARTS[rows["part"][0].as_py()]
            hour = rows["hour"][0].as_py() if self.is_hourly else None
            yield DayRows(part, rows["day"][0].as_py(), hour, began, pa.record_batch(columns, schema))


def _whole_requests(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches, with each one's last request moved to the next."""
    rest = None
    for batch in batches:
        rows = pa.concat_batches([rest, batch]) if rest else batch
        leaders = rows["leader"].to_numpy()
        cut = int(np.argmax(leaders == leaders[-1]))
        if cut:
            yield rows[:cut]
        rest = rows[cut:]
    if rest:
        yield rest


def _split_by_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches, cut wherever the part, the day or the hour changes."""
    for rows in batches:
        changes = np.diff(rows["part"].to_numpy()) | np.diff(rows["day"].cast(pa.int32()).to_numpy())
        changes = changes | np.diff(rows["hour"].to_numpy())
        cuts = [0, *(np.flatnonzero(changes) + 1), len(rows)]
        for start, stop in pairwise(cuts):
            yield rows[start:stop]


def write_pieces(pieces: Iterable[DayRows], layout: LogLayout, computed: Iterable[str], folder: Path) -> list[LogFile]:
    """Writes the pieces under `folder`, and returns their files. The `computed` columns seldom repeat a value."""
    files = []
    for (part, day, hour), of_a_file in groupby(pieces, _file_of):
        first = next(of_a_file)
        file = LogFile(part=part, day=day, hour=hour)
        schema = first.rows.schema
        plain = set(computed)
        with (
            locate(folder / file.path(layout.day_key)).writing() as draft,
            pq.ParquetWriter(draft, schema, use_dictionary=_leaves(schema, plain) if plain else True) as writer,
        ):
            for piece in chain([first], of_a_file):
                writer.write_batch(piece.rows)
                _count(file, piece, layout)
        files.append(file)
    return files


def _file_of(piece: DayRows) -> tuple[str, date, int | None]:
    return piece.part, piece.day, piece.hour


def _leaves(schema: pa.Schema, left_out: set[str]) -> list[str]:
    """Returns the Parquet paths of the columns of single values and of lists, apart from some."""
    names = [name for name in schema.names if name not in left_out]
    return [*names, *(f"{name}.list.element" for name in names)]


def _count(file: LogFile, piece: DayRows, layout: LogLayout) -> None:
    """Adds the piece to the file's description."""
    file.rows += len(piece.rows)
    if layout.time:
        extremes = pc.min_max(piece.rows[layout.time]).as_py()
        times: list[datetime] = [extremes["min"], extremes["max"], *(file.times or ())]
        file.times = min(times), max(times)
        file.began = (file.began or piece.began)[0], piece.began[1]
    for name in layout.outcomes:
        labels = piece.rows[name]
        file.positives[name] = file.positives.get(name, 0) + (pc.sum(labels).as_py() or 0)
        file.open[name] = file.open.get(name, 0) + labels.null_count
