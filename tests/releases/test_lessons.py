"""Which periods are faulty, and which teach and judge each task. No file is involved."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from funnelrank.job.graph import TaskGraph
from funnelrank.job.tasks import Task
from funnelrank.releases.faults import find_fault
from funnelrank.releases.lessons import earliest_needed, plan_lesson
from funnelrank.releases.periods import shifted
from funnelrank.releases.state import CycleState, Decision, PeriodRecord
from funnelrank.releases.summary import LabelFacts, PeriodSummary
from tests.releases.cycles import day

GRAPH = TaskGraph({"click": Task(label="click"), "order": Task(label="order", given="click")})


def summary(rows=10_000, click=0.2, order=0.1, labelled=1.0, missing=0.0, text=False):
    def facts(reached, share, mean):
        known = int(reached * share)
        return LabelFacts(reached=reached, labelled=known, mean=mean, variance=mean * (1 - mean), events=known * mean)

    tasks = {"click": facts(rows, 1, click), "order": facts(int(rows * click), labelled, order if labelled else 0)}
    text_columns = ["price"] if text else []
    return PeriodSummary(
        rows=rows, sampled=rows, tasks=tasks, features=["price"], missing={"price": missing}, text=text_columns
    )


def faults(*changes, task="order", usual_days=5):
    """The kind of fault of each changed day, which follow some usual ones."""
    summaries = {day(number): summary(**keys) for number, keys in enumerate([{}] * usual_days + list(changes), 1)}
    found = [find_fault(summaries, period, GRAPH.chains[task]) for period in list(summaries)[usual_days:]]
    return [fault and fault.kind for fault in found]


@pytest.mark.parametrize(
    ("change", "for_click", "for_order"),
    [
        ({"order": 0}, None, "broken"),
        ({"order": 0.05}, None, "broken"),
        ({"click": 0.6}, "broken", "broken"),
        ({"missing": 0.5}, "broken", "broken"),
        ({"text": True}, "broken", "broken"),
        ({"rows": 100_000}, "volume", "volume"),
        ({"rows": 1000}, "volume", "volume"),
        ({"labelled": 0}, None, "open"),
        ({"labelled": 0.5}, None, "open"),
        ({"rows": 20_000, "click": 0.25, "order": 0.08, "missing": 0.1}, None, None),
    ],
)
def test_a_fault_spoils_only_the_tasks_that_depend_on_it(change, for_click, for_order):
    assert faults(change, {}, task="click") == [for_click, None]
    assert faults(change, {}) == [for_order, None]


@pytest.mark.parametrize("change", [{"order": 0.3}, {"missing": 1.0}, {"rows": 100_000}, {"text": True}])
def test_a_change_is_normal_from_its_third_day(change):
    found = faults(*[change] * 20, usual_days=14)
    assert all(found[:2]) and found[2:] == [None] * 18


def test_no_events_are_never_normal_even_on_the_first_day():
    assert faults(*[{"order": 0}] * 30) == ["broken"] * 30
    assert faults({"order": 0}, {}, usual_days=0) == ["broken", None]
    assert faults({"order": 0}, usual_days=0) == ["open"]


def test_a_feature_that_begins_to_be_filled_and_the_noise_of_a_small_day_are_no_faults():
    assert faults(*[{"missing": 1.0}] * 9, {}, {}, usual_days=0) == [None] * 11
    assert faults(*[{"rows": 100}] * 5, {"rows": 100, "order": 0}, usual_days=0) == [None] * 6


def test_a_quiet_weekday_and_a_quiet_night_are_normal_once_they_have_been_seen():
    assert faults(*([{"rows": 1000}] + [{}] * 6) * 2) == ["volume"] + [None] * 13
    volumes = ([300] * 5 + [10_000] * 19) * 3
    hours = {shifted("2026-01-01T00", index): summary(rows) for index, rows in enumerate(volumes)}
    assert [hour for hour in hours if find_fault(hours, hour, ["click"])] == []


def replay(summaries, order_days, refused=()):
    """The lessons of a cycle whose gate passes every model but the `refused` ones, and its last state."""
    windows = {"click": timedelta(), "order": timedelta(days=order_days)}
    state, lessons, known = CycleState(), {}, []
    records = {period: PeriodRecord(stamp="", summary=facts) for period, facts in summaries.items()}
    state.records = records
    for period in records:
        for as_of in (later for later in records if later > period):
            seen = {name: records[name] for name in records if earliest_needed(period, windows) <= name <= as_of}
            lesson = plan_lesson(period, seen, GRAPH, windows, known)
            if lesson.has_later_rows:
                break
        else:
            break
        if lesson.teaches_its_period:
            lessons[period] = lesson, as_of
            status = "refused" if period in refused else "released"
            state.add(Decision(period=period, status=status, learnt=lesson.learn), keep=3)
            known = known if period in refused else lesson.tasks
    return lessons, state


def test_clicks_are_learnt_at_once_and_orders_when_their_week_is_over():
    lessons, _ = replay({day(number): summary() for number in range(1, 12)}, order_days=7)
    assert [lesson.tasks for lesson, _ in lessons.values()] == [["click"]] * 7 + [["click", "order"]] * 3
    lesson, _ = lessons[day(10)]
    assert lesson.learn == {"click": [day(10)], "order": [day(3)]}
    assert lesson.judge == {"click": [day(11)], "order": [day(4)]}


def test_a_stray_partition_far_ahead_closes_no_window():
    lessons, _ = replay({day(number): summary() for number in (*range(1, 11), 5000)}, order_days=7)
    assert lessons[day(10)][0].learn["order"] == [day(3)]


def test_a_rare_task_is_judged_on_several_periods_and_a_small_one_waits_for_the_next():
    lessons, _ = replay({day(number): summary(order=0.006) for number in range(1, 8)}, order_days=0)
    assert lessons[day(6)][0].judge == {"click": [day(7)], "order": [day(5), day(6), day(7)]}
    lessons, _ = replay({day(number): summary(rows=40) for number in range(1, 8)}, order_days=0)
    assert list(lessons) == [day(2)] and lessons[day(2)][0].learn == {"click": [day(1), day(2)]}


@pytest.mark.parametrize(
    ("change", "is_rewritten"),
    [
        ({}, False),
        ({"layout": "compacted", "tasks": {"click": LabelFacts(digest="other")}}, False),
        ({"features": [], "missing": {}}, False),
        ({"features": ["price", "age"], "missing": {"price": 0.2, "age": 0.5}}, False),
        ({"layout": "longer", "rows": 10_001}, True),
        ({"tasks": {"click": LabelFacts(digest="other")}}, True),
        ({"missing": {}}, True),
    ],
)
def test_rejected_rows_stay_so_through_a_compaction_or_a_change_of_features(change, is_rewritten):
    record = PeriodRecord(stamp="", summary=summary(missing=0.2))
    record.reject("click", "refused")
    record.summary = record.summary.model_copy(update=change)
    assert record.rejection("click") == (None if is_rewritten else "refused")


CHANGES = [{}, {}, {}, {"order": 0}, {"rows": 60}, {"rows": 10**6}, {"missing": 1.0}, {"labelled": 0}, None]


@given(st.lists(st.sampled_from(CHANGES), max_size=20), st.integers(0, 4), st.sets(st.integers(1, 20), max_size=3))
def test_no_row_is_learnt_twice_or_early_or_judges_a_model_that_learnt_it(changes, order_days, refused):
    summaries = {day(number): summary(**keys) for number, keys in enumerate(changes, 1) if keys is not None}
    lessons, state = replay(summaries, order_days, refused={day(number) for number in refused})
    taught = {"click": [], "order": []}
    for period, (lesson, as_of) in lessons.items():
        for task, periods in lesson.learn.items():
            taught[task] += periods
            assert max(periods) <= period and max(periods) < min(lesson.judge[task])
        for task, periods in lesson.judge.items():
            assert not set(periods) & set(taught[task])
            assert shifted(max(periods), order_days if task == "order" else 0) <= as_of
    assert all(len(set(periods)) == len(periods) for periods in taught.values())
    assert not any(summaries[period].tasks["order"].mean == 0 for period in taught["order"])
    assert len(state.stored) <= 4 and {release.period for release in state.releases} <= set(state.stored)
