"""The `features` section, and the tables that it implies."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from funnelrank.errors import nearest
from funnelrank.job.section import Choice, Flag, Mistake, Name, Scalar, Section

Sharding = Literal["auto", "table_wise", "row_wise", "column_wise"]
# FBGEMM's kernels work on four floats at a time.
Width = Annotated[int, Field(ge=4, le=2048, multiple_of=4)]
# A table's rows are numbered with 32-bit integers.
TableRows = Annotated[int, Field(ge=2, lt=2**31)]

MAX_FEATURES = 5_000
_TABLE_KEYS = ("buckets", "max_size", "dim", "sharding")
_PLACED = {"dim": None, "sharding": None}
_READ = {"optional": None, "trusted": None}
_COLUMN = {"columns": None, "role": None, "serve_as": None, **_READ}
_LISTED = {"split": None, "pad": None}
_OPTIONS: dict[str, dict[str, Any]] = {
    "id": {"table": None, "buckets": None, **_PLACED, **_COLUMN, **_LISTED},
    "category": {"table": None, "max_size": None, **_PLACED, **_COLUMN, **_LISTED},
    "number": {"bins": 32, **_PLACED, **_COLUMN},
    "vector": {"length": None, **_READ},
    "text": {"buckets": None, **_PLACED, **_READ},
    "sequence": {
        "table": None,
        "buckets": None,
        **_PLACED,
        "query": None,
        "encoder": None,
        "max_length": 50,
        "timestamps": None,
        "now": None,
        **_READ,
        **_LISTED,
    },
    "leaves": {"task": None, "features": None, "trees": 30, "depth": 4, **_PLACED},
}


class Feature(Section):
    choice = Choice("type", _OPTIONS)

    type: Literal["id", "category", "number", "vector", "text", "sequence", "leaves"]
    """`id` is hashed, and `category` has a fitted vocabulary; both pool a list. `number` is a quantile bin and a
    normalised value. `vector` is a ready-made embedding. `text` is hashed words and word pairs. `sequence` is a history
    of ids, oldest first. `leaves` embeds XGBoost's leaves, and reads no column of its own."""
    columns: Name | None = None
    """A pattern such as `stat_*`. Each column that matches is a feature, and the key is only a name."""
    optional: Flag = None
    """Where a file lacks the column, its values are missing. Some training file must have it. Default: `false`."""
    trusted: Flag = None
    """The column is known at the time of ranking, so it is not checked for leaks. Default: `false`."""
    split: Name | None = None
    """The separator of a list that is written as one text, such as `|` in `drama|comedy`."""
    pad: Scalar | None = None
    """The value that fills lists to one length. It is dropped. `false` says that no value is padding."""
    table: Name | None = None
    """Features that name one table share it. Default: the column's name."""
    buckets: TableRows | None = None
    """The rows of a hashed table. Default: at least four for each id in the data, and at least 200,000."""
    max_size: TableRows | None = None
    """The rows of a vocabulary, with one for unknown values. Default: room for twice the values seen."""
    bins: Annotated[int, Field(ge=2, le=4096)] | None = None
    """The most quantile bins."""
    dim: Width | None = None
    """The table's width. Default: `model.embedding_dim`."""
    sharding: Sharding | None = None
    """How this table is split among the workers. Default: `embeddings.sharding`."""
    role: Literal["bias"] | None = None
    """A `bias` feature, such as the position, feeds only the bias tower, and is held at `serve_as` when serving."""
    serve_as: Scalar | None = None
    """A bias feature's value when serving. Default: the commonest value, or a number's median."""
    length: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """How many numbers the vector holds. Default: as found in the data."""
    query: Name | None = None
    """The candidate's feature, which must be in the same table."""
    encoder: Literal["mean", "din", "transformer"] | None = None
    """How the history is summed up. Default: `din` with a `query`, or else `mean`."""
    max_length: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many of the most recent items are kept."""
    timestamps: Name | None = None
    """A list column with each item's time. It orders the items, and gives each its age."""
    now: Name | None = None
    """The column with the row's time, which ages are counted from. Default: the newest item's time."""
    task: Name | None = None
    """The task that the trees are fitted to, which must be named."""
    features: Annotated[list[Name], Field(min_length=1)] | None = None
    """The features that the trees split on. Default: every number and single-valued category."""
    trees: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many trees are fitted."""
    depth: Annotated[int, Field(ge=1, le=10)] | None = None
    """Each tree's greatest depth."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._settle_by_choice()
        if self.type == "sequence":
            self.encoder = self.encoder or ("din" if self.query else "mean")
        if self.encoder == "din" and not self.query:
            raise Mistake("query", "is needed by the din encoder. Name the candidate's id feature.")
        if self.now and not self.timestamps:
            raise Mistake("now", "would be ignored without `timestamps`. Remove it, or name their column.")
        if self.serve_as is not None and self.role != "bias":
            raise Mistake("serve_as", "would be ignored: it is for a feature with role: bias.")
        if self.pad is True:
            raise Mistake("pad", "must be the value that fills the lists, such as 0.")
        if self.type == "leaves" and not self.task:
            raise Mistake("task", "is needed: name the task that the trees are fitted to.")
        return self


