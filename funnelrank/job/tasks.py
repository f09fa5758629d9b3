"""The `tasks` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from funnelrank.job.labels import Label
from funnelrank.job.section import Choice, Mistake, Name, Positive, Section, short_for

MAX_TASKS = 200


class Counterfactual(Section):
    weight: Positive = 0.1
    """Multiplies the counterfactual term."""
    min_propensity: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The parent's predicted probability is raised to at least this before it is inverted."""


class Task(Section):
    choice = Choice("kind", {"binary": {}, "rate": {"loss": "logloss"}, "amount": {}})

    label: Annotated[Label, short_for("column")]
    """What is predicted: a column, or a value worked out from one."""
    kind: Literal["binary", "rate", "amount"] = "binary"
    """`binary` is 0 or 1. A `rate` is from 0 to 1. An `amount` is 0 or more, and is predicted in its own units."""
    loss: Literal["logloss", "mse"] | None = None
    """Log loss on the soft label, or the mean squared error."""
    given: Name | None = None
    """The binary task that must have happened first."""
    where: Annotated[Label, short_for("column")] | None = None
    """A condition, written as a label is. Rows outside it are left out of this task."""
    method: Literal["block", "esmm", "ipw", "dr"] | None = None
    """With `given`: `block` learns only where the parent happened. `esmm` learns the product along the chain, on all
    rows. `ipw` and `dr` add a counterfactual term to that. The last three need a binary task. Default: `block`."""
    counterfactual: Counterfactual | None = None
    """The added term of the methods `ipw` and `dr`."""
    orphans: Literal["ignore", "imply", "error"] | None = None
    """With `given`: an event whose parent did not happen is left out and counted, implies its parent, or stops the run.
    Default: `ignore`."""
    listwise: Annotated[float, Field(ge=0)] | None = None
    """Adds this many times a softmax loss over each request's rows, which keeps predictions calibrated. It needs
    `data.request`, and each request's rows next to each other in the files."""
    weight: Annotated[float, Field(ge=0)] = 1.0
    """Multiplies the task's loss, after any balancer."""
    lr_scale: Positive = 1.0
    """Multiplies the learning rate of the task's own parameters."""
    stop_gradient: bool = False
    """The task reads the shared layers and never updates them."""
    auxiliary: bool = False
    """The task is trained and evaluated, but has no output column."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._settle_by_choice()
        with_parent = {"method": "block", "orphans": "ignore"}
        self._settle(with_parent if self.given else {}, set(with_parent), lambda _: "the task has no `given`")
        self._settle(
            {"counterfactual": Counterfactual()} if self.method in ("ipw", "dr") else {},
            {"counterfactual"},
            lambda _: "it is for method ipw or dr",
        )
        if self.learns_from_product and self.kind != "binary":
            raise Mistake("method", f"{self.method} needs a binary task. Use block for a {self.kind}.")
        return self

    @property
    def learns_from_product(self) -> bool:
        """Whether the product along the chain is supervised, on every row."""
        return self.method in ("esmm", "ipw", "dr")
