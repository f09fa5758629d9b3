"""Builds the task graph: which task must happen before which."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from funnelrank.errors import did_you_mean
from funnelrank.job.section import Mistake
from funnelrank.job.tasks import Task


@dataclass(frozen=True)
class Output:
    """Describes a column of predictions. A `joint` one does not assume that the task's parent happens."""

    column: str
    task: str
    joint: bool


class TaskGraph:
    """Holds the tasks in the job's order, which is the order of every `[batch, tasks]` array."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.tasks = dict(tasks)
        self.names = list(tasks)
        self.chains = {name: self._chain(name) for name in tasks}
        """Each task's ancestors from the root down, and then the task itself."""
        self.parents_first = sorted(tasks, key=lambda name: len(self.chains[name]))
        self.outputs = self._outputs()

    def index(self, name: str) -> int:
        return self.names.index(name)

    def covers_all_rows(self, output: Output) -> bool:
        """Returns whether the output's label is defined whether or not the task's parent happened."""
        return output.joint or not self.tasks[output.task].given

    def unneeded(self, skipped: Collection[str]) -> set[str]:
        """Returns the skipped tasks that no other task follows, whose labels therefore need not be read."""
        needed = {link for name in self.names if name not in skipped for link in self.chains[name]}
        return set(self.names) - needed

    def _chain(self, name: str) -> list[str]:
        """Returns the task's ancestors, root first, and then the task. Raises Mistake for a bad `given`."""
        chain = [name]
        parent = self.tasks[name].given
        while parent:
            key = f"tasks.{chain[0]}.given"
            if parent not in self.tasks:
                raise Mistake(key, f'names no task: "{parent}". {did_you_mean(parent, self.tasks)}')
            if parent in chain:
                cycle = " -> ".join([parent, *chain[: chain.index(parent) + 1]])
                raise Mistake(key, f"makes a cycle: {cycle}. Remove `given` from the step that comes first.")
            kind = self.tasks[parent].kind
            if kind != "binary":
                raise Mistake(key, f'must name a binary task, but "{parent}" is of kind {kind}.')
            chain.insert(0, parent)
            parent = self.tasks[parent].given
        return chain

    def _outputs(self) -> list[Output]:
        outputs: dict[str, Output] = {}
        for name, task in self.tasks.items():
            if task.auxiliary:
                continue
            for joint in (False, True) if task.given else (False,):
                column = f"pred_{name}_joint" if joint else f"pred_{name}"
                if column in outputs:
                    earlier_task = outputs[column].task
                    raise Mistake(f"tasks.{name}", f'and "{earlier_task}" would both write {column}. Rename one.')
                outputs[column] = Output(column, name, joint)
        if not outputs:
            raise Mistake("tasks", "are all auxiliary, so the model would predict nothing.")
        return list(outputs.values())
