"""Carries a source's `skip_tasks` with its rows, in their schema's metadata, from the reader to the labels."""

import json
from collections.abc import Collection

import pyarrow as pa

_KEY = b"funnelrank.skip_tasks"


def with_skipped_tasks(rows: pa.RecordBatch, tasks: Collection[str]) -> pa.RecordBatch:
    """Returns the rows, marked as not counting for these tasks."""
    return rows.replace_schema_metadata({_KEY: json.dumps(sorted(tasks))}) if tasks else rows


def skipped_tasks(rows: pa.RecordBatch | pa.Table) -> list[str]:
    """Returns the tasks that the rows do not count for."""
    metadata = rows.schema.metadata or {}
    return list(json.loads(metadata[_KEY])) if _KEY in metadata else []
