"""The news example goes from the raw file to a ranking that a posted click changes."""

import shutil

import pytest

from tests.docs.pages import ROOT, text
from tests.docs.reader import Reader


@pytest.mark.slow
def test_its_commands_print_what_it_shows(real_data, tmp_path, monkeypatch):
    (tmp_path / "shared").symlink_to(real_data.parent)
    shutil.copytree(ROOT / "examples/news", tmp_path / "clone/examples/news")
    monkeypatch.chdir(tmp_path / "clone")
    serving, _measuring = text(ROOT / "examples/news/README.md").split("To measure the model")
    with Reader(tmp_path) as reader:
        reader.follow(serving)