def table_setting(features: Mapping[str, Feature], table: str, key: str) -> Any:
    """What the features that share a table say of it, or None."""
    said = (getattr(each, key) for name, each in features.items() if (each.table or name) == table)
    return next((value for value in said if value is not None), None)


def check_features(features: Mapping[str, Feature]) -> None:
    tables: dict[str, dict[str, Feature]] = {}
    for name, feature in features.items():
        tables.setdefault(feature.table or name, {})[name] = feature
        if feature.query:
            _check_query(name, feature, features)
        if feature.type == "leaves":
            _check_leaves(name, feature, features)
    for table, members in tables.items():
        _check_table(table, members)
    if all(feature.role == "bias" for feature in features.values()):
        raise Mistake("features", "all have role: bias, so nothing is left to rank by. Add a feature.")
    if all(feature.type == "vector" for feature in features.values()):
        raise Mistake("features", "are all vectors. Add an id, a category or a number: one table is needed.")


def _check_table(table: str, members: Mapping[str, Feature]) -> None:
    types = {feature.type for feature in members.values()}
    if len(members) > 1 and not (types <= {"id", "sequence"} or types <= {"category", "sequence"}):
        raise Mistake(
            f"features.{next(name for name, each in members.items() if each.table)}.table",
            f'"{table}" is shared by features of types {", ".join(sorted(types))}. '
            "Ids share with ids and categories with categories; a sequence shares with either.",
        )
    for key in _TABLE_KEYS:
        first = table_setting(members, table, key)
        for name, feature in members.items():
            value = getattr(feature, key)
            if value not in (None, first):
                raise Mistake(
                    f"features.{name}.{key}",
                    f'is {value}, but another feature of table "{table}" says {first}. State it once.',
                )
            if key == "buckets" and value and "category" in types:
                raise Mistake(f"features.{name}.{key}", f'would be ignored: "{table}" has a vocabulary.')


def _check_query(name: str, sequence: Feature, features: Mapping[str, Feature]) -> None:
    key, query = f"features.{name}.query", str(sequence.query)
    if query not in features:
        raise Mistake(key, f'names no feature: "{query}". {nearest(query, features)}')
    candidate = features[query]
    if candidate.type not in ("id", "category") or candidate.role or candidate.columns:
        raise Mistake(key, f'must name one id or category that is not a bias feature; "{query}" is not.')
    if (theirs := candidate.table or query) != (ours := sequence.table or name):
        raise Mistake(key, f'"{query}" is in table "{theirs}", not "{ours}". Set table: {theirs} here.')


def _check_leaves(name: str, leaves: Feature, features: Mapping[str, Feature]) -> None:
    usable = [key for key, each in features.items() if each.type in ("number", "category") and not each.role]
    if not usable:
        raise Mistake(f"features.{name}", "needs a number or a category feature for its trees to split on.")
    for source in leaves.features or []:
        if source not in usable:
            raise Mistake(
                f"features.{name}.features",
                f'"{source}" is not a number or category feature outside the bias tower. ' + nearest(source, usable),
            )
