"""The encoding: the tables, features and label means that were fitted to the training data."""

from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from funnelrank.features.counts import Counts
from funnelrank.features.distribution import Distribution
from funnelrank.features.keymaps import Table
from funnelrank.features.stored import Stored
from funnelrank.features.types.base import TYPES, EmbeddedFeature, FeatureType, value_columns
from funnelrank.features.types.sequence import History

if TYPE_CHECKING:
    AnyFeature = FeatureType
else:
    AnyFeature = Annotated[reduce(or_, TYPES.values()), Field(discriminator="kind")]


class CoverageShares(Stored):
    """How often a feature was missing or unknown."""

    missing: float
    """The share of rows with no value."""
    unknown: float | None
    """The share of values that are not in the vocabulary, if the feature has one."""


class Encoding(Stored):
    """All that was fitted to the training data before the first step. Everything is sorted by name.

    What is cached follows from `features` alone, so it still holds in a copy that has other tables.
    """

    tables: dict[str, Table]
    features: list[AnyFeature]
    label_means: dict[str, float]
    """Where each task's output starts, and an amount's unit."""
    negative_shares: dict[str, float]
    """The share of all rows on which each task is known not to have happened."""
    shares: dict[str, CoverageShares] = Field(default_factory=dict)
    """By feature, in the sample that was fitted to."""
    distributions: dict[str, Distribution] = Field(default_factory=dict)
    """For each number that a request supplies, and that had a value in that sample."""
    counts: Counts = Field(default_factory=Counts)

    @cached_property
    def looked_up(self) -> list[EmbeddedFeature]:
        """The features that have embeddings."""
        return [feature for feature in self.features if isinstance(feature, EmbeddedFeature)]

    @cached_property
    def pooled(self) -> list[EmbeddedFeature]:
        """The features that give the model one embedding."""
        return [feature for feature in self.looked_up if feature.lookup != "items"]

    @cached_property
    def singles(self) -> dict[str, int]:
        """The features that look up one id in a row at most, each with its place among them."""
        names = [feature.name for feature in self.looked_up if feature.lookup == "single"]
        return {name: index for index, name in enumerate(names)}

    @cached_property
    def derived(self) -> list[str]:
        """The names of the features that read other features."""
        return [feature.name for feature in self.features if feature.is_derived]

    @cached_property
    def histories(self) -> list[History]:
        return [feature for feature in self.features if isinstance(feature, History)]

    @property
    def table_bytes(self) -> dict[str, int]:
        """The size of each table's weights, the largest first."""
        sizes = {name: 4 * table.rows * table.dim for name, table in self.tables.items()}
        largest_first = sorted(sizes, key=lambda name: -sizes[name])
        return {name: sizes[name] for name in largest_first}

    def describe_size(self) -> str:
        """Returns a phrase for a message, with the size of all the tables and of the largest."""
        sizes = self.table_bytes
        largest = next(iter(sizes))
        return f'the tables take {sum(sizes.values()) / 2**30:,.1f} GiB ("{largest}" {sizes[largest] / 2**30:,.1f})'

    @cached_property
    def value_widths(self) -> dict[str, int]:
        """The features that also enter as plain numbers, with their widths."""
        return {feature.name: feature.width for feature in self.features if feature.width}

    @cached_property
    def value_columns(self) -> dict[str, slice]:
        return value_columns(self.features)


NO_FEATURES = Encoding(tables={}, features=[], label_means={}, negative_shares={})
