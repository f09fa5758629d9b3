"""The example's own commands, on the real tables."""

import json
from pathlib import Path

import pytest

from tests.server.client import serving
from tests.test_docs import FENCE, ROOT, command


@pytest.mark.slow
def test_from_three_raw_tables_to_a_served_score_that_beats_popularity(tmp_path, monkeypatch):
    if not (tables := list(ROOT.glob("data/MovieLens100k_*"))):
        pytest.skip("MovieLens is not in data/; examples/movielens/README.md says how to fetch it")
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("data").mkdir()
    for table in tables:
        Path("data", table.name).symlink_to(table)
    _, (_, steps), _ = FENCE.findall(Path("examples/movielens/README.md").read_text())
    ndcg = {}
    for line in steps.splitlines():
        if (verb := line.split()[1]) in ("evaluate", "baseline"):
            printed = command(f"{line} --json")
            ndcg[verb] = json.loads(printed[printed.index("{") :])["tasks"]["rating_4"]["ndcg@10"]
        else:
            command(line)
    assert ndcg["evaluate"] > ndcg["baseline"] > 0.8
    with serving("data/bundle", tmp_path) as server:
        server.until(lambda: server.call("/readyz")[0] == 200)
        status, answer = server.call("/score", json.loads(Path("examples/movielens/request.json").read_text()))
    assert status == 200, answer
    liked, disliked = (each["pred_rating_4"] for each in sorted(answer["results"], key=lambda each: each["index"]))
    assert liked > 0.5 > disliked
