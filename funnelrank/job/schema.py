"""Defines the whole job, and the checks that span its sections."""

from datetime import timedelta
from fnmatch import fnmatchcase
from math import ceil
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from funnelrank.errors import did_you_mean
from funnelrank.job.cycle import Cycle
from funnelrank.job.durations import Duration
from funnelrank.job.features import MAX_FEATURES, Feature, check_features
from funnelrank.job.graph import TaskGraph
from funnelrank.job.metrics import check_validation_metric, require_groups
from funnelrank.job.model import Model
from funnelrank.job.score import Score
from funnelrank.job.section import Mistake, Name, Positive, Section, at_most, short_for
from funnelrank.job.sources import Data, PathText
from funnelrank.job.tasks import MAX_TASKS, Task
from funnelrank.job.training import Checkpoint, Embeddings, Launch, Monitor, Train, Validate


class Forgetting(NamedTuple):
    """`run.forget_after` and `run.period`, in whole seconds."""

    after: int
    period: int


class Run(Section):
    dir: PathText
    """The folder or `s3://` URI that the run writes to. It must be new or empty, or hold a run of the same job, which
    is then resumed."""
    seed: int = 0
    """The random seed for the order of the rows and the initial weights."""
    warm_start: PathText | None = None
    """The folder of an earlier run to start from. The new run takes the weights and optimizer state of its best
    checkpoint, and extends its vocabularies and tables as needed."""
    counts_half_life: Positive = 14.0
    """A warm start keeps the earlier run's counts (see `model.counts`). They lose half their weight over this many
    runs."""
    forget_after: Duration | None = None
    """In a chain of warm starts, a category's value or an id that training has not met for this long, such as `30d`,
    gives up its row and its counts. Set it on every run of the chain. Default: nothing is forgotten."""
    period: Duration | None = None
    """The time that this run's new rows cover, which is what the run counts for towards `forget_after`. Default:
    `1d`."""

    @property
    def forgetting(self) -> Forgetting | None:
        if self.forget_after is None:
            return None
        period = timedelta(days=1) if self.period is None else self.period
        return Forgetting(ceil(self.forget_after.total_seconds()), ceil(period.total_seconds()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.forget_after == timedelta(0):
            raise Mistake("forget_after", "would forget every value at each warm start. Give a time such as 30d.")
        if self.period is not None and self.forget_after is None:
            raise Mistake("period", "would be ignored without run.forget_after. Set that, or remove it.")
        return self


class Job(Section):
    version: Literal[1] = 1
    """The version of the job file's format."""
    run: Run
    """Where the run is stored, and what it starts from."""
    data: Data
    """Where the data is, and how it is read."""
    features: Annotated[dict[Name, Annotated[Feature, short_for("type")]], Field(min_length=1), at_most(MAX_FEATURES)]
    """The model's inputs, by column name. `user.age` names a field of a struct, and `user_id: id` is short for
    `user_id: {type: id}`. The limit is 5,000."""
    tasks: Annotated[dict[Name, Task], Field(min_length=1), at_most(MAX_TASKS)]
    """What the model predicts. Each task's name is used for its output columns and its metrics. The limit is 200."""
    model: Model = Field(default_factory=Model)
    """The dense model: how the tasks share layers, and the sizes of those layers."""
    embeddings: Embeddings = Field(default_factory=Embeddings)
    """How the embedding tables are trained, and where they are placed."""
    train: Train = Field(default_factory=Train)
    """Batches, epochs, the dense optimizer, loss balancing and validation."""
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    """When checkpoints are taken, and how many are kept."""
    launch: Launch = Field(default_factory=Launch)
    """How many workers there are, and how they are started."""
    score: Score | None = None
    """How `fuse` combines the predictions into one ranking score."""
    monitor: Monitor = Field(default_factory=Monitor)
    """Live metrics, for Prometheus and TensorBoard."""
    cycle: Cycle | None = None
    """How `cycle` makes and keeps its releases. Other commands ignore it."""

    @property
    def graph(self) -> TaskGraph:
        return TaskGraph(self.tasks)

    @property
    def averaged_histories(self) -> set[str]:
        """Returns the names of the sequences of which training needs only the items' mean."""
        if self.train.balance.kind in ("gradnorm", "pareto"):  # they measure the gradient at each item
            return set()
        experts = [expert for group in (self.model.experts or {}).values() for expert in group]
        return {
            name
            for name, feature in self.features.items()
            if feature.encoder == "mean" and not feature.timestamps
            if not any(expert.reads_items(name, feature) for expert in experts)
        }

    @property
    def negative_sampling(self) -> tuple[int, float] | None:
        """Returns the index of the task whose negatives are sampled, and the share of them that is kept."""
        sampling = self.data.negative_sampling
        return (self.graph.index(sampling.task), sampling.rate) if sampling else None

    @property
    def holds_out_by_default(self) -> bool:
        """Tells whether a share of `data.train` is held out although the job asks for none.

        With nothing to say when to stop, the last epoch would be served, and rare ids have overfitted by then.
        """
        return not self.data.valid and "epochs" not in self.train.model_fields_set

    def resolved(self) -> dict[str, Any]:
        """Returns the job as plain values, with every default written out."""
        return self.model_dump(mode="json", exclude_none=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        TaskGraph(self.tasks)  # building it checks every `given`
        check_features(self.features)
        self.model.fit_to(self.features, self.tasks)
        self._check_no_label_is_a_feature()
        self._check_named_tasks()
        self._check_sharding()
        self._check_validation()
        for name, task in self.tasks.items():
            if task.listwise and not self.data.request:
                raise Mistake(f"tasks.{name}.listwise", "needs data.request, the column that names each row's request.")
        if self.score:
            self.score.with_defaults(self.graph)
            for name in self.score.metrics or ():
                require_groups("score.metrics", name, self.data)
        if all(task.stop_gradient or not task.weight for task in self.tasks.values()):
            raise Mistake("tasks", "all have stop_gradient or a weight of 0, so the tables would never train.")
        if (self.data.lanes or 0) > self.train.batch_size:  # every default batch is over MAX_LANES
            raise Mistake("data.lanes", "cannot be more than train.batch_size: each lane feeds every batch.")
        return self

    def _check_no_label_is_a_feature(self) -> None:
        for task_name, task in self.tasks.items():
            column = task.label.column
            for name, feature in self.features.items():
                if feature.columns:
                    reads_label = fnmatchcase(column.lower(), feature.columns.lower())
                else:
                    reads_label = column.lower() == name.lower()
                if reads_label:
                    raise Mistake(
                        f"features.{name}",
                        f'reads "{column}", the label of task "{task_name}", and would give the answer '
                        "away. Leave that column out of the features.",
                    )

    def _check_named_tasks(self) -> None:
        named = {f"features.{name}.task": feature.task for name, feature in self.features.items() if feature.task}
        sampling = self.data.negative_sampling
        if sampling:
            named["data.negative_sampling.task"] = sampling.task
        uses = list(named.items())
        uses += [("cycle.windows", task) for task in (self.cycle.windows if self.cycle else ())]
        for key, sources in {"data.train": self.data.train, "data.valid": self.data.valid}.items():
            for source in sources if isinstance(sources, list) else ():
                uses += [(f"{key}.skip_tasks", task) for task in source.skip_tasks or ()]
        for key, task in uses:
            if task not in self.tasks:
                raise Mistake(key, f'names no task: "{task}". {did_you_mean(task, self.tasks)}')
        if sampling and self.tasks[sampling.task].kind != "binary":
            raise Mistake("data.negative_sampling.task", "must name a binary task.")

    def _check_sharding(self) -> None:
        by_feature = {f"features.{name}.sharding": feature.sharding for name, feature in self.features.items()}
        for key, sharding in {"embeddings.sharding": self.embeddings.sharding, **by_feature}.items():
            if sharding == "column_wise" and self.embeddings.optimizer == "rowwise_adagrad":
                raise Mistake(
                    key,
                    "cannot be column_wise with rowwise_adagrad, which keeps one accumulator for a whole row. "
                    "Use row_wise, or embeddings.optimizer: adagrad.",
                )

    def _check_validation(self) -> None:
        validation = self.train.validation
        check_validation_metric(validation.metric, self.tasks, self.data)
        stated = validation.model_dump(exclude_unset=True)
        # A run's job.yaml has every default written out, which asks for nothing.
        validates = self.data.valid or self.holds_out_by_default
        if stated and not validates and stated != Validate().model_dump(exclude_none=True):
            raise Mistake(
                "train.validate", "would be ignored: there is no data.valid. Set data.valid, or remove train.validate."
            )
