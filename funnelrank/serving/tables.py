"""A bundle's tables: one safetensors file, written a block of rows at a time and memory-mapped.

The safetensors library writes only whole tensors and copies what it reads, so the header is handled here.
"""

import json
import mmap
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np

from funnelrank.errors import UserError
from funnelrank.features.batch import Bags, Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Table

Precision = Literal["float32", "float16", "int8"]
_CODES = {"float32": "F32", "float16": "F16", "int8": "I8"}
_TYPES: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "I8": np.dtype("i1")}
_LENGTH_BYTES = 8


def write_tables(
    path: Path, tables: Mapping[str, Table], precision: Precision, blocks: Iterable[tuple[str, int, np.ndarray]]
) -> None:
    """Each block is a table's name, a first row, and the rows from there on."""
    shapes = {f"scale/{name}": ("F32", [each.rows, 1]) for name, each in tables.items() if precision == "int8"}
    shapes |= {f"table/{name}": (_CODES[precision], [each.rows, each.dim]) for name, each in tables.items()}
    header: dict[str, Any] = {}
    end = 0
    for name, (code, shape) in shapes.items():
        start, end = end, end + prod(shape) * _TYPES[code].itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)  # so that the tensors are aligned
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for table, first, rows in blocks:
            for part, values in _rounded(table, rows, precision).items():
                start = header[f"{part}/{table}"]["data_offsets"][0] + first * values[0].nbytes
                file.seek(_LENGTH_BYTES + len(text) + start)
                file.write(values.data)


def _rounded(table: str, rows: np.ndarray, precision: Precision) -> dict[str, np.ndarray]:
    if precision == "int8":
        scale = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
        return {"scale": scale, "table": np.rint(rows / np.where(scale > 0, scale, 1)).astype(np.int8)}
    if precision == "float16" and np.abs(rows).max() > np.finfo(np.float16).max:
        raise UserError(f'--tables: table "{table}" holds a value too large for float16. Use float32 or int8.')
    return {"table": rows.astype(precision, copy=False)}


class MappedTables:
    def __init__(self, path: Path, encoding: Encoding) -> None:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = _LENGTH_BYTES + int.from_bytes(mapped[:_LENGTH_BYTES], "little")
        tensors = {
            name: np.ndarray(each["shape"], _TYPES[each["dtype"]], mapped, start + each["data_offsets"][0])
            for name, each in json.loads(mapped[_LENGTH_BYTES:start]).items()
        }
        self._tables = {
            each.name: (tensors[f"table/{each.table}"], tensors.get(f"scale/{each.table}"))
            for each in encoding.looked_up
        }
        self._pooled = [each.name for each in encoding.pooled]
        self._histories = [each.name for each in encoding.histories]

    def lookup(self, batch: Batch) -> dict[str, np.ndarray]:
        """The ONNX model's inputs."""
        pooled = [self._mean(name, batch.bags[name]) for name in self._pooled]
        inputs = {
            "pooled": np.concatenate([batch.values[:, :0], *pooled], axis=1, dtype=np.float32),
            "values": np.ascontiguousarray(batch.values),
        }
        for name in self._histories:
            bags = batch.bags[name]
            present = np.arange(max(int(bags.lengths.max()), 1)) < bags.lengths[:, None]
            inputs[f"items/{name}"] = _padded(self._rows(name, bags.ids), present, np.float32)
            inputs[f"present/{name}"] = present
            if bags.gaps is not None:
                inputs[f"gaps/{name}"] = _padded(bags.gaps, present, np.int32)
        return inputs

    def largest(self, batch: Batch) -> float:
        """The largest value that the batch looks up, which bounds what rounding can have cost it."""
        return max(float(np.abs(self._rows(name, bags.ids)).max(initial=0)) for name, bags in batch.bags.items())

    def _rows(self, feature: str, ids: np.ndarray) -> np.ndarray:
        table, scale = self._tables[feature]
        rows = table.take(ids, axis=0)
        return np.asarray(rows if scale is None else rows * scale.take(ids, axis=0))

    def _mean(self, feature: str, bags: Bags) -> np.ndarray:
        rows = self._rows(feature, bags.ids)
        if bags.lengths.dtype == bool:  # one id, or none
            return rows if len(rows) == len(bags.lengths) else _padded(rows, bags.lengths, np.float32)
        present = bags.lengths > 0
        counts = bags.lengths[present]
        sums = np.add.reduceat(rows, np.cumsum(counts) - counts, axis=0, dtype=np.float32)
        return _padded(sums / counts[:, None], present, np.float32)


def _padded(flat: np.ndarray, present: np.ndarray, kind: type) -> np.ndarray:
    padded: np.ndarray = np.zeros(present.shape + flat.shape[1:], kind)
    padded[present] = flat
    return padded
