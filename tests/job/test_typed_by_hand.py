"""Job files as people type them, and the schema that their editors use."""

import json
import random
from pathlib import Path

import jsonschema
import pytest

from funnelrank import UserError
from funnelrank.job import syntax
from funnelrank.job.load import load_job

ROOT = Path(__file__).parents[2]
SHORTHANDS = """\
run: {dir: 2026, seed: null}
data:
  train: [a, {path: b, where: {dt: [2026-05-01, 2026-05-07], hour: 3, test: false, shop: {one_of: [1, x]}}}]
  valid: c
features:
  user: id
  2024: number
  user.age: {type: number, optional: true}
  seen: &seen {type: sequence, table: user, query: user}
  liked: {<<: *seen, max_length: 1_000}
tasks:
  click: {label: on, where: shown}
  buy: {label: {column: kind, equals: buy}, given: click}
model: {sharing: ple, experts: {shared: 2, buy: [din, {kind: mlp}]}, gate: softmax, tower: mlp}
train: {balance: dwa, optimizer: {lr: 1e-3}}
launch: {workers: 2}
"""
PIECES = [
    *"{}[],:#&*!|>'\"%@`-?=.\t\r\n \\\x00\xa0\ufeff\u2028é",
    *(
        "null",
        "true",
        "-1",
        "0",
        "1e999",
        "9" * 5000,
        ".nan",
        "<<",
        "*seen",
        "!!int ",
        "!!set ",
        "---",
        '"\\UFFFFFFFF"',
    ),
    *('"\\ud800"', "[]", "{}", "[[]]", "{a: 1}", "[null]", "click", "user", "shared", "0.5", "''"),
]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "job.yaml").write_text(SHORTHANDS)
    return tmp_path / "job.yaml"


@pytest.fixture(scope="module")
def editor():
    return jsonschema.Draft202012Validator(json.loads((ROOT / "docs" / "job.schema.json").read_text()))


def test_the_schema_accepts_the_shorthands_the_examples_and_a_stored_job(editor, file):
    examples = [path for path in ROOT.glob("examples/*/*.yaml") if path.name != "recipe.yaml"]
    assert len(examples) > 10
    for path in [file, *examples]:
        editor.validate(syntax.parse(path.read_text()))
        editor.validate(load_job(path).resolved())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("balance", "balanse"), ("user: id", "user: idd"), ("workers: 2", "workers: 0"), ("shared: 2", "shared: two")],
)
def test_the_schema_marks_a_mistake(editor, right, wrong):
    assert not editor.is_valid(syntax.parse(SHORTHANDS.replace(right, wrong)))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("max_length", "max_len", "line 10: features.liked.max_len is not a known key"),
        ("given: click", "given: clik", "line 13: tasks.buy.given names no task"),
        ("1e-3", "fast", "line 15: train.optimizer.lr"),
        ("equals: buy", "equals: \u201cbuy\u201d", "line 13: .*quotation mark"),
        ("valid: c", "valid: c\xa0", "line 4: .*no-break space"),
        ("  user: id", "  user:\xa0id", "Line 6 holds a no-break space"),
        ("label: on", "label: ", "line 12: tasks.click.label is required"),
        ("valid: c", 'valid: "c:\\temp"', "line 4: .*control character"),
        ("valid: c", "valid: !!int c", "line 4: .*no YAML tags"),
    ],
)
def test_a_mistake_is_named_by_its_line(file, right, wrong, message):
    file.write_text(SHORTHANDS.replace(right, wrong))
    with pytest.raises(UserError, match=message):
        load_job(file)


def test_a_name_with_underscores_between_digits_is_not_a_number(file):
    assert load_job(file, ["run.dir=2026_05_01"]).run.dir == "2026_05_01"


def test_an_override_reaches_a_feature_whose_name_has_dots(file):
    assert load_job(file, ["features.user.age.bins=8"]).features["user.age"].bins == 8


@pytest.mark.parametrize("override", ["run.dir=run #2", "features.usr=null", "train.epoch=null"])
def test_an_override_is_never_dropped_silently(file, override):
    with pytest.raises(UserError):
        load_job(file, [override])


@pytest.mark.parametrize("key", ["patience=2", "patience=5", "metric=loss", "every_steps=9", "max_rows=9"])
def test_validation_settings_need_validation_data(file, key):
    with pytest.raises(UserError, match=r"train\.validate would be ignored: there is no data\.valid"):
        load_job(file, ["data.valid=null", "train.epochs=2", f"train.validate.{key}"])


def test_a_stored_job_with_no_validation_data_loads_again(file):
    job = load_job(file, ["data.valid=null"])
    assert load_job(syntax.parse(syntax.dump(job.resolved()))) == job


def test_a_label_in_another_letter_case_is_still_no_feature(file):
    with pytest.raises(UserError, match="would give the answer away"):
        load_job(file, ["features.KIND=category"])


def paths(value, above=()):
    steps = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, each in steps for path in [(*above, str(key)), *paths(each, (*above, str(key)))]]


def test_a_fuzzed_job_is_refused_in_words_or_is_one_that_can_be_stored(file):
    draw, keys, outcomes = random.Random(0), paths(load_job(file).resolved()), []
    for _ in range(600):
        text, overrides = SHORTHANDS, []
        if draw.random() < 0.5:
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(PIECES) + text[at + draw.randrange(4) :]
        else:
            overrides = [f"{'.'.join(draw.choice(keys))}={draw.choice(PIECES)}"]
        file.write_text(text)
        try:
            job = load_job(file, overrides)
        except UserError as error:
            assert any(origin in str(error) for origin in (str(file), *overrides))
            outcomes.append("refused")
        else:
            assert load_job(syntax.parse(syntax.dump(job.resolved()).encode())) == job
            outcomes.append("loaded")
    assert min(outcomes.count("refused"), outcomes.count("loaded")) > 30
