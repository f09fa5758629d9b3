"""The manual is true: its tutorial runs, its job files load, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from typer.testing import CliRunner

from funnelrank.cli.commands import app
from funnelrank.job import syntax
from funnelrank.job.load import load_job
from tests.server.client import serving

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("examples/**/*.md"), *ROOT.glob("k8s/**/*.md")})
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# YAML that is not a job says so by the file name in its first line.
NOT_A_JOB = re.compile(r"# (runtime-env|kustomization|recipe)\.yaml\n")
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


def name(page):
    return str(page.relative_to(ROOT))


def text(page):
    return page.read_text(encoding="utf-8")


def command(line):
    """In this process, so that torch loads once. Returns what it printed."""
    program, *words = shlex.split(line, comments=True)
    assert program == "funnelrank", line
    words, file = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, f"{line}\n{done.output}"
    if file:
        Path(file).write_text(done.stdout)
    return done.output


def wording(line):
    """A line without its figures, which differ by machine and move with the defaults, and the verdicts on them."""
    return re.sub(r"\b[0-9a-f]{16}\b|[-+]?\d[\d,.:]*(e[-+]\d+)?|\b(better|same|chosen)\b|[\s─]", "", line)


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "funnelrank")
    (_, setup), *steps = FENCE.findall(text(ROOT / "docs/tutorial.md"))
    assert setup.startswith("make install\n")
    printed = ""
    for language, block in steps:
        if block.startswith("funnelrank serve"):
            (bundle,) = re.fullmatch(r"funnelrank serve (\S+) &\n", block).groups()
        elif block.startswith("curl"):
            with serving(bundle, tmp_path) as server:  # on a free port
                printed = subprocess.check_output(["sh", "-c", block.replace(":8080", f":{server.port}")], text=True)
        elif language == "sh":
            caplog.clear()
            printed = "\n".join([*map(command, block.replace("\\\n", "").splitlines()), *caplog.messages])
        elif language == "python":
            exec(block, {})
            printed = capsys.readouterr().out
        elif language == "yaml":
            file = Path(block.splitlines()[0].removeprefix("# "))
            drafted, edited = syntax.parse(file.read_text()), syntax.parse(block)
            assert drafted == {key: edited[key] for key in edited.keys() - {"train"}}
            file.write_text(block)
        else:
            assert language == "text"
            lines = {"", "…", *map(wording, printed.splitlines())}
            assert [line for line in block.splitlines() if wording(line) not in lines] == [], printed
    assert '"score"' in printed
    assert Path("report.html").is_file()


def job_blocks():
    for page in MANUAL:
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
