"""The verdicts on a comparison, and the reasons to reject the new model.

A change counts only if it exceeds two kinds of noise. The comparison measures the sampling noise of the test rows. The
noise of retraining is estimated from the number of events that the old model was trained on.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from funnelrank.evaluation.intervals import student
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.metrics import higher_is_better
from funnelrank.job.score import SCORE

_FALSE_ALARMS = 0.05
"""The highest chance of rejecting a model that is as good as the old one. It is split among the deciding metrics."""
# How far two trainings of one job differ, beyond what the test rows explain: a standard deviation, as a share of the
# value, times the square root of the events. benchmarks/quality/gate.py checks them.
_RETRAINING = {"order": 0.6, "error": 0.4, "calibration": 3.0}
# The noise that the last steps of training leave, however many events there are.
_LEAST = {"order": 0.0003, "error": 0.0003, "calibration": 0.03}
# However few events there are, calibration that is this much worse (as a logarithm) misleads the model's users.
_MOST_MISCALIBRATION = 0.25
_WITHIN_LISTS = ("gauc", "ndcg@10")
_ERROR = {"binary": "logloss", "rate": "logloss", "amount": "rmse"}
Change = dict[str, Any]


@dataclass(frozen=True)
class Gate:
    graph: TaskGraph
    trained_rows: int | None = None
    """The rows that the old model was trained on. If unknown, the number of compared rows is used."""
    goals: Collection[tuple[str, bool]] = ()
    """The labels that either score is meant to rank by: each a task, and whether it is the joint one."""
    margin: float | None = None
    """A share of the old value, in place of the allowance for retraining."""

    def judge(self, compared: dict[str, Any]) -> dict[str, Any]:
        """Adds the verdicts to a `Comparison`'s result, and to each of its slices."""
        events = {name: self._events(name, changes, compared["rows"]) for name, changes in compared["tasks"].items()}
        for part in (compared, *compared.get("slices", ())):
            self._judge(part, events)
        return compared

    def _events(self, name: str, changes: Mapping[str, Any], rows: int) -> float:
        """About how many events the old model was trained on: the rarer class, or all rows for a rate or an amount."""
        mean = changes["mean_label"] or 0
        share = min(mean, 1 - mean) if self.graph.tasks[name].kind == "binary" else 1
        return float(max(changes["rows"] * share, 1) * (self.trained_rows or rows) / rows)

    def _judge(self, part: dict[str, Any], events: Mapping[str, float]) -> None:
        deciding = list(self._deciding(part))
        for change in deciding:
            change["decides"] = True
        z = NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(len(deciding), 2))
        for _, name, key, change in _changes(part):
            change |= self._verdict(key.removeprefix("joint_"), change, events[name], z)
        for changes in (*part.get(SCORE, {}).values(), *part["tasks"].values()):
            found = {each["verdict"] for each in changes.values() if isinstance(each, dict) and each["decides"]}
            changes["verdict"] = next((each for each in ("worse", "better", "same") if each in found), None)
        part["seesaw"] = {"better", "worse"} <= {each["verdict"] for each in part["tasks"].values()}

    def _deciding(self, part: Mapping[str, Any]) -> Iterator[Change]:
        """A score is judged only on the labels that it was fitted to. How it ranks other labels is an accident."""
        outputs = [each for each in self.graph.outputs if each.task in part["tasks"]]
        if scores := part.get(SCORE):
            orders = {(each.task, each.joint): _order(scores[each.task], each) for each in outputs}
            chosen = [change for goal, found in orders.items() if goal in self.goals for change in found]
            yield from chosen or (change for found in orders.values() for change in found)
        for each in outputs:
            changes = part["tasks"][each.task]
            yield from _order(changes, each)
            yield from _measured(changes, each, _ERROR[self.graph.tasks[each.task].kind], "calibration")

    def _verdict(self, key: str, change: Change, events: float, z: float) -> Change:
        if not change["interval"]:
            return {"decides": False, "margin": None, "verdict": None}
        old, sampling = change["old"], change["standard_error"] * student(change["degrees_of_freedom"], z)
        kind = key if key == "calibration" else "order" if higher_is_better(key) else "error"
        retraining = z * math.hypot(_LEAST[kind], _RETRAINING[kind] / math.sqrt(events))
        if key == "calibration":
            gain = _miscalibration(old) - _miscalibration(change["new"])
            margin = max(math.hypot(sampling / (old or 1), min(retraining, _MOST_MISCALIBRATION)), self.margin or 0)
        else:
            gain = change["difference"] * (1 if kind == "order" else -1)
            margin = math.hypot(sampling, retraining * old) if self.margin is None else max(sampling, self.margin * old)
        verdict = "better" if gain > margin else "worse" if gain < -margin else "same"
        return {"decides": change.get("decides", False), "margin": margin, "verdict": verdict}


def reasons(judged: Mapping[str, Any], old_has_score: bool) -> Iterator[str]:
    """One line for each deciding metric that is worse, the score's first."""
    for section, name, key, change in _changes(judged):
        if change["decides"] and change["verdict"] == "worse":
            subject = f"the score's {key} for {name}" if section == SCORE else f"{name}'s {key}"
            before = "OLD's" if section != SCORE or old_has_score else "a constant score's"
            yield (
                f"{subject} is {change['new']:,.4f}, against {before} {change['old']:,.4f}: worse by more than the "
                f"margin of {change['margin']:,.4f}."
            )


def _changes(part: Mapping[str, Any]) -> Iterator[tuple[str, str, str, Change]]:
    for section in (SCORE, "tasks"):
        for name, changes in part.get(section, {}).items():
            yield from ((section, name, key, each) for key, each in changes.items() if isinstance(each, dict))


def _order(changes: Mapping[str, Any], output: Output) -> list[Change]:
    """The pooled AUC also rewards telling users apart, so it decides only when GAUC and NDCG are unavailable."""
    return _measured(changes, output, *_WITHIN_LISTS) or _measured(changes, output, "auc")


def _measured(changes: Mapping[str, Any], output: Output, *keys: str) -> list[Change]:
    found = (changes.get("joint_" * output.joint + key) for key in keys)
    return [change for change in found if change and change["interval"]]


def _miscalibration(ratio: float) -> float:
    """Half the true rate is as far off as twice."""
    return abs(math.log(max(ratio, 1e-9)))
