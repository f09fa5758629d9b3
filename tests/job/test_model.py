"""The `model` section: its defaults, and the mistakes that it names."""

import re
from pathlib import Path

import pytest

from funnelrank.errors import UserError
from funnelrank.job.load import load_job
from tests.logs import small_job

FEATURES = {"user": "id", "item": "id", "price": "number"}
SEEN = {"type": "sequence", "table": "item", "query": "item"}
SLOT = {"type": "category", "role": "bias"}
VALUES = {
    "expert_layers": [8],
    "reads": {"click": "buy"},
    "gates": 3,
    "experts": 3,
    "gate": "sigmoid",
    "gate_dropout": 0.1,
    "levels": 3,
    "l0": 0.1,
}
GATED_EXPERTS = {"expert_layers", "experts", "gate", "gate_dropout"}
TAKES = {
    "embedding": set(),
    "bottom": {"expert_layers"},
    "asymmetric": {"expert_layers", "reads"},
    "customized": {"expert_layers"},
    "gated": {"gates"},
    "mmoe": GATED_EXPERTS | {"levels"},
    "cgc": GATED_EXPERTS,
    "ple": GATED_EXPERTS | {"levels"},
    "snr": {"expert_layers", "experts", "levels", "l0"},
}


def load(model, **features):
    return load_job(small_job(Path("unused"), features=FEATURES | features) | {"model": model})


@pytest.mark.parametrize("sharing", TAKES)
def test_an_option_that_the_structure_would_ignore_is_refused(sharing):
    for key in VALUES.keys() - TAKES[sharing]:
        with pytest.raises(UserError, match=rf"model\.{key} would be ignored: it is for sharing .*, not {sharing}\."):
            load({"sharing": sharing, key: VALUES[key]})


@pytest.mark.parametrize("sharing", TAKES)
def test_a_resolved_model_loads_again_unchanged(sharing):
    for model in ({}, {key: VALUES[key] for key in TAKES[sharing]}):
        job = load({"sharing": sharing, **model}, slot=SLOT, seen=SEEN)
        assert load_job(job.resolved()) == job


def test_experts_are_named_by_kind_and_a_task_that_is_not_listed_gets_one():
    experts = {"shared": ["mlp", "din", {"name": "big"}, "mlp", "my.nets:Cross"], "buy": 0}
    groups = load({"sharing": "cgc", "experts": experts}, seen=SEEN).model.experts
    assert {owner: [each.name for each in group] for owner, group in groups.items()} == {
        "shared": ["mlp1", "din1", "big", "mlp3", "Cross1"],
        "click": ["mlp1"],
        "buy": [],
    }


def test_by_default_a_task_reads_its_parent_and_every_task_has_a_bias_tower():
    model = load({"sharing": "asymmetric"}, slot=SLOT).model
    assert model.reads == {"click": [], "buy": ["click"]}
    assert model.bias.tasks == ["buy", "click"]


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        ({"experts": [{"features": ["prise"]}]}, {}, 'shared.0.features "prise" is not a feature. Did you mean "pri'),
        ({"experts": [{"features": ["slot"]}]}, {"slot": SLOT}, 'shared.0.features "slot" feeds only the bias tower'),
        ({"experts": [{"features": ["user", "item"]}]}, {}, 'model.experts has no expert that reads "price"'),
        ({"experts": ["transformer"]}, {}, "model.experts.shared.0.features holds no sequence"),
        ({"experts": ["din"]}, {"seen": "sequence"}, "model.experts.shared.0.features holds no sequence with a `query"),
        ({"experts": ["lstm"]}, {}, "model.experts.0: must be mlp, cross, din, transformer or package.module:Class"),
        ({"experts": [{"name": "a"}, {"name": "a"}]}, {}, 'model.experts.1.name "a" is taken'),
        ({"experts": [{"options": {"depth": 2}}]}, {}, "model.experts.0.options would be ignored"),
        ({"experts": 0}, {}, "model.experts needs at least one shared expert"),
        ({"experts": -1}, {}, "model.experts: must be a list of experts, or a count from 0 to 256, not -1"),
        ({"experts": {"buy": 1}}, {}, "model.experts.buy would be ignored: in mmoe every expert is shared"),
        ({"sharing": "cgc", "experts": {"by": 1}}, {}, 'model.experts.by names no task: "by". Did you mean "buy"?'),
        ({"sharing": "ple", "gate": ["softmax"] * 3}, {}, "model.gate needs one value, or one for each level (2)"),
        ({"sharing": "asymmetric", "reads": {"buy": "clik"}}, {}, 'model.reads.buy names no task: "clik"'),
        ({"sharing": "asymmetric", "reads": {"buy": "buy"}}, {}, "model.reads.buy must name other tasks"),
        ({"tower": "my.nets:Tower", "tower_layers": [8]}, {}, "model.tower_layers would be ignored"),
        ({"sharing": "gated", "tower": "my.nets:Tower", "dropout": 0.1}, {}, "model.dropout would be ignored"),
        ({"sharing": "embedding", "tower_layers": [], "dropout": 0.1}, {}, "model.dropout would be ignored"),
        ({"bias": {"tasks": ["click"]}}, {}, "model.bias would be ignored: no feature has role: bias"),
        ({"bias": {"tasks": ["clack"]}}, {"slot": SLOT}, 'model.bias.tasks names no task: "clack"'),
        ({}, {"seen": SEEN | {"query": "user"}}, 'features.seen.query "user" is in table "user", not "item"'),
        ({}, {"seen": SEEN | {"query": "price"}}, "features.seen.query must name one id or category"),
        ({}, {"seen": {"type": "sequence", "encoder": "din"}}, "features.seen.query is needed by the din encoder"),
        ({}, {"tree": {"type": "leaves", "task": "by"}}, 'features.tree.task names no task: "by"'),
        ({}, {"tree": {"type": "leaves", "task": "buy", "features": ["user"]}}, 'tree.features "user" is not a number'),
    ],
)
def test_a_mistake_is_an_error_that_names_its_key(model, features, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(model, **features)
