"""Reads, without torch, how long each row of a table has been idle: the seconds since training last met its key."""

import numpy as np
import xxhash

from funnelrank.runs.documents import Damaged, Document
from funnelrank.storage import Location

IDLE = "idle"
"""A checkpoint has a table's idle times as the int32 tensor `idle/TABLE`, if its job sets `run.forget_after`."""


def read_idle_times(folder: Location, marker: Document, table: str) -> np.ndarray | None:
    """Returns all of a table's idle times in a checkpoint, or None if it has none."""
    entry = marker.get("tensors", {}).get(f"{IDLE}/{table}")
    if not entry:
        return None
    parts = []
    for chunk in sorted(entry["chunks"], key=lambda chunk: chunk["offsets"]):
        file = folder / chunk["file"]
        content = file.read_bytes(range(chunk["start"], chunk["stop"]))
        if xxhash.xxh3_64_hexdigest(content) != chunk["xxh3_64"]:
            raise Damaged.at(file)
        parts.append(np.frombuffer(content, "<i4"))
    return np.concatenate(parts)
