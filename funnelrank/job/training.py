"""The sections on how a job trains and where it runs."""

import os
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from funnelrank.job.features import Sharding
from funnelrank.job.section import Choice, Count, Mistake, Name, Positive, Section, Shorthand, items_of, short_for

_BALANCERS: dict[str, dict[str, Any]] = {
    "fixed": {},
    "uncertainty": {"lr": 0.025},
    "dwa": {"temperature": 2.0, "window_steps": 50},
    "gradnorm": {"lr": 0.025, "alpha": 1.5},
    "product": {},
    "pareto": {"floor": 0.5},
}
_SMALL_BATCH, _ROWS_FOR_SMALL_BATCH, _LARGE_BATCH = 1024, 10_000_000, 65_536


def _count_as_range(count: object) -> object:
    return count if isinstance(count, list) else [count, count]


Range = Annotated[list[Count], Field(min_length=2, max_length=2), Shorthand(_count_as_range, items_of)]


class Embeddings(Section):
    optimizer: Literal["rowwise_adagrad", "adagrad", "sgd"] = "rowwise_adagrad"
    """Updates the rows that a step looked up. `rowwise_adagrad` keeps one sum for a row, and `adagrad` one for each
    weight."""
    lr: Positive = 0.05
    """The tables' learning rate."""
    sharding: Sharding = "auto"
    """How tables are split among the workers. `auto` leaves it to TorchRec's planner. `column_wise` needs `adagrad` or
    `sgd`."""
    placement: Literal["device", "uvm", "host"] = "device"
    """`device` is the GPU's memory, `uvm` is host memory with a cache on the GPU, and `host` is CPU tables under a GPU
    model. Without a GPU all are host memory."""
    exchange: Literal["float32", "bf16"] = "float32"
    """The precision in which embeddings and their gradients travel. `bf16` halves the bytes, and makes the model
    depend on the number of workers."""


class Optimizer(Section):
    lr: Positive = 0.003
    """Adam's learning rate."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """This rate and the tables' rise linearly over the run's first steps."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled, on the dense matrices."""
    clip_norm: Positive | None = None
    """Bounds the norm of the dense model's gradient. The gradient that enters the tables shrinks by the same factor."""


