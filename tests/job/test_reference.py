"""The generated schema and reference page."""

import json
import re
from pathlib import Path

import pytest

from funnelrank.job.reference import COMMAND, documents

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def generated():
    return documents()


@pytest.fixture(scope="module")
def keys(generated):
    schema = json.loads(generated["job.schema.json"])
    sections = {"Job": schema, **schema["$defs"]}
    return {
        (name, key): each for name, section in sections.items() for key, each in section.get("properties", {}).items()
    }


@pytest.mark.parametrize("name", ["job.schema.json", "job-reference.md"])
def test_what_is_published_is_current(generated, name):
    is_current = (DOCS / name).read_text(encoding="utf-8") == generated[name]
    assert is_current, f"docs/{name} is stale. Run: {COMMAND}"


def test_every_key_has_a_description(keys):
    assert len(keys) > 100
    assert [key for key, each in keys.items() if not each.get("description")] == [], "Give each a docstring."


def test_the_page_has_a_row_for_each_key_and_a_heading_for_each_link(generated, keys):
    page = generated["job-reference.md"]
    assert sorted(re.findall(r"^\| `(\w+)` \| \S", page, re.M)) == sorted(key for _, key in keys)
    headings = {re.sub(r"\W", "", each.lower()) for each in re.findall(r"^#+ (.*)", page, re.M)}
    assert set(re.findall(r"\]\(#(.*?)\)", page)) < headings


@pytest.mark.parametrize(
    "row",
    [
        "| `dir` | text | required |",
        "| `patience` | integer ≥ 1 | `2` |",
        "| `levels` | integer ≥ 1, ≤ 16 | `1` (mmoe); `2` (ple, snr) |",
        "and at least 200,000 | The rows of a hashed table. Only with `type`: id, text, sequence. |",
    ],
)
def test_a_row_shows_the_default_wherever_the_code_keeps_it(generated, row):
    assert row in generated["job-reference.md"]
