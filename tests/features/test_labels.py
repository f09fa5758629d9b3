import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from funnelrank.features.labels import read_targets
from funnelrank.job.graph import TaskGraph
from funnelrank.job.tasks import Task
from funnelrank.parquet.columns import BadColumn

_ = np.nan


def targets(tasks, **columns):
    graph = TaskGraph({name: Task.model_validate(task) for name, task in tasks.items()})
    return read_targets(graph, pa.record_batch(columns))


def chain(**options):
    return {"a": {"label": "a"}, "b": {"label": "b", "given": "a", **options}}


def test_a_child_counts_where_its_parent_happened_and_its_joint_label_is_zero_where_it_did_not():
    b = targets(chain(), a=[1, 1, 1, 0, 0, 0, None, None], b=[1, 0, None, 1, 0, None, 1, 0])["b"]
    assert_array_equal(b.own, [1, 0, _, _, _, _, _, _])
    assert_array_equal(b.joint, [1, 0, _, 0, 0, 0, _, _])
    assert b.orphan.tolist() == [False, False, False, True, False, False, False, False]


def test_any_ancestor_observed_as_zero_makes_the_joint_label_zero():
    tasks = chain() | {"c": {"label": "c", "given": "b"}}
    c = targets(tasks, a=[0, None, 1, 0, 1], b=[None, 0, None, 1, 1], c=[None, None, 1, 1, 1])["c"]
    assert_array_equal(c.joint, [0, 0, _, 0, 1])
    assert_array_equal(c.own, [_, _, _, _, 1])


def test_an_orphan_can_imply_its_parent_all_the_way_up():
    tasks = chain(orphans="imply") | {"c": {"label": "c", "given": "b", "orphans": "imply"}}
    found = targets(tasks, a=[0, 0, None], b=[0, 0, 1], c=[1, 0, 0])
    assert_array_equal(found["a"].own, [1, 0, 1])
    assert_array_equal(found["c"].own, [1, _, 0])


def test_an_event_outside_its_tasks_where_implies_nothing():
    assert_array_equal(targets(chain(orphans="imply", where="w"), a=[0, 0], b=[1, 1], w=[1, 0])["a"].own, [1, 0])


def test_an_orphan_can_be_an_error():
    with pytest.raises(BadColumn, match=r"tasks\.b\.orphans"):
        targets(chain(orphans="error"), a=[0], b=[1])


def test_where_limits_a_task_to_its_rows():
    task = {"label": "y", "where": {"column": "tab", "one_of": ["home", "shop"]}}
    assert_array_equal(targets({"t": task}, y=[1, 0, 1, 1], tab=["home", "shop", "live", None])["t"].own, [1, 0, _, _])


@pytest.mark.parametrize(
    ("label", "x", "expected"),
    [
        ({}, [True, False, None], [1, 0, _]),
        ({}, [1.0, 0.0, _], [1, 0, _]),
        ({"equals": "yes"}, ["yes", "no", None], [1, 0, _]),
        ({"equals": "yes"}, pa.array(["yes", "no", None]).dictionary_encode(), [1, 0, _]),
        ({"equals": 2**62 + 1}, [2**62 + 1, 2**62, None], [1, 0, _]),
        ({"one_of": [2, 3]}, [2.0, 1.0, _], [1, 0, _]),
        ({"at_least": 0.7}, pa.array([0.7, 0.69, None], pa.float32()), [1, 0, _]),
        ({"over": "of", "clip": [0, 1]}, [30, 5, 5], [1, 0.5, _]),
        ({"over": "of", "at_least": 0.9}, [30, 5, 5], [1, 0, _]),
    ],
)
def test_a_label_is_derived_from_its_column_and_a_null_is_not_observed(label, x, expected):
    task = {"label": {"column": "x", **label}, "kind": "rate"}
    assert_array_equal(targets({"t": task}, x=x, of=[10, 10, 0])["t"].own, expected)


@pytest.mark.parametrize(
    ("task", "x", "message"),
    [
        ({"label": "x"}, [0, 2], 'label "x" holds 2, but task "t" is binary. .* label: {column: x, at_least: 1}'),
        ({"label": "x"}, [1, 2], "label: {column: x, equals: 2}"),
        ({"label": "x"}, [-1, 1], "label: {column: x, equals: 1}"),
        ({"label": "x"}, [1, 3, 5], "from 1 to 5. .* label: {column: x, at_least: 4}"),
        ({"label": "x"}, [0, 0.3, 1], "Use kind: rate"),
        ({"label": "x", "kind": "rate"}, [1.5], "clip: .0, 1."),
        ({"label": "x", "kind": "amount"}, [-1], "holds -1"),
        ({"label": "x", "kind": "amount"}, [np.inf], "holds inf"),
        ({"label": "x"}, ["yes"], "equals"),
        ({"label": {"column": "x", "equals": 1}}, ["1"], "never equals 1"),
        ({"label": {"column": "x", "equals": "1"}}, [1], "Remove the quotes"),
    ],
)
def test_a_label_that_does_not_fit_its_task_is_refused(task, x, message):
    with pytest.raises(BadColumn, match=message):
        targets({"t": task}, x=x)


@pytest.mark.parametrize("orphans", ["ignore", "imply"])
@pytest.mark.parametrize(
    "child",
    [
        {"label": "b"},
        {"label": "b", "kind": "amount", "where": "c"},
        {"label": {"column": "b", "at_least": 2}},
        {"label": {"column": "b", "over": "c"}, "kind": "rate"},
        {"label": {"column": "b", "clip": [0.25, 0.5]}, "kind": "rate"},
    ],
    ids=str,
)
def test_true_and_false_are_the_labels_one_and_zero(child, orphans):
    tasks = chain(**child, orphans=orphans)
    bits = {name: np.arange(19) >> at & 1 for at, name in enumerate("abc")}
    flags, numbers = (
        targets(tasks, **{name: pa.array(each.astype(kind))[3:] for name, each in bits.items()}) for kind in (bool, int)
    )
    for task in tasks:
        for part in ("own", "joint", "orphan"):
            assert_array_equal(getattr(flags[task], part), getattr(numbers[task], part), strict=True)