class Balance(Section):
    choice = Choice("kind", _BALANCERS)

    kind: Literal["fixed", "uncertainty", "dwa", "gradnorm", "product", "pareto"] = "fixed"
    """How each task's loss gets its coefficient. `fixed` gives each 1."""
    lr: Positive | None = None
    """The learning rate of the coefficients."""
    temperature: Positive | None = None
    """A higher one keeps the coefficients closer to equal."""
    window_steps: Count | None = None
    """How many steps each loss is averaged over before it is compared with its earlier value."""
    alpha: Annotated[float, Field(ge=0)] | None = None
    """How strongly a task that learns slowly is favoured."""
    floor: Annotated[float, Field(ge=0, le=1)] | None = None
    """The least coefficient that a task can get. Their mean is 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._settle_by_choice()
        return self


class Validate(Section):
    every_steps: Count | None = None
    """Validates this often, besides the end of each epoch."""
    max_rows: Count | None = None
    """Validates on about this many rows, the same ones each time. Default: all."""
    metric: str = "loss"
    """What picks the best checkpoint: `loss`, or `TASK.METRIC`, such as `order.joint_auc`."""
    patience: Count = 2
    """The run stops after this many validations with no gain."""


class Train(Section):
    # A factory, so that the JSON Schema states no default. `sized_for` settles it.
    batch_size: Annotated[int, Field(ge=1, le=2**24)] = Field(default_factory=lambda: _SMALL_BATCH)
    """The rows in a step, on all the workers together. Default: 1,024 up to ten million rows of `data.train`, and
    twice as many for each doubling of them, up to 65,536."""
    epochs: Count = 6
    """The most passes over the data. Validation picks the best, and stops the run early. A resumed run that leaves this
    out keeps its own."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    """The dense model's optimizer."""
    balance: Annotated[Balance, short_for("kind")] = Field(default_factory=Balance)
    """How the tasks' losses are weighed against each other."""
    validation: Validate = Field(default_factory=Validate, alias="validate")
    """When the run is measured on its held-out rows, and when it stops early."""
    average_steps: Count = 200
    """The dense weights that are validated and served are a moving average over about this many steps, and over at
    most a fifth of the run so far. With 1 they are the last step's."""
    precision: Literal["float32", "tf32", "bf16"] = "float32"
    """Of the dense model's matrix products while it trains. On a CPU, `tf32` is `float32`. The lower precisions make
    the model depend on the number of workers."""
    compile: Literal["auto"] | bool = "auto"
    """Whether the dense step is compiled. `auto` does where the run is long enough to repay it."""
    capture: Literal["auto"] | bool = "auto"
    """Whether a GPU replays the dense step as a CUDA graph. If a replay differs from an eager step, the run goes on
    eagerly and says so. If capturing fails, `auto` does the same, and `true` stops. A CPU passes over it."""
    profile: Range | None = None
    """A step, or `[first, last]`, of which each worker writes a PyTorch trace under `run.dir`."""
    log_every_steps: Count = 50
    """Writes a line to `metrics.jsonl` this often, besides the end of each epoch."""

    def sized_for(self, rows: int) -> Self:
        """With the default batch for this many training rows, which still counts as left out."""
        if "batch_size" in self.model_fields_set:
            return self
        doublings = ((rows - 1) // _ROWS_FOR_SMALL_BATCH).bit_length()
        sized = self.model_copy(update={"batch_size": min(_SMALL_BATCH << doublings, _LARGE_BATCH)})
        sized.model_fields_set.discard("batch_size")
        return sized

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.profile and self.profile[0] > self.profile[1]:
            raise Mistake("profile", "must be a step, or a range [first, last].")
        return self


class Checkpoint(Section):
    every_steps: Count | None = None
    """Takes a checkpoint this often, besides those by time."""
    every_minutes: Positive = 20.0
    """The time between checkpoints. One is also taken at each new best validation, and at the end."""
    keep: Count = 2
    """How many of the latest checkpoints are kept, besides the best."""


class Monitor(Section):
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serves Prometheus metrics on this port. Further workers on a machine take the following ports."""
    host: Name | None = None
    """The address that the metrics are served on. Default: `127.0.0.1`."""
    tensorboard: bool = False
    """Writes TensorBoard's event files in the run's folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.host and not self.port:
            raise Mistake("host", "would be ignored without monitor.port. Remove it, or name a port.")
        return self


class Launch(Section):
    workers: Range = Field(default=[1, 1])
    """A count, or `[fewest, most]`. Ray resizes a range; one machine takes the most. Default: `1`."""
    backend: Literal["auto", "local", "ray"] = "auto"
    """What starts the workers. `auto` is `ray` inside a Ray job, and `local` elsewhere."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` gives each worker a GPU where there are any."""
    max_failures: Annotated[int, Field(ge=0)] = 0
    """How often the workers start again after one crashes or is killed."""
    timeout_minutes: Annotated[float, Field(gt=0, le=10_000)] = 30.0
    """How long the workers wait for one that has hung, before they fail. Work that one of them does alone, such as an
    export, may take longer."""
    cpus_per_worker: Count | None = None
    """The cores and threads of each worker. Default: an even share of the machine's; on Ray, a GPU's share of its
    node's, or 1 with no GPU."""
    resources: dict[str, Positive] | None = None
    """Other Ray resources for each worker, by name. Outside Ray it is passed over."""

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)

    def share_of_cores(self, local_workers: int) -> int:
        return self.cpus_per_worker or max(len(os.sched_getaffinity(0)) // local_workers, 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.workers[0] > self.workers[1]:
            raise Mistake("workers", "must be a count, or a range [fewest, most].")
        return self
