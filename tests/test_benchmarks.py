"""Each benchmark runs at a toy size. No figure is held to a target here."""

import json
from importlib import import_module

import pytest

pytestmark = pytest.mark.slow
RATES = {
    "lookup": ["workload", "toy", "forward and update", "funnelrank", "per_second"],
    "stream": ["integer ids, from S3", "funnelrank", "per_second"],
    "train": ["wide", "torch-rechub", "per_second"],
    "structures": ["training", "gated", "per_second"],
    "scaling": ["workers", "2", "loopback_bytes_in_a_step"],
    "scale": ["ten_times_the_rows", "ratio"],
    "serving": ["server", "100 candidates", "p99_ms"],
    "state": ["valkey", "rows_per_second"],
    "monitor": ["scrape_ms"],
    "saving": ["s3", "save_seconds"],
    "prepare": ["large", "peak_mb"],
    "counters": ["one_more_day", "peak_mb"],
    "intake": ["check", "seconds"],
}


@pytest.mark.parametrize("name", RATES)
def test_a_benchmark_writes_its_figures_with_the_hardware_and_versions(name, tmp_path, request):
    if name == "serving":
        request.getfixturevalue("real_data")
    import_module(f"benchmarks.{name}").main(["--toy", "--out", str(tmp_path)])
    document = json.loads((tmp_path / f"{name}.json").read_text())
    assert document["hardware"]["cores"] and document["versions"]["torch"]
    figure = document["figures"]
    for key in RATES[name]:
        figure = figure[key]
    assert figure > 0


def test_the_quality_studies_write_tables_and_plots_and_keep_their_trials(real_data, tmp_path):
    main = import_module("benchmarks.quality.__main__").main
    main(arguments := ["--toy", "--seeds", "1", "--processes", "1", "--out", str(tmp_path)])
    tables = (tmp_path / "quality.md").read_text()
    for row in ("torch-rechub MMoE", "ESMM, tables not shared", "single-task models", "`dwa`", "fused", "draft"):
        assert f"| {row} |" in tables
    assert {file.name for file in tmp_path.glob("*.png")} == {"sample-space.png", "relatedness.png"}
    main(arguments)
    assert (tmp_path / "quality.md").read_text() == tables  # with their timings, which a second run would change
