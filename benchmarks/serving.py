"""The time to score one request, from an Arrow table to an Arrow table: a bundle, beside its run in eager PyTorch.

Both have one thread, and the same encoder. They take turns, and each request is another slice of the test rows.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import torch

import funnelrank
from benchmarks.race import command_line
from benchmarks.record import record
from benchmarks.workloads import EXAMPLES, REAL_DATA
from funnelrank.features.encoding import Encoder
from funnelrank.inference.network import Network
from funnelrank.inference.trained import load_best
from funnelrank.job.training import Launch
from funnelrank.launch import launch
from funnelrank.runs.folder import RunFolder
from funnelrank.serving.fusion import output_columns, output_fields
from funnelrank.serving.fusion_file import read_fusion
from funnelrank.storage import locate
from funnelrank.workers.team import Team

JOB = EXAMPLES / "kuairand" / "job.yaml"
CANDIDATES = (1, 100, 1000)
_TURN = 20
Score = Callable[[pa.Table], pa.Table]


def eager(run: Path, team: Team) -> Score:
    """What `predict RUN` does with a batch, without its files, its threads and its exchanges."""
    folder = RunFolder(locate(run))
    job, encoding = folder.job(), folder.encoding()
    network = Network(job, encoding, team)
    fusion = read_fusion(folder, load_best(network, folder))
    ranker, encoder, graph = network.ranker.eval(), Encoder(encoding, serving=True), job.graph
    schema = pa.schema(output_fields(graph, fusion))

    def score(table: pa.Table) -> pa.Table:
        batch = encoder(table)
        with torch.no_grad():
            inputs, _ = network.inputs(network.look_up(batch))
            own = ranker.predictions(ranker(inputs).logits)[0].numpy()
        columns = output_columns(graph, fusion, dict(zip(graph.names, own.T, strict=True)), batch.extras)
        return pa.table(columns, schema=schema)

    return score


def measure(run: Path, bundle: Path, rows: pa.Table, requests: int, team: Team) -> dict[str, Any]:
    torch.set_num_threads(1)
    contenders = {"bundle": funnelrank.Scorer.load(bundle).score, "eager": eager(run, team)}
    np.testing.assert_allclose(*(score(rows[:100])["score"] for score in contenders.values()), atol=1e-5)
    figures: dict[str, Any] = {}
    for size in CANDIDATES:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for starts in np.random.default_rng(0).integers(len(rows) - size, size=(1 + requests // _TURN, _TURN)):
            for name, score in contenders.items():
                times[name] += [_milliseconds(score, rows.slice(start, size)) for start in starts]
        found = {name: np.percentile(each[_TURN:], [50, 99]) for name, each in times.items()}  # one turn warms up
        figures[f"{size} candidates"] = {
            **{name: {"median_ms": round(each[0], 3), "p99_ms": round(each[1], 3)} for name, each in found.items()},
            "times_as_fast": round(found["eager"][0] / found["bundle"][0], 2),
        }
    return figures


def _milliseconds(score: Score, request: pa.Table) -> float:
    start = time.perf_counter()
    score(request)
    return 1000 * (time.perf_counter() - start)


def main(arguments: list[str] | None = None) -> None:
    options = command_line(__doc__).parse_args(arguments)
    data, requests = REAL_DATA / "kuairand", 40 if options.toy else 1000
    rows = ds.dataset(data / "test").to_table().combine_chunks()
    with tempfile.TemporaryDirectory() as folder:
        run, bundle = Path(folder, "run"), Path(folder, "bundle")
        keys = {"run.dir": run, "data.train": data / ("valid" if options.toy else "train"), "data.valid": "null"}
        funnelrank.train(JOB, [*(f"{key}={value}" for key, value in keys.items()), "train.epochs=1"])
        funnelrank.fuse(run, data / "test")
        funnelrank.export(run, out=bundle)
        figures = launch(Launch(device="cpu"), lambda: partial(measure, run, bundle, rows, requests))
    record("serving", figures, options.out)


if __name__ == "__main__":
    main()
