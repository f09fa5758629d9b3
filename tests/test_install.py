"""The package works when it is installed away from the checkout."""

import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement

import funnelrank
from tests.logs import columns, funnel, small_job, write
from tests.programs import job_file
from tests.serving.runs import assert_agree, job, log, predicted

ROOT = Path(__file__).parents[1]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def new_environment(folder):
    """Its python, its `funnelrank` once that is installed, and its empty site-packages."""
    venv.create(folder / "env")
    return folder / "env/bin/python", folder / "env/bin/funnelrank", next(folder.glob("env/lib/*/site-packages"))


def link_requirements(distribution, libraries):
    """Links what an install with no extra would fetch, and nothing else."""
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            needed = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (libraries / top).exists():
                    (libraries / top).symlink_to(needed.locate_file(top))
            link_requirements(needed, libraries)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains_and_predicts(wheel, tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = wheel if source == "wheel" else f"git+file://{ROOT}"
    # The new environment borrows this one's libraries, but not its link to the checkout.
    python, command, libraries = new_environment(tmp_path)
    (libraries / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    call(*pip, package, cwd=tmp_path)
    assert call(python, "-c", "import funnelrank; print(funnelrank.__file__)", cwd=tmp_path).startswith(str(libraries))

    write(funnel(200), tmp_path / "train" / "a.parquet")
    call(command, "train", job_file(small_job(tmp_path), tmp_path), cwd=tmp_path)
    call(command, "predict", "run", "train", "--out", "p.parquet", cwd=tmp_path)
    assert len(columns(tmp_path / "p.parquet")["pred_buy_joint"]) == 200


SERVER = """
from importlib.util import find_spec
import funnelrank, pyarrow.parquet as pq
assert not any(map(find_spec, ["torch", "torchrec", "ray", "xgboost", "onnx", "pandas", "safetensors"]))
pq.write_table(funnelrank.Scorer.load("bundle").score(pq.read_table("rows.parquet")), "scored.parquet")
"""


def test_the_plain_install_scores_with_a_bundle(wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python, command, libraries = new_environment(tmp_path)
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", wheel, cwd=tmp_path)
    link_requirements(metadata.Distribution.at(next(libraries.glob("funnelrank-*.dist-info"))), libraries)

    rows = write(log(1000, 1, strange=True), tmp_path / "rows.parquet")
    funnelrank.train(job(tmp_path))
    funnelrank.fuse(tmp_path / "run", rows, ["score.kind=model", "score.calibrate=true"])
    funnelrank.export(tmp_path / "run", out=tmp_path / "bundle")
    expected = predicted(tmp_path / "run", rows, tmp_path)
    call(python, "-c", SERVER, cwd=tmp_path)
    call(command, "predict", "bundle", rows, "--out", "written.parquet", cwd=tmp_path)
    for file in ("scored.parquet", "written.parquet"):
        assert_agree(pq.read_table(tmp_path / file), expected)
    later = write(log(1000, 2), tmp_path / "later.parquet")
    assert call(command, "compare", "bundle", "bundle", later, "--gate", cwd=tmp_path)
    assert call(command, "report", "run", "--out", "page.html", cwd=tmp_path)
