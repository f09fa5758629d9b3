"""The pages' job files load, their links lead somewhere, and they stay short."""

import re
import tomllib
from urllib.parse import unquote

import pytest

from funnelrank.job import syntax
from funnelrank.job.load import load_job
from tests.docs.pages import DOCS, FENCE, GUIDES, MANUAL, ROOT, name, text

PAGES = [*MANUAL, *sorted({*ROOT.glob("*.md"), *ROOT.glob("examples/**/*.md")})]
# YAML that is not a job says so by the file name in its first line.
NOT_A_JOB = re.compile(r"# (runtime-env|recipe)\.yaml\n")
# What the pages' fragments name and do not define. A fragment's own entries win.
FEATURES = {
    "item_id": "id",
    "price": "number",
    "calls": {"type": "sequence", "table": "item_id", "query": "item_id"},
}
TASKS = {
    "click": {"label": "click"},
    "conversion": {"label": "conversion", "given": "click"},
    "spend": {"label": "spend", "given": "conversion", "kind": "amount"},
    "order": {"label": "order", "given": "click"},
}


def job_blocks():
    for page in [ROOT / "README.md", *MANUAL]:
        for found in FENCE.finditer(text(page)):
            if found[1] in ("yaml", "yml") and not NOT_A_JOB.match(found[2]):
                line = 1 + found.string.count("\n", 0, found.start())
                yield pytest.param(found[2], id=f"{name(page)}:{line}")


@pytest.mark.parametrize("block", list(job_blocks()))
def test_a_job_or_a_fragment_of_one_loads(block):
    job = syntax.parse(block) or {}
    if not {"run", "data", "features", "tasks"} <= job.keys():
        features = FEATURES | job.get("features", {})
        if "bias" in job.get("model", {}) and "features" not in job:
            features["position"] = {"type": "category", "role": "bias"}
        job |= {
            "run": {"dir": "run"} | job.get("run", {}),
            "data": {"train": "train", "valid": "valid", "group": "user_id"} | job.get("data", {}),
            "features": features,
            "tasks": TASKS | job.get("tasks", {}),
        }
    load_job(job)


def prose(page):
    return FENCE.sub("", text(page))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{seen}" if (seen := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not re.match(r"[a-z]+:", link) and not resolves(link)] == []


def test_the_manual_can_be_read_in_half_an_hour():
    words = {page: len(text(page).split()) for page in [ROOT / "README.md", *MANUAL] if page.parent.name != "reference"}
    assert {name(page): count for page, count in words.items() if count > 1500} == {}
    assert sum(words[page] for page in [DOCS / "tutorial.md", *GUIDES]) < 9000


def test_the_architecture_lists_each_package_in_the_order_of_the_import_rules():
    listed = re.findall(r"^\| `(\w+)` \|", text(DOCS / "architecture.md"), re.MULTILINE)
    assert sorted(listed) == sorted(file.parent.name for file in ROOT.glob("funnelrank/*/__init__.py"))
    layers = tomllib.loads(text(ROOT / "pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    assert listed == [each for each in re.findall(r"\w+", " ".join(layers)) if each in listed]
