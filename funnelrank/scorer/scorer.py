"""The public `Scorer`: takes candidates in any of the usual Python forms, and scores them with a bundle."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.batch import Batch
from funnelrank.features.encoder import SharedFeatures
from funnelrank.parquet.columns import BadColumn
from funnelrank.parquet.manifest import error_context
from funnelrank.recipe.state.layout import read_definitions
from funnelrank.recipe.state.live import LiveState
from funnelrank.recipe.state.loading import follow_state
from funnelrank.recipe.state.source import StateSource, open_store
from funnelrank.scorer.candidates import as_rows
from funnelrank.scorer.completion import Completed, Completer, require_same_definitions
from funnelrank.scorer.context import ContextEncoder
from funnelrank.scorer.model import ROWS_AT_ONCE, ServedModel, load_model
from funnelrank.scorer.records import RecordReader
from funnelrank.storage import locate

Observer = Callable[[Batch, list[np.ndarray]], None]
"""Called with each scored batch and its outputs."""


class Scorer:
    """Scores candidates with a bundle that `export` wrote, without PyTorch.

    ```python
    scorer = funnelrank.Scorer.load("bundle")
    scores = scorer.score([{"item_id": 101}, {"item_id": 102}], context={"user_id": 7})
    ```

    Any number of threads can share a `Scorer`, and each call runs on the CPU in the calling thread. A `Scorer`'s
    model never changes: to use a new bundle, load another.
    """

    def __init__(
        self, model: ServedModel, observer: Observer | None = None, completer: Completer | None = None
    ) -> None:
        """Use `Scorer.load`."""
        self._model = model
        self._observer = observer
        self._completer = completer
        self._read_records = RecordReader(model.encoder.inputs)
        self._encode_context = ContextEncoder(model.encoder, self._read_records)
        # Not a method: a cycle of references would keep a replaced bundle's tables until the next collection.
        self._selection = lru_cache(maxsize=16)(model.encoder.selection_beside)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        state: str | os.PathLike[str] | None = None,
        store: str | os.PathLike[str] | None = None,
    ) -> "Scorer":
        """Loads a bundle from a folder or an `s3://` URI, and returns a `Scorer`.

        It copies the bundle to `TMPDIR` and verifies the copy, so later changes to the folder do not affect the
        `Scorer`. During an export, it loads either the old bundle or the new one. Processes that fork after `load`
        share the tables. It raises `UserError` if the bundle is damaged, incomplete or of a later format.

        With `state`, the `Scorer` [scores from ids](state.md). That is the folder `state` that `prepare` wrote, or the
        URL of a store that `load_state` has filled. A folder is loaded into an embedded store in the file `store`,
        unless that has it already. Every `Scorer` and server of that file then uses it. It raises `UserError` if the
        state's recipe is not the one that the bundle was trained on.
        """
        if store and not state:
            raise UserError("store: would be ignored, because there is no state. Give both, or neither.")
        model = load_model(locate(path))
        if not state:
            return cls(model)
        source = StateSource.of(state, store)
        if source.folder:
            require_same_definitions(model.description, read_definitions(source.folder), str(source.folder))
            follow_state(source, is_starting=True)
        completer = Completer(model.description, LiveState(open_store(source.store)))
        completer.require_fitting(completer.state.recipe())
        return cls(model, completer=completer)

    @property
    def schema(self) -> dict[str, Any]:
        """A dict of the columns that the model reads and returns:

        - `inputs`: for each column, its `type` (`"integer"`, `"text"`, `"number"` or `"time"`), whether it is a `list`,
          a vector's `length`, whether it is `required`, and an `example` value.
        - `outputs`: the names of the columns that `score` returns.

        With a state, each input also says whether it comes `from_state`, and the ids that those need are inputs too.
        `posted` then has the columns of the `events`, and of each of the `outcomes` and the `tables`, for `record`.
        """
        return self._completer.schema() if self._completer else self._model.description.columns()

    @property
    def info(self) -> dict[str, Any]:
        """A dict that says where the bundle came from.

        It has the bundle's `id`, the `run`, `step` and training `data` of the model, the `time` of the export, and the
        `release` of funnelrank. In a bundle of format version 1, all but `id` and `step` are `None`.
        """
        return self._model.description.info(self._model.id)

    def score(
        self, candidates: Any, context: Mapping[str, Any] | None = None, *, time: datetime | str | None = None
    ) -> pa.Table:
        """Scores candidates, and returns an Arrow table with a row for each, in the same order.

        `candidates` is an Arrow table or record batch, a pandas or Polars data frame, a list of dicts, or a dict of
        lists. `context` is a dict of the columns that are the same for every candidate, such as the user's. They are
        encoded only once. A column may not be in both.

        Pass the features as they were logged, and any columns of `score.side`. Labels, bias features and `optional`
        features may be absent, and other columns are ignored. `None` and NaN are missing values.

        With a state, pass only the ids and what the recipe does not compute. The rest is added as it was at `time`,
        which is now by default. A value that you pass wins. It raises `Error` if the store is slow, gone or empty.

        The result has the float32 `pred_*` columns, and `score` if the run was fused. If a value cannot be read, it
        raises a `UserError` that names the candidate and the column.
        """
        model = self._model
        scored: list[pa.RecordBatch] = []
        for batch in self._encode_in_batches(self._complete(candidates, context, time), context):
            outputs = model.outputs(batch)
            is_finite = np.isfinite(outputs)
            if not is_finite.all():
                index = len(scored) * ROWS_AT_ONCE + is_finite.all(0).argmin()
                raise UserError(f"candidates[{index}]: its prediction is not finite. Check it for an extreme value.")
            scored.append(pa.record_batch(outputs, schema=model.schema))
            if self._observer:
                self._observer(batch, outputs)
        return pa.Table.from_batches(scored, model.schema)

    def explain(
        self, candidates: Any, context: Mapping[str, Any] | None = None, *, time: datetime | str | None = None
    ) -> dict[str, Any]:
        """Returns the features that `score` would use: a `context`, and a list of dicts as `candidates`.

        They have the columns that the model reads. Passed to `score` with no state, they give the same result.
        """
        request = self._complete(candidates, context, time)
        read_keys = self._read_records.keys
        rows = request.candidates
        if not isinstance(rows, list):
            rows = rows.select([name for name in rows.schema.names if name.lower() in read_keys]).to_pylist()
        own_keys = read_keys - {name.lower() for name in request.added}
        sent = [{key: value for key, value in row.items() if str(key).lower() in own_keys} for row in rows]
        for name, column in request.added.items():
            for row, value in zip(sent, _as_values(column), strict=True):
                row[name] = value
        shared = {key: value for key, value in (context or {}).items() if str(key).lower() in read_keys}
        shared |= {name: _as_values(column)[0] for name, column in request.shared.items()}
        return {"context": shared, "candidates": sent}

    def record(
        self, events: Any = (), outcomes: Mapping[str, Any] | None = None, tables: Mapping[str, Any] | None = None
    ) -> dict[str, int]:
        """Adds what has happened to the state, as [`POST /events`](state.md) does.

        `events`, and each value of `outcomes` and `tables`, is a list of dicts or an Arrow table, with the columns of
        that raw table of the recipe. If a row is bad, it raises a `UserError` that names it, and nothing is added.

        Returns how many rows were `new`, `repeated`, too `late`, and `filtered` out by their table's `when`, and how
        many of the new events were `unjoined`.
        """
        if not self._completer:
            raise UserError("This Scorer has no state to record in. Load it with `state=`.")
        body: dict[str, Any] = {"events": _as_posted(events)}
        for key, by_name in (("outcomes", outcomes), ("tables", tables)):
            is_mapping = isinstance(by_name, Mapping)
            body[key] = {name: _as_posted(by_name[name]) for name in by_name} if by_name and is_mapping else by_name
        return self._completer.record(body)

    def _complete(self, candidates: Any, context: Any, time: Any) -> Completed:
        """Returns the candidates as rows, with all that a state adds. A server has already added that."""
        if isinstance(candidates, Completed):
            return replace(candidates, candidates=as_rows(candidates.candidates))
        if self._completer:
            is_frame = hasattr(candidates, "columns") and not isinstance(candidates, pa.Table | pa.RecordBatch)
            state_keys = self._completer.recipe().types.keys() if is_frame else set()
            return self._completer(as_rows(candidates, self._read_records.keys | state_keys), context, time)
        if time is not None:
            raise UserError("time: would be ignored, because there is no state. Remove it.")
        return Completed(as_rows(candidates, self._read_records.keys))

    def _encode_in_batches(self, rows: Completed, context: Mapping[str, Any] | None) -> Iterator[Batch]:
        with error_context("context"):
            if not isinstance(context, Mapping | None):
                raise BadColumn(f"is a {type(context).__name__}. Give a dict, with one value for each column.")
            if context or rows.shared:
                shared = self._encode_context(context or {}, rows.shared)
            else:
                shared = self._model.encoder.share({}, {})
        for start in range(0, len(rows), ROWS_AT_ONCE):
            block = rows if len(rows) <= ROWS_AT_ONCE else rows[start : start + ROWS_AT_ONCE]
            try:
                yield self._encode(shared, block)
            except BadColumn:
                raise _first_bad_candidate(partial(self._encode, shared), block, start) from None

    def _encode(self, shared: SharedFeatures, rows: Completed) -> Batch:
        elsewhere = frozenset([*shared.columns, *rows.added])
        if isinstance(rows.candidates, list):
            columns = self._read_records(rows.candidates, self._model.encoder.required - elsewhere, rows.added)
        else:
            columns = self._selection(elsewhere).arrays(rows.candidates)
        given_twice = columns.keys() & shared.columns.keys()
        if given_twice:
            raise BadColumn(f'column "{min(given_twice)}" is in the context too. Give it in one place.')
        return self._model.encoder.encode({**columns, **rows.added}, len(rows), shared)


def _as_values(column: pa.Array) -> list[Any]:
    """Returns a column's values, with None for NaN."""
    return [value if value == value else None for value in column.to_pylist()]


def _as_posted(rows: Any) -> Any:
    return rows.to_pylist() if isinstance(rows, pa.Table | pa.RecordBatch) else rows


def _first_bad_candidate(encode: Callable[[Completed], object], rows: Completed, start: int) -> UserError:
    """Returns an error that names the first candidate that cannot be encoded, unless the columns are at fault."""

    def error_of(tried: Completed) -> BadColumn | None:
        try:
            encode(tried)
        except BadColumn as error:
            return error
        return None

    # The length of the shortest prefix of the rows that fails.
    count = bisect_left(range(len(rows) + 1), True, key=lambda count: error_of(rows[:count]) is not None)
    if not count:
        return UserError(f"candidates: {error_of(rows)}")
    error = error_of(rows[count - 1 : count]) or error_of(rows[:count])
    return UserError(f"candidates[{start + count - 1}]: {error}")
