"""The `model` section."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from funnelrank.errors import nearest
from funnelrank.job.features import Feature, Width
from funnelrank.job.section import Choice, Mistake, Name, OneOrMore, Section, Share, Shorthand, short_for
from funnelrank.job.tasks import Task

SHARED = "shared"
MAX_EXPERTS = 256
_LAYERS = {"expert_layers": [256, 128]}
_EXPERTS = {**_LAYERS, "experts": 4, "gate": ["softmax"], "gate_dropout": 0.0}
_OPTIONS: dict[str, dict[str, Any]] = {
    "embedding": {},
    "bottom": _LAYERS,
    "asymmetric": {**_LAYERS, "reads": {}},
    "customized": _LAYERS,
    "gated": {"gates": 2},
    "mmoe": {**_EXPERTS, "levels": 1},
    "cgc": {**_EXPERTS, "experts": 2},
    "ple": {**_EXPERTS, "experts": 2, "levels": 2},
    "snr": {**_LAYERS, "experts": 4, "levels": 2, "l0": 0.0001},
}


def _one_of_or_plugin(*kinds: str) -> AfterValidator:
    def check(kind: str) -> str:
        if kind not in kinds and not re.fullmatch(r"[\w.]+:[\w.]+", kind):
            raise ValueError(f'must be {", ".join(kinds)} or package.module:Class, not "{kind}".')
        return kind

    return AfterValidator(check)


class _Network(Section):
    kind: str
    options: dict[str, JsonValue] | None = None
    """Keyword arguments for a module of your own."""

    @property
    def is_plugin(self) -> bool:
        return ":" in self.kind

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options is not None and not self.is_plugin:
            raise Mistake("options", "would be ignored: they are arguments for a module of your own.")
        return self


class Tower(_Network):
    kind: Annotated[str, _one_of_or_plugin("mlp")] = "mlp"
    """`mlp`, or a module of your own, as `package.module:Class`."""


class Expert(_Network):
    kind: Annotated[str, _one_of_or_plugin("mlp", "cross", "din", "transformer")] = "mlp"
    """`mlp`; `cross`, which puts DCN-v2's cross layers before it; `din` or `transformer`, which also read the histories
    through their own encoder; or a module of your own, as `package.module:Class`. Above the first level every
    expert is an MLP."""
    name: Name | None = None
    """Names the expert's weights, and seeds them. Default: `mlp1`, `mlp2` and so on."""
    features: Annotated[list[Name], Field(min_length=1)] | None = None
    """The features that it reads, at the first level. Some expert must read each. Default: all."""

    def reads_items(self, name: str, sequence: Feature) -> bool:
        """Whether it has an encoder of its own for this sequence."""
        has_encoder = self.kind == "transformer" or (self.kind == "din" and bool(sequence.query))
        return has_encoder and (self.features is None or name in self.features)


def _count_as_group(group: object) -> object:
    if type(group) is int and 0 <= group <= MAX_EXPERTS:
        return [{}] * group
    if not isinstance(group, list):
        raise ValueError(f"must be a list of experts, or a count from 0 to {MAX_EXPERTS}, not {group!r}.")
    return group


def _name_experts(group: list[Expert]) -> list[Expert]:
    for at, expert in enumerate(group):
        alike = sum(each.kind == expert.kind for each in group[: at + 1])
        expert.name = expert.name or f"{expert.kind.rpartition(':')[2]}{alike}"
        if any(each.name == expert.name for each in group[:at]):
            raise Mistake(f"{at}.name", f'"{expert.name}" is taken by another expert of this group.')
    return group


Group = Annotated[
    list[Annotated[Expert, short_for("kind")]],
    Field(max_length=MAX_EXPERTS),
    Shorthand(_count_as_group, {"type": "integer", "minimum": 0, "maximum": MAX_EXPERTS}),
    AfterValidator(_name_experts),
]
Layers = list[Annotated[int, Field(ge=1, le=65_536)]]


class Bias(Section):
    tasks: Annotated[list[Name], Field(min_length=1)] | None = None
    """The tasks whose logit the bias is added to. Default: all."""
    layers: Layers = Field(default=[16])
    """The widths of each bias tower's hidden layers."""


