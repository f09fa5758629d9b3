"""A bundle's model: rows in, predictions out, on ONNX Runtime."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa

from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoder
from funnelrank.job.graph import TaskGraph
from funnelrank.serving.bundle import opened, read_description
from funnelrank.serving.fusion import output_columns, output_fields, served_tasks, side_columns
from funnelrank.serving.tables import MappedTables
from funnelrank.storage import Location

_ROWS_AT_ONCE = 1024
_ERRORS_ONLY = 3


class ServedModel:
    """Nothing in it changes once it is made, so threads can share it."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.description = described = read_description(paths["description"])
        self.graph = TaskGraph(described.tasks)
        self.encoder = Encoder(described.encoding, serving=True, side=side_columns(described.fusion))
        self.schema = pa.schema(output_fields(self.graph, described.fusion))
        self.tables = MappedTables(paths["tables"], described.encoding)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a server's requests are its parallelism
        options.log_severity_level = _ERRORS_ONLY
        self._session = onnxruntime.InferenceSession(paths["model"].read_bytes(), options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._tasks = served_tasks(self.graph)
        self.encoder.join([])  # builds the encoder's own look-up tables, so that no request waits for them

    def dense(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each served task's own prediction, before calibration."""
        (own,) = self._session.run(None, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._tasks, own.T, strict=True))

    def own(self, batch: Batch) -> dict[str, np.ndarray]:
        return self.dense(self.tables.lookup(batch))

    def outputs(self, batch: Batch) -> list[np.ndarray]:
        """In the order of `schema`."""
        return output_columns(self.graph, self.description.fusion, self.own(batch), batch.extras)

    def score(self, rows: pa.Table | pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield pa.record_batch(self.outputs(self.encoder(rows.slice(start, _ROWS_AT_ONCE))), schema=self.schema)


def in_runs(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Few enough rows at once that their padded histories stay small."""
    return (each.slice(start, _ROWS_AT_ONCE) for each in batches for start in range(0, len(each), _ROWS_AT_ONCE))


def load_model(bundle: Location) -> ServedModel:
    with opened(bundle) as paths:
        return ServedModel(paths)
