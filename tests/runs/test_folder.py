import shutil

import pytest

import funnelrank
from tests.logs import funnel, small_job, write


def test_an_uploaded_run_is_not_resumed_inside_rays_temporary_copy(tmp_path):
    write(funnel(128), tmp_path / "train" / "a.parquet")
    funnelrank.train(job := small_job(tmp_path))
    copy = shutil.copytree(tmp_path / "run", tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/run")
    with pytest.raises(funnelrank.UserError, match=r"run\.dir: .* is inside Ray's temporary copy"):
        funnelrank.train(job, [f"run.dir={copy}", "train.epochs=2"])
    with pytest.raises(funnelrank.UserError, match=r"RUN: .* is inside Ray's temporary copy"):
        funnelrank.fuse(copy)