class Model(Section):
    choice = Choice("sharing", _OPTIONS)

    sharing: Literal["embedding", "bottom", "asymmetric", "customized", "gated", "mmoe", "cgc", "ple", "snr"] = "mmoe"
    """The structure that the tasks share."""
    embedding_dim: Width = 16
    """The width of each table that does not state its own."""
    counts: bool = True
    """Whether the model also reads how often each id, rare category and exact number was seen, and with what labels."""
    experts: Annotated[dict[str, Group], short_for(SHARED)] | None = None
    """The shared experts: a count, or a list. For `cgc` and `ple` it may map `shared` and each task to such a group; a
    group that is not listed gets one `mlp`."""
    expert_layers: Annotated[Layers, Field(min_length=1)] | None = None
    """The widths of the layers of each expert or bottom."""
    levels: Annotated[int, Field(ge=1, le=16)] | None = None
    """How many levels of experts there are."""
    gate: Annotated[list[Literal["softmax", "sigmoid", "attention"]], OneOrMore] | None = None
    """How a gate weighs the experts: one value, or one for each level."""
    gate_dropout: Share | None = None
    """The chance that a gate hides an expert from a row in training."""
    gates: Annotated[int, Field(ge=1, le=MAX_EXPERTS)] | None = None
    """How many sigmoid gates each task has over the features."""
    reads: dict[str, Annotated[list[Name], OneOrMore]] | None = None
    """For each task, the other tasks whose bottoms it reads. Default: its parent's."""
    l0: Annotated[float, Field(ge=0)] | None = None
    """The price of an open connection."""
    tower: Annotated[Tower, short_for("kind")] = Field(default_factory=Tower)
    """Each task's own network, on top of what is shared."""
    tower_layers: Layers | None = None
    """The widths of each tower's hidden layers. Default: `[64]`, or `[256, 128, 64]` for `embedding` and `gated`."""
    activation: Literal["silu", "gelu", "relu"] = "silu"
    """With `relu`, runs on different numbers of workers drift apart."""
    dropout: Share = 0.0
    """The share of hidden units dropped in training. The masks depend on the number of workers."""
    bias: Bias | None = None
    """The shallow towers that features with `role: bias` feed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._settle_by_choice()
        if isinstance(count := self.experts, int):
            self.experts = {SHARED: _name_experts([Expert() for _ in range(count)])}
        # Where nothing lies under the towers, they are the whole network.
        layers = [64] if self.expert_layers else [256, 128, 64]
        self._settle(
            {} if self.tower.is_plugin else {"tower_layers": layers},
            {"tower_layers"},
            lambda _: "the tower is a module of your own",
        )
        if self.dropout and not (self.expert_layers or self.tower_layers):
            raise Mistake("dropout", "would be ignored: there are no expert_layers or tower_layers. Remove it.")
        if self.gate is not None and len(self.gate) not in (1, self.levels or 1):
            raise Mistake("gate", f"needs one value, or one for each level ({self.levels or 1}).")
        return self

    @property
    def has_plugins(self) -> bool:
        experts = [expert for group in (self.experts or {}).values() for expert in group]
        return self.tower.is_plugin or any(expert.is_plugin for expert in experts)

    def fit_to(self, features: Mapping[str, Feature], tasks: Mapping[str, Task]) -> None:
        """Checks every name of a feature or task, and fills in the defaults that depend on them."""
        self._fit_bias(features, tasks)
        if self.reads is not None:
            for name, read in self.reads.items():
                _require_tasks(f"model.reads.{name}", [name, *read], tasks)
                if name in read or len(set(read)) < len(read):
                    raise Mistake(f"model.reads.{name}", "must name other tasks, each of them once.")
            self.reads = {name: [task.given] if task.given else [] for name, task in tasks.items()} | self.reads
        if self.experts is not None:
            self.experts = self._fit_groups(self.experts, tasks)
            _check_expert_features(self.experts, features)

    def _fit_bias(self, features: Mapping[str, Feature], tasks: Mapping[str, Task]) -> None:
        if any(feature.role == "bias" for feature in features.values()):
            self.bias = self.bias or Bias()
            self.bias.tasks = self.bias.tasks or sorted(tasks)
            _require_tasks("model.bias.tasks", self.bias.tasks, tasks)
        elif self.bias:
            raise Mistake("model.bias", "would be ignored: no feature has role: bias.")

    def _fit_groups(self, groups: dict[str, Group], tasks: Mapping[str, Task]) -> dict[str, Group]:
        has_own = self.sharing in ("cgc", "ple")
        for owner in sorted(groups.keys() - {SHARED}):
            _require_tasks(f"model.experts.{owner}", [owner], [*tasks, SHARED])
            if not has_own:
                message = f"would be ignored: in {self.sharing} every expert is shared. Use cgc or ple."
                raise Mistake(f"model.experts.{owner}", message)
        if has_own and SHARED in tasks:
            raise Mistake(f"tasks.{SHARED}", "has the name of the shared experts. Rename the task.")
        owners = [SHARED, *tasks] if has_own else [SHARED]
        groups = {owner: groups.get(owner, _name_experts([Expert()])) for owner in owners}
        if not groups[SHARED]:
            raise Mistake("model.experts", "needs at least one shared expert.")
        return groups


def _require_tasks(key: str, names: list[str], tasks: Mapping[str, Task] | list[str]) -> None:
    for name in names:
        if name not in tasks:
            raise Mistake(key, f'names no task: "{name}". {nearest(name, tasks)}')


def _check_expert_features(groups: Mapping[str, Group], features: Mapping[str, Feature]) -> None:
    usable = [name for name, feature in features.items() if not feature.role]
    unread = set(usable)
    for owner, group in groups.items():
        for at, expert in enumerate(group):
            key, names = f"model.experts.{owner}.{at}.features", expert.features or usable
            for name in names:
                if name not in usable:
                    why = "feeds only the bias tower." if name in features else "is not a feature."
                    raise Mistake(key, f'"{name}" {why} {nearest(name, usable)}')
            sequences = [features[name] for name in names if features[name].type == "sequence"]
            if expert.kind == "transformer" and not sequences:
                raise Mistake(key, "holds no sequence for a transformer expert to read.")
            if expert.kind == "din" and not any(sequence.query for sequence in sequences):
                raise Mistake(key, "holds no sequence with a `query` for a din expert to read.")
            unread -= {*names, *(sequence.query for sequence in sequences)}
    if unread:
        raise Mistake("model.experts", f'leave "{min(unread)}" unread. Give it to an expert, or remove it.')
