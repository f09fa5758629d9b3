"""Every command of the tutorial and the guides runs, and prints what the page shows."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from tests.docs.output import missing_lines
from tests.docs.pages import DOCS, GUIDES, ROOT, text
from tests.docs.reader import Reader
from tests.k8s.operators import server_with_operators

INSTALL = "make install\nsource .venv/bin/activate\n"  # which is how these tests come to run


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a reader has after the tutorial."""
    root = tmp_path_factory.mktemp("clone")
    for folder in ("examples", "k8s"):
        shutil.copytree(ROOT / folder, root / folder)
    before, after = text(DOCS / "tutorial.md").split(INSTALL)
    with chdir(root), Reader(tmp_path_factory.mktemp("scratch")) as reader:
        reader.follow(before + after)
    return root


@pytest.fixture
def after_tutorial(clone, tmp_path, monkeypatch):
    """Each guide starts afresh, at the same path, since a run remembers where its data is."""
    saved = shutil.copytree(clone, tmp_path / "saved")
    monkeypatch.chdir(clone / "runs/tutorial")
    yield
    shutil.rmtree(clone)
    saved.rename(clone)


def test_the_tutorial(clone):
    assert (clone / "runs/tutorial/report.html").is_file()


@pytest.mark.parametrize("guide", sorted({page.stem for page in GUIDES} - {"cluster", "kubernetes"}))
def test_a_guide(guide, after_tutorial, tmp_path):
    with Reader(tmp_path) as reader:
        reader.follow(text(DOCS / f"guides/{guide}.md"))


def test_the_cluster_guide_and_that_no_run_is_written_into_rays_upload(after_tutorial, tmp_path):
    with_ray, afterwards = text(DOCS / "guides/cluster.md").split("```sh\nkill %1\n```")
    Path("upload").mkdir()
    shutil.copy("job.yaml", "upload")
    with Reader(tmp_path) as reader:
        reader.follow(with_ray)
        data = "data.train.path=$PWD/logs/shop data.valid.path=$PWD/logs/shop"
        refused = reader.shell(f"ray job submit --working-dir upload -- funnelrank train job.yaml {data}")
        assert refused.returncode and "is inside Ray's temporary copy of the working directory" in refused.stdout
        reader.type("kill %1")
        reader.follow(afterwards)


def test_the_kubernetes_guide(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "k8s", tmp_path / "k8s")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "server").mkdir()
    with server_with_operators(tmp_path / "server") as server:
        with Reader(tmp_path, KUBECONFIG=str(server.folder / "kubeconfig")) as reader:
            reader.follow(text(DOCS / "guides/kubernetes.md"))
        jobs = server.kubectl("get", "jobs,cronjobs,deployments", "--output=name").split()
    assert jobs == [
        "job.batch/run-now",
        "cronjob.batch/funnelrank-scheduler-daily",
        "deployment.apps/funnelrank-server",
    ]


@pytest.mark.parametrize(
    ("shown", "holds"),
    [
        ("click 30,000 0.6927\n…\nstep 118 …", True),
        ("click 30,000 0.6930", True),
        ("click 30,000 0.7027", False),
        ("click 30,001 0.6927", False),
        ("clicks 30,000 0.6927", False),
        ("click 30,000", False),
        ("step 118 …\nclick 30,000 0.6927", False),
    ],
)
def test_shown_output_may_differ_only_in_the_last_digits(shown, holds):
    assert (missing_lines(shown, "click   30,000   0.69271\nstep 118 of 236") == []) == holds
